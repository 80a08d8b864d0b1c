//! The agent's one loop, which serves every connection and command.
//!
//! Nothing in it waits for a peer, and it has no timer but the timeouts of commands and calls, the checks of
//! what a command has left behind, the wait for it to take the input of a host that has left, and the entry
//! point's next start. Only what waits for the disk, the console or the guest's servers gets a thread.

mod bulk;
mod calls;
mod command;
mod connection;
mod dial;
mod drain;
mod entrypoint;
mod files;
mod forward;
mod inbox;
mod kept;
mod notices;
mod owners;
mod requests;
mod tunnel;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::agent::{ENTRYPOINT_ID, Failure, FailureCode, Hello, Reply};
use ramet_protocol::limits::{MAX_AGENT_CONNECTIONS, MAX_ENDED_COMMANDS, MAX_ENDED_OUTPUT_BYTES};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::generation::Status;
use crate::process::Spawner;
use calls::Calls;
use command::{Command, Event, read_some};
use connection::Connection;
use dial::Dialer;
use entrypoint::Keeper;
pub use entrypoint::stop_entrypoint;
use files::Jobs;
use forward::Forwarder;
use notices::NoticeBoard;

/// What the agent does to the system as a whole.
pub trait Machine {
    fn greet(&mut self, hello: &Hello) -> io::Result<()>;
    fn vm_id(&self) -> &str;
    /// Its address on the network, if it has one.
    fn address(&self) -> Option<IpAddr>;
    fn power_off(&mut self) -> io::Result<()>;
    /// Where the agent keeps what must outlast its process, but not the boot.
    fn directory(&self) -> &Path;
    /// Waits until the disk has this size, and grows the file system to it.
    fn grow_disk(bytes: u64) -> io::Result<()>;
}

/// Names a command or a stray within this process. Later ones have higher keys.
type Key = u64;

pub struct Server<M> {
    listener: OwnedFd,
    machine: M,
    spawner: Spawner,
    jobs: Jobs,
    entrypoint: Keeper,
    dialer: Dialer,
    forwarder: Forwarder,
    calls: Calls,
    notices: NoticeBoard,
    status: Option<Status>,
    connections: Vec<Connection>,
    commands: BTreeMap<Key, Command>,
    /// The output of background processes whose command has ended. It is read and dropped, so that
    /// they neither block nor die of SIGPIPE.
    strays: BTreeMap<Key, OwnedFd>,
    last_key: Key,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Source {
    Listener,
    Connection(usize),
    Command(Key, Event),
    Stray(Key),
    Calls(calls::Event),
}

impl<M: Machine> Server<M> {
    /// `listener` must not block.
    pub fn new(listener: OwnedFd, machine: M, spawner: Spawner) -> Self {
        Self {
            entrypoint: Keeper::recover(machine.directory()),
            calls: Calls::open(machine.directory()),
            notices: NoticeBoard::within(machine.directory()),
            status: Status::read(machine.directory()).ok(),
            listener,
            machine,
            spawner,
            jobs: Jobs::default(),
            dialer: Dialer::default(),
            forwarder: Forwarder::default(),
            connections: Vec::new(),
            commands: BTreeMap::new(),
            strays: BTreeMap::new(),
            last_key: 0,
            buffer: vec![0; CHUNK_BYTES],
        }
    }

    pub fn add_serial_port(&mut self, port: File) -> io::Result<()> {
        self.connections.push(Connection::serial(port.into())?);
        Ok(())
    }

    pub fn run(mut self) -> io::Result<()> {
        loop {
            for source in self.wait()? {
                match source {
                    Source::Listener => self.accept(),
                    Source::Connection(index) => self.connections[index].on_ready(),
                    Source::Command(key, event) => self.on_command(key, event),
                    Source::Stray(key) => self.on_stray(key),
                    Source::Calls(event) => self.calls.on_ready(event),
                }
            }
            let now = Instant::now();
            self.commands.values_mut().for_each(|command| command.enforce_timeout(now));
            self.connections.iter_mut().for_each(|connection| connection.enforce_deadline(now));
            self.end_drained_commands();
            (0..self.connections.len()).for_each(|index| self.serve(index));
            self.calls.tend(self.connections.iter_mut().find(|connection| connection.carries_calls));
            self.connections.retain(Connection::is_open);
            self.end_abandoned_sessions();
            self.start_entrypoint_if_due();
        }
    }

    fn wait(&self) -> io::Result<Vec<Source>> {
        let mut sources = Vec::new();
        let mut fds = Vec::new();
        let mut watch = |source, (fd, flags)| {
            sources.push(source);
            fds.push(PollFd::from_borrowed_fd(fd, flags));
        };
        watch(Source::Listener, readable(&self.listener));
        for (index, connection) in self.connections.iter().enumerate() {
            connection.interest().into_iter().for_each(|interest| watch(Source::Connection(index), interest));
        }
        for (key, command) in &self.commands {
            command
                .interests(self.is_held(*key))
                .for_each(|(event, interest)| watch(Source::Command(*key, event), interest));
        }
        self.strays.iter().for_each(|(key, stray)| watch(Source::Stray(*key), readable(stray)));
        self.calls.interests().for_each(|(event, interest)| watch(Source::Calls(event), interest));

        let deadlines = self.commands.values().filter_map(Command::deadline);
        let deadlines = deadlines.chain(self.connections.iter().filter_map(Connection::deadline));
        let deadline = deadlines.chain(self.entrypoint.due()).chain(self.calls.due()).min();
        let timeout = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sources
            .into_iter()
            .zip(fds)
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(source, _)| source)
            .collect())
    }

    fn accept(&mut self) {
        match accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(Connection::new) {
            Ok(connection) if self.connections.len() + self.jobs.count() < MAX_AGENT_CONNECTIONS => {
                self.connections.push(connection);
            }
            Ok(mut connection) => {
                let message = format!("the guest serves at most {MAX_AGENT_CONNECTIONS} connections at once");
                connection.reply(&Reply::Failed(Failure::new(FailureCode::Exhausted, message)));
                connection.flush();
            }
            // The connection stays queued, and trying again at once would spin.
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(_) => {}
        }
    }

    fn on_command(&mut self, key: Key, event: Event) {
        let Some(command) = self.commands.get_mut(&key) else { return };
        let mut forward = output_sink(&mut self.connections, &mut self.entrypoint, key, command);
        match event {
            Event::Input => command.flush_input(),
            Event::Output(index) => _ = command.read_output(index, &mut self.buffer, &mut forward),
            Event::Exit => command.reap(&mut self.buffer, &mut forward),
        }
    }

    fn end_drained_commands(&mut self) {
        let draining = self.commands.iter().filter(|(_, command)| command.is_draining());
        for key in draining.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.end_if_drained(key);
        }
    }

    fn end_if_drained(&mut self, key: Key) {
        let is_held = self.is_held(key);
        let Some(command) = self.commands.get_mut(&key) else { return };
        let remains = {
            let mut forward = output_sink(&mut self.connections, &mut self.entrypoint, key, command);
            command.end_if_drained(is_held, &mut self.buffer, &mut forward)
        };
        let Some(mut remains) = remains else { return };
        for follower in followers(&mut self.connections, key) {
            follower.following = None;
            follower.reply(&Reply::Exited(remains.exit));
            follower.flush();
        }
        if command.id() == ENTRYPOINT_ID {
            if remains.exit.exit_code != 0 {
                // What it left behind would be in the way of its next start.
                remains.process.kill_tree();
            }
            self.entrypoint.on_exit(remains.exit.exit_code);
        }
        // The caller has its answer, and does not wait for the tidying up.
        self.spawner.retire(remains.process);
        for output in remains.outputs {
            let key = self.new_key();
            self.strays.insert(key, output);
        }
        self.forget_old_commands();
    }

    /// A slow reader holds the command back, as a pipe would.
    fn is_held(&self, key: Key) -> bool {
        self.connections.iter().any(|other| other.following == Some(key) && other.is_behind())
    }

    /// Ends the sessions whose connection is gone. After a resume or a fork, that is all of them.
    fn end_abandoned_sessions(&mut self) {
        self.commands.retain(|key, command| {
            if command.is_session && followers(&mut self.connections, *key).next().is_none() {
                command.hang_up();
            }
            !command.is_session || command.exit().is_none()
        });
    }

    fn on_stray(&mut self, key: Key) {
        if self.strays.get(&key).is_some_and(|stray| read_some(stray, &mut self.buffer).is_none()) {
            self.strays.remove(&key);
        }
    }

    fn forget_old_commands(&mut self) {
        let forgettable =
            self.commands.iter().filter(|(_, command)| command.id() != ENTRYPOINT_ID && !command.is_session);
        let mut ended: Vec<_> = forgettable
            .filter_map(|(key, command)| Some((command.ended_at()?, *key, command.is_detached)))
            .collect();
        ended.sort_unstable();
        // Results that wait for a reader are not pushed out by those that have had one.
        let mut totals = [(0, 0); 2];
        for (_, key, is_detached) in ended.into_iter().rev() {
            let (count, bytes) = &mut totals[usize::from(is_detached)];
            *count += 1;
            *bytes += self.commands[&key].kept().cost();
            if *count > MAX_ENDED_COMMANDS || *bytes > MAX_ENDED_OUTPUT_BYTES {
                self.commands.remove(&key);
            }
        }
    }

    fn new_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }
}

type Interest<'a> = (BorrowedFd<'a>, PollFlags);

fn readable(fd: &impl AsFd) -> Interest<'_> {
    (fd.as_fd(), PollFlags::IN)
}

fn followers(connections: &mut [Connection], key: Key) -> impl Iterator<Item = &mut Connection> {
    connections.iter_mut().filter(move |connection| connection.following == Some(key))
}

/// Passes a command's output to those who follow it, and that of the entry point to the console too.
fn output_sink<'a>(
    connections: &'a mut [Connection],
    keeper: &'a mut Keeper,
    key: Key,
    command: &Command,
) -> impl FnMut(Kind, &[u8]) + use<'a> {
    let is_entrypoint = command.id() == ENTRYPOINT_ID;
    move |kind, bytes| {
        followers(connections, key).filter(|to| to.is_reading()).for_each(|to| to.data(kind, bytes));
        if is_entrypoint {
            keeper.show(bytes);
        }
    }
}
