//! A command, from its start until it is forgotten. It belongs to no connection.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use ramet_protocol::agent::frame::{Frame, Kind};
use ramet_protocol::agent::{self, Exec, Exited, Input, Program, Started, TIMED_OUT_STATUS, WindowSize};
use ramet_protocol::limits::LISTED_COMMAND_CHARS;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Signal;
use rustix::rand::{GetRandomFlags, getrandom};

use super::bulk::Traffic;
use super::drain::Drain;
use super::kept::Kept;
use super::{Interest, readable};
use crate::process::{self, Leftovers, Process, Spawned};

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
    owner: Option<String>,
    terminal: Option<String>,
    tty: Option<WindowSize>,
    started_at_ms: u64,
    ended_at_ms: Option<u64>,
    kept: Kept,
    state: State,
    /// A session, unlike other commands, keeps no output and ends with the connection that started it.
    pub is_session: bool,
}

enum State {
    Running(Box<Running>),
    Ended(Exited, Instant),
}

struct Running {
    process: Process,
    input: Option<OwnedFd>,
    /// At most one frame.
    unread_input: VecDeque<u8>,
    input_traffic: Traffic,
    mid_line: bool,
    /// In the order of [`OUTPUT_KINDS`].
    outputs: [Option<OwnedFd>; 2],
    output_traffic: [Traffic; 2],
    deadline: Option<Instant>,
    timed_out: bool,
    note: Option<String>,
    leftovers: Leftovers,
    /// From the exit of the process on: its status, and the wait for the rest of its output.
    exited: Option<(i32, Drain)>,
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
                let own_input = streams.input.as_ref().and_then(|input| rustix::fs::fstat(input).ok());
                let running = Running {
                    process,
                    input: streams.input,
                    unread_input: VecDeque::new(),
                    input_traffic: Traffic::default(),
                    output_traffic: Default::default(),
                    mid_line: false,
                    outputs: [Some(streams.output), streams.error],
                    deadline: exec
                        .timeout_ms
                        .and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))),
                    timed_out: false,
                    note: exec.note.clone(),
                    leftovers: Leftovers::new(own_input.map(|input| input.st_ino)),
                    exited: None,
                };
                (Some(running.process.pid()), State::Running(Box::new(running)))
            }
            Spawned::NotRun { exit_code, message } => {
                kept.push(Kind::ErrorData, message.as_bytes());
                (None, State::Ended(Exited { exit_code, timed_out: false }, Instant::now()))
            }
        };
        let summary = match &exec.command {
            Program::Shell(script) => script.chars().take(LISTED_COMMAND_CHARS).collect(),
            Program::Argv(argv) => argv.join(" ").chars().take(LISTED_COMMAND_CHARS).collect(),
        };
        let id = exec.id.clone().unwrap_or_else(random_id);
        let user = user_of(exec).into();
        let terminal = exec.terminal.clone();
        let started_at_ms = unix_millis();
        let ended_at_ms = pid.is_none().then_some(started_at_ms);
        Self {
            id,
            summary,
            pid,
            is_detached: exec.detached,
            user,
            owner: exec.owner.clone(),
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
        let running = self.running()?;
        running.deadline.into_iter().chain(running.exited.as_ref().map(|(_, drain)| drain.next_look())).min()
    }

    /// The command's owner, while it runs.
    pub fn owner(&self) -> Option<&String> {
        self.running().and(self.owner.as_ref())
    }

    pub fn kill(&mut self) {
        if let State::Running(running) = &mut self.state {
            running.process.kill_tree();
        }
    }

    pub fn enforce_timeout(&mut self, now: Instant) {
        if let State::Running(running) = &mut self.state
            && running.exited.is_none()
            && running.deadline.take_if(|deadline| *deadline <= now).is_some()
        {
            if running.timed_out {
                running.process.stop_waiting_for_tree();
            } else {
                running.timed_out = true;
                running.deadline = Some(now + DYING_TIME);
                running.process.kill_tree();
            }
        }
    }

    /// A signal that comes after the end has nothing left to do.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let Some(running) = self.running() else { return Ok(()) };
        let sent = running.process.signal(signal);
        // Its process group may be empty by now.
        if running.exited.is_some() { Ok(()) } else { sent }
    }

    /// Closes the agent's ends, for which a terminal sends SIGHUP. A pipe first takes the last input.
    pub fn hang_up(&mut self) {
        if let State::Running(running) = &mut self.state {
            if let (Some(_), Some(terminal), None) = (self.tty, &running.input, &running.exited) {
                running.process.hang_up(terminal);
            }
            running.outputs = [None, None];
            if self.tty.is_some() || running.unread_input.is_empty() {
                running.input = None;
                running.unread_input = VecDeque::new();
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
            let exit = running.exited.is_none().then(|| (Event::Exit, running.process.end()));
            [input, output(0), output(1), exit]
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
            running.unread_input = frame.payload.into();
        } else {
            match frame.message() {
                // In the middle of a line, a terminal's first Ctrl-D only hands that line over.
                Ok(Input::End) if self.tty.is_some() => {
                    running.unread_input = vec![END_OF_INPUT; 1 + usize::from(running.mid_line)].into()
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
        match rustix::io::write(input, running.unread_input.make_contiguous()) {
            Ok(count) => {
                running.unread_input.drain(..count);
                running.input_traffic.count_on_pipe(input, count);
            }
            // A terminal that nothing has open would never take it.
            Err(_) if self.tty.is_some() && running.outputs[0].is_none() => running.unread_input.clear(),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => (running.input, running.unread_input) = (None, VecDeque::new()),
        }
    }

    /// Keeps and forwards one read's worth of an output, and returns its length.
    pub fn read_output(
        &mut self,
        index: usize,
        buffer: &mut [u8],
        forward: &mut impl FnMut(Kind, &[u8]),
    ) -> usize {
        let State::Running(running) = &mut self.state else { return 0 };
        let Running { outputs, output_traffic, exited, .. } = &mut **running;
        let Some(output) = &outputs[index] else { return 0 };
        match read_some(output, buffer) {
            Some([]) => 0,
            Some(bytes) => {
                output_traffic[index].count_on_pipe(output, bytes.len());
                if !self.is_session {
                    self.kept.push(OUTPUT_KINDS[index], bytes);
                }
                if let Some((_, drain)) = exited {
                    drain.on_output(bytes.len());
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

    /// Notes the exit of the process, if it has ended. The command ends in [`Self::end_if_drained`].
    pub fn reap(&mut self, buffer: &mut [u8], forward: &mut impl FnMut(Kind, &[u8])) {
        let State::Running(running) = &mut self.state else { return };
        let Some(exit_code) = running.process.reap() else { return };
        running.exited = Some((exit_code, Drain::new(Instant::now())));
        // Most commands leave nothing behind, and this finds the end of their output.
        self.read_what_waits(buffer, forward);
    }

    pub fn is_draining(&self) -> bool {
        self.running().is_some_and(|running| running.exited.is_some())
    }

    /// Ends a command whose process has exited, once its output has ended or no more is expected. A
    /// background process may hold the output open and go on filling it. `is_held` says that a slow client
    /// holds the output back.
    pub fn end_if_drained(
        &mut self,
        is_held: bool,
        buffer: &mut [u8],
        forward: &mut impl FnMut(Kind, &[u8]),
    ) -> Option<Remains> {
        let State::Running(running) = &mut self.state else { return None };
        let exit = running.exit_if_drained(is_held)?;
        self.read_what_waits(buffer, forward);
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

    /// Takes as much as the outputs can hold.
    fn read_what_waits(&mut self, buffer: &mut [u8], forward: &mut impl FnMut(Kind, &[u8])) {
        let Some(running) = self.running() else { return };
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
    }
}

impl Running {
    fn exit_if_drained(&mut self, is_held: bool) -> Option<Exited> {
        let (exit_code, drain) = self.exited.as_mut()?;
        let now = Instant::now();
        if !self.timed_out && self.outputs.iter().any(Option::is_some) {
            if self.deadline.is_some_and(|deadline| deadline <= now) {
                // A filter is part of the command, and a background job is not.
                if drain.has_filter() {
                    self.timed_out = true;
                    self.process.kill_tree();
                }
            } else if now < drain.next_look()
                || !drain.is_over(now, self.leftovers.check(&self.process), is_held)
            {
                return None;
            }
        }
        let exit_code = if self.timed_out { TIMED_OUT_STATUS } else { *exit_code };
        Some(Exited { exit_code, timed_out: self.timed_out })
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
