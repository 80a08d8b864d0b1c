//! A process on the host, which no test waits for without end.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use crate::{TIMEOUT, host, wait_until};

pub struct Job {
    name: String,
    /// How long its output may be silent.
    timeout: Duration,
    child: Child,
    stdout: Receiver<Vec<u8>>,
    stderr: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

pub struct Ended {
    name: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Job {
    /// Its standard output is read only as fast as the test asks for it.
    pub fn start(command: &mut Command) -> Self {
        let name = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        let mut out = child.stdout.take().unwrap();
        let mut err = child.stderr.take().unwrap();
        let (to_stdout, stdout) = sync_channel(1);
        let (to_stderr, stderr) = sync_channel(1);
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = out.read(&mut buffer)
                && to_stdout.send(buffer[..count].to_vec()).is_ok()
            {}
        });
        thread::spawn(move || {
            let mut all = Vec::new();
            let _ = (err.read_to_end(&mut all), to_stderr.send(all));
        });
        Self { name, child, stdout, stderr, unread: Vec::new(), timeout: TIMEOUT }
    }

    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    #[track_caller]
    pub fn run(command: &mut Command) -> Ended {
        Self::start(command).finish()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        host::signal(self.pid(), signal);
    }

    pub fn take_input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Sends `bytes`, and then the end of the input.
    pub fn feed(mut self, bytes: Vec<u8>) -> Self {
        let mut input = self.take_input();
        thread::spawn(move || input.write_all(&bytes));
        self
    }

    /// Returns false at the end of the output.
    #[track_caller]
    pub fn read_more(&mut self) -> bool {
        match self.stdout.recv_timeout(self.timeout) {
            Ok(chunk) => self.unread.extend(chunk),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("{} neither prints nor ends", self.name),
        }
        true
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return String::from_utf8_lossy(&line).trim_end().to_owned();
            }
            if !self.read_more() {
                let stderr = self.stderr.recv_timeout(TIMEOUT).unwrap_or_default();
                panic!("{} ended early: {}", self.name, String::from_utf8_lossy(&stderr));
            }
        }
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        self.child.stdin.take();
        while self.read_more() {}
        let Ok(stderr) = self.stderr.recv_timeout(TIMEOUT) else {
            panic!("something holds the standard error of {} open", self.name);
        };
        wait_until(&format!("{} ends", self.name), || !self.is_running());
        Ended {
            name: std::mem::take(&mut self.name),
            status: self.child.wait().unwrap(),
            stdout: std::mem::take(&mut self.unread),
            stderr: String::from_utf8_lossy(&stderr).into_owned(),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Ended {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim_end().to_owned()
    }

    /// Asserts the exit status, and returns the output.
    #[track_caller]
    pub fn exits(&self, code: i32) -> String {
        let Self { name, status, stderr, .. } = self;
        assert!(status.code() == Some(code), "{name}: {status}, not {code}\n{stderr}{:.2000}", self.text());
        self.text()
    }

    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0)
    }

    /// As [`Self::fails`], for a command that may print notices or its progress first.
    #[track_caller]
    pub fn fails_at_last(&self, code: i32, cause: &str) {
        self.exits(code);
        let Self { name, stderr, .. } = self;
        assert!(stderr.lines().last().is_some_and(|line| line.contains(cause)), "{name}: {stderr}");
    }

    /// Asserts the exit status, and an error of one line that has `cause` in it.
    #[track_caller]
    pub fn fails(&self, code: i32, cause: &str) {
        self.exits(code);
        let Self { name, stderr, .. } = self;
        assert!(
            stderr.lines().count() == 1 && stderr.contains(cause),
            "{name} should say {cause:?}: {stderr}"
        );
    }
}
