//! Keeps an image's own program running, as the command [`ENTRYPOINT_ID`].

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{ENTRYPOINT_ID, Entrypoint, Exec};
use ramet_protocol::limits::{ENTRYPOINT_STOP_SECONDS, MAX_CONSOLE_CHUNKS, MAX_ENTRYPOINT_DELAY_SECONDS};
use rustix::process::{Pid, Signal, kill_process_group};

use super::command::Command;
use super::{Machine, Server};
use crate::process::{Spawned, send_signal};
use crate::{cannot, log, systemd};

/// A [`Record`], for the agent after this one and for a shutdown. Only root can read it.
const RECORD_FILE: &str = "entrypoint";
/// Exists once the guest shuts down.
const STOPPING_FILE: &str = "stopping";
const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(MAX_ENTRYPOINT_DELAY_SECONDS);

/// The entry point, its process while it runs, and whether it has succeeded.
type Record = (Entrypoint, Option<u32>, bool);

pub struct Keeper {
    directory: PathBuf,
    entrypoint: Option<Entrypoint>,
    due: Option<Instant>,
    started: Instant,
    delay: Duration,
    console: Option<(SyncSender<Vec<u8>>, JoinHandle<()>)>,
}

impl Keeper {
    /// What an earlier agent left running has lost its output, and so is started anew.
    pub fn recover(directory: &Path) -> Self {
        let now = Instant::now();
        let record = read_record(directory);
        if let Some(pid) = record.as_ref().and_then(running) {
            let _ = kill_process_group(pid, Signal::KILL);
        }
        Self {
            directory: directory.into(),
            due: record.as_ref().filter(|(_, _, succeeded)| !succeeded).map(|_| now + FIRST_DELAY),
            entrypoint: record.map(|(entrypoint, ..)| entrypoint),
            started: now,
            delay: FIRST_DELAY,
            console: None,
        }
    }

    /// Sets the entry point. The first one of a boot is started at once; a later one takes effect at the next
    /// start.
    pub fn define(&mut self, entrypoint: Option<Entrypoint>) {
        if let Some(entrypoint) = entrypoint.filter(|given| !systemd::is_started_by(&given.exec.command))
            && self.entrypoint.replace(entrypoint).is_none()
        {
            self.due = Some(Instant::now());
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    fn take_due(&mut self) -> Option<Exec> {
        self.due.take_if(|due| *due <= Instant::now()).filter(|_| !self.is_stopping())?;
        self.started = Instant::now();
        Some(Exec { id: Some(ENTRYPOINT_ID.into()), ..self.entrypoint.as_ref()?.exec.clone() })
    }

    fn is_stopping(&self) -> bool {
        self.directory.join(STOPPING_FILE).exists()
    }

    pub fn on_exit(&mut self, exit_code: i32) {
        let is_stopping = self.is_stopping();
        if is_stopping && let Some((sender, thread)) = self.console.take() {
            // The shutdown goes on at the record below, and the program's last words come first.
            drop(sender);
            let _ = thread.join();
            let _ = rustix::termios::tcdrain(io::stderr());
        }
        self.record(None, exit_code == 0);
        if exit_code == 0 || is_stopping {
            return;
        }
        if self.started.elapsed() > LONGEST_DELAY {
            self.delay = FIRST_DELAY;
        }
        let delay = self.delay;
        self.due = Some(Instant::now() + delay);
        self.delay = LONGEST_DELAY.min(delay * 2);
        let line = format!("ramet-guest: the entry point ended with {exit_code}; next start in {delay:?}\n");
        self.show(line.as_bytes());
    }

    /// The console is slow, and must hold up neither the agent nor the program.
    pub fn show(&mut self, output: &[u8]) {
        if self.console.is_none() {
            let (sender, chunks) = sync_channel::<Vec<u8>>(MAX_CONSOLE_CHUNKS);
            let copy = move || chunks.iter().for_each(|chunk| _ = io::stderr().write_all(&chunk));
            self.console = thread::Builder::new().spawn(copy).ok().map(|thread| (sender, thread));
        }
        if let Some((console, _)) = &self.console {
            let _ = console.try_send(output.to_vec());
        }
    }

    fn record(&self, pid: Option<u32>, succeeded: bool) {
        let write = || {
            let new = self.directory.join(RECORD_FILE).with_extension("new");
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
            file.write_all(&frame::message(&(&self.entrypoint, pid, succeeded))?)?;
            fs::rename(new, self.directory.join(RECORD_FILE))
        };
        write().map_err(cannot("record the entry point")).unwrap_or_else(log);
    }
}

impl<M: Machine> Server<M> {
    pub(super) fn start_entrypoint_if_due(&mut self) {
        let Some(exec) = self.entrypoint.take_due() else { return };
        let spawned = self.spawner.spawn(&exec, self.machine.vm_id());
        let not_run = |failure| Spawned::NotRun { exit_code: 126, message: format!("{failure}\n") };
        let command = Command::new(&exec, spawned.unwrap_or_else(not_run));
        command.kept().chunks().for_each(|(_, reason)| self.entrypoint.show(reason));
        match command.exit() {
            Some(exit) => self.entrypoint.on_exit(exit.exit_code),
            None => self.entrypoint.record(command.describe(0).pid, false),
        }
        self.commands.retain(|_, earlier| earlier.id() != ENTRYPOINT_ID);
        let key = self.new_key();
        self.commands.insert(key, command);
    }
}

/// Sends the entry point its stop signal, and waits for its end. Any process of root can call it.
pub fn stop_entrypoint(directory: &Path) {
    let _ = File::create(directory.join(STOPPING_FILE));
    let Some(record) = read_record(directory) else { return };
    let signal = record.0.stop_signal.unwrap_or(libc::SIGTERM);
    if running(&record).is_some_and(|pid| send_signal(pid.as_raw_pid(), signal).is_ok()) {
        let deadline = Instant::now() + Duration::from_secs(ENTRYPOINT_STOP_SECONDS);
        while read_record(directory).as_ref().and_then(running).is_some() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn read_record(directory: &Path) -> Option<Record> {
    Frame::read(&mut File::open(directory.join(RECORD_FILE)).ok()?).ok()?.message().ok()
}

fn running((_, pid, _): &Record) -> Option<Pid> {
    Pid::from_raw((*pid)?.try_into().ok()?)
}
