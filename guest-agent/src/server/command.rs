//! A command, from its start until it is forgotten. It belongs to no connection.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use ramet_protocol::agent::frame::{Frame, Kind};
use ramet_protocol::agent::{self, Exec, Exited, Input, Program, Started, TIMED_OUT_STATUS, WindowSize};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Signal;
use rustix::rand::{GetRandomFlags, getrandom};

use super::kept::Kept;
use super::{Interest, readable};
use crate::process::{self, Process, Spawned};

/// How much of a command's text is listed.
const SUMMARY_CHARS: usize = ramet_protocol::limits::LISTED_COMMAND_CHARS;
/// More than a terminal holds unread.
const TERMINAL_BYTES: usize = 128 << 10;
/// How long the report of a timeout waits for the killed descendants to be gone.
const DYING_TIME: Duration = Duration::from_secs(5);
/// Ctrl-D.
const END_OF_INPUT: u8 = 4;
const OUTPUT_KINDS: [Kind; 2] = [Kind::Data, Kind::ErrorData];

pub struct Command {
    id: String,
    summary: String,
    pid: Option<u32>,
    pub is_detached: bool,
    user: String,
    terminal: Option<String>,
    tty: Option<WindowSize>,
    started_at_ms: u64,
    ended_at_ms: Option<u64>,
    kept: Kept,
    state: State,
    /// It is the exception: it keeps no output, and ends with the connection that started it.
    pub is_session: bool,
}

enum State {
    Running(Running),
    Ended(Exited, Instant),
}

struct Running {
    process: Process,
    input: Option<OwnedFd>,
    /// At most one frame.
    unread_input: Vec<u8>,
    mid_line: bool,
    /// In the order of [`OUTPUT_KINDS`].
    outputs: [Option<OwnedFd>; 2],
    deadline: Option<Instant>,
    timed_out: bool,
    note: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Event {
    Input,
    Output(usize),
    Exit,
}

pub struct Remains {
    pub exit: Exited,
    pub process: Process,
    /// Those that a background process still holds.
    pub outputs: Vec<OwnedFd>,
}

impl Command {
    pub fn new(exec: &Exec, spawned: Spawned) -> Self {
        let mut kept = Kept::default();
        let (pid, state) = match spawned {
            Spawned::Running(process, streams) => {
                let running = Running {
                    process,
                    input: streams.input,
                    unread_input: Vec::new(),
                    mid_line: false,
                    outputs: [Some(streams.output), streams.error],
                    deadline: exec
                        .timeout_ms
                        .and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))),
                    timed_out: false,
                    note: exec.note.clone(),
                };
                (Some(running.process.pid()), State::Running(running))
            }
            Spawned::NotRun { exit_code, message } => {
                kept.push(Kind::ErrorData, message.as_bytes());
                (None, State::Ended(Exited { exit_code, timed_out: false }, Instant::now()))
            }
        };
        let summary = match &exec.command {
            Program::Shell(script) => script.chars().take(SUMMARY_CHARS).collect(),
            Program::Argv(argv) => argv.join(" ").chars().take(SUMMARY_CHARS).collect(),
        };
        let id = exec.id.clone().unwrap_or_else(random_id);
        let (user, terminal, started_at_ms) = (user_of(exec).into(), exec.terminal.clone(), unix_millis());
        let ended_at_ms = pid.is_none().then_some(started_at_ms);
        Self {
            id,
            summary,
            pid,
            is_detached: exec.detached,
            user,
            terminal,
            tty: exec.tty,
            started_at_ms,
            ended_at_ms,
            kept,
            state,
            is_session: false,
        }
    }

    /// Whether this is the running terminal that `exec` asks for.
    pub fn is_joined_by(&self, exec: &Exec) -> bool {
        let is_named =
            exec.terminal.is_some() && exec.terminal == self.terminal && user_of(exec) == self.user;
        is_named && exec.tty.is_some() && self.tty.is_some() && self.exit().is_none()
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn kept(&self) -> &Kept {
        &self.kept
    }

    pub fn started(&self) -> Started {
        Started {
            id: self.id.clone(),
            tty: self.tty.is_some(),
            dropped_bytes: self.kept.dropped_bytes(),
            kept_bytes: self.kept.bytes(),
            pid: self.pid,
        }
    }

    pub fn describe(&self, attached_count: u32) -> agent::Command {
        agent::Command {
            id: self.id.clone(),
            command: self.summary.clone(),
            pid: self.pid,
            exit_code: self.exit().map(|exit| exit.exit_code),
            user: Some(self.user.clone()),
            terminal: self.terminal.clone(),
            tty: self.tty,
            started_at_ms: Some(self.started_at_ms),
            ended_at_ms: self.ended_at_ms,
            attached_count,
        }
    }

    pub fn exit(&self) -> Option<Exited> {
        if let State::Ended(exit, _) = self.state { Some(exit) } else { None }
    }

    pub fn ended_at(&self) -> Option<Instant> {
        if let State::Ended(_, at) = self.state { Some(at) } else { None }
    }

    fn running(&self) -> Option<&Running> {
        if let State::Running(running) = &self.state { Some(running) } else { None }
    }

    pub fn note(&self) -> Option<String> {
        self.running()?.note.clone()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.running()?.deadline
    }

    pub fn enforce_timeout(&mut self, now: Instant) {
        if let State::Running(running) = &mut self.state
            && running.deadline.take_if(|deadline| *deadline <= now).is_some()
        {
            if running.timed_out {
                running.process.stop_waiting_for_tree();
            } else {
                (running.timed_out, running.deadline) = (true, Some(now + DYING_TIME));
                running.process.kill_tree();
            }
        }
    }

    /// A signal that comes after the end has nothing left to do.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        self.running().map_or(Ok(()), |running| running.process.signal(signal))
    }

    /// Closes the agent's ends, for which a terminal sends SIGHUP. A pipe first takes the last input.
    pub fn hang_up(&mut self) {
        if let State::Running(running) = &mut self.state {
            running.outputs = [None, None];
            if self.tty.is_some() || running.unread_input.is_empty() {
                (running.input, running.unread_input) = (None, Vec::new());
            }
        }
    }

    pub fn interests(&self, output_held: bool) -> impl Iterator<Item = (Event, Interest<'_>)> {
        let interests = self.running().map(|running| {
            let input = running.input.as_ref().filter(|_| !running.unread_input.is_empty());
            let output = |index: usize| {
                let output = running.outputs[index].as_ref().filter(|_| !output_held)?;
                Some((Event::Output(index), readable(output)))
            };
            let input = input.map(|input| (Event::Input, (input.as_fd(), PollFlags::OUT)));
            [input, output(0), output(1), Some((Event::Exit, running.process.end()))]
        });
        interests.into_iter().flatten().flatten()
    }

    pub fn takes_input(&self) -> bool {
        self.running().is_some_and(|running| running.input.is_some())
    }

    pub fn has_unread_input(&self) -> bool {
        self.running().is_some_and(|running| !running.unread_input.is_empty())
    }

    /// Takes a frame from a client. Call it only while no input is unread.
    pub fn give(&mut self, frame: Frame) {
        let State::Running(running) = &mut self.state else { return };
        let Some(input) = &running.input else { return };
        if frame.kind == Kind::Data {
            running.mid_line = frame.payload.last() != Some(&b'\n');
            running.unread_input = frame.payload;
        } else {
            match frame.message() {
                // In the middle of a line, a terminal's first Ctrl-D only hands that line over.
                Ok(Input::End) if self.tty.is_some() => {
                    running.unread_input = vec![END_OF_INPUT; 1 + usize::from(running.mid_line)]
                }
                Ok(Input::End) => running.input = None,
                Ok(Input::Resize(size)) if process::resize(input, size).is_ok() => self.tty = Some(size),
                Ok(Input::Resize(_)) | Err(_) => {}
            }
        }
        self.flush_input();
    }

    pub fn flush_input(&mut self) {
        let State::Running(running) = &mut self.state else { return };
        let Some(input) = running.input.as_ref().filter(|_| !running.unread_input.is_empty()) else { return };
        match rustix::io::write(input, &running.unread_input) {
            Ok(count) => _ = running.unread_input.drain(..count),
            // A terminal that nothing has open would never take it.
            Err(_) if self.tty.is_some() && running.outputs[0].is_none() => running.unread_input.clear(),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => (running.input, running.unread_input) = (None, Vec::new()),
        }
    }

    /// Keeps and forwards one read's worth of an output, and returns its length.
    pub fn read_output(
        &mut self,
        index: usize,
        buffer: &mut [u8],
        forward: &mut impl FnMut(Kind, &[u8]),
    ) -> usize {
        let State::Running(Running { outputs, .. }) = &mut self.state else { return 0 };
        match outputs[index].as_ref().and_then(|output| read_some(output, buffer)) {
            Some([]) => 0,
            Some(bytes) => {
                if !self.is_session {
                    self.kept.push(OUTPUT_KINDS[index], bytes);
                }
                forward(OUTPUT_KINDS[index], bytes);
                bytes.len()
            }
            None => {
                outputs[index] = None;
                0
            }
        }
    }

    /// Ends the command if its process has ended. It does not wait for the end of the output, which
    /// a background process may hold open and go on filling, but takes what can be there now.
    pub fn reap(&mut self, buffer: &mut [u8], forward: &mut impl FnMut(Kind, &[u8])) -> Option<Remains> {
        let running = self.running()?;
        let (exit_code, timed_out) = (running.process.reap()?, running.timed_out);
        let exit = Exited { exit_code: if timed_out { TIMED_OUT_STATUS } else { exit_code }, timed_out };
        let capacities = running.outputs.each_ref().map(|output| {
            output
                .as_ref()
                .map_or(0, |output| rustix::pipe::fcntl_getpipe_size(output).unwrap_or(TERMINAL_BYTES))
        });
        for (index, mut left) in capacities.into_iter().enumerate() {
            while left > 0
                && let count @ 1.. = self.read_output(index, buffer, forward)
            {
                left = left.saturating_sub(count);
            }
        }
        self.ended_at_ms = Some(unix_millis());
        let State::Running(running) = std::mem::replace(&mut self.state, State::Ended(exit, Instant::now()))
        else {
            return None;
        };
        Some(Remains {
            exit,
            process: running.process,
            outputs: running.outputs.into_iter().flatten().collect(),
        })
    }
}

fn user_of(exec: &Exec) -> &str {
    exec.user.as_deref().unwrap_or("root")
}

fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// A counter would give one id to different commands across a rollback or a reboot.
fn random_id() -> String {
    let mut random = [0; 8];
    // With this flag and so few bytes, it neither waits nor fails.
    let _ = getrandom(&mut random[..6], GetRandomFlags::INSECURE);
    format!("{:012x}", u64::from_le_bytes(random))
}

/// What can be read without waiting, or `None` at the end of the stream.
pub fn read_some<'a>(stream: &OwnedFd, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    match rustix::io::read(stream, &mut *buffer) {
        Err(Errno::AGAIN | Errno::INTR) => Some(&[]),
        Ok(0) | Err(_) => None,
        Ok(count) => Some(&buffer[..count]),
    }
}
