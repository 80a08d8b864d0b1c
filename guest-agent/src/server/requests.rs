//! What the agent does with each frame from the host.

use ramet_protocol::agent::frame::{Frame, Kind};
use ramet_protocol::agent::{
    ENTRYPOINT_ID, Exec, Failure, FailureCode, Greeted, Input, Reply, Request, VERSION,
};
use ramet_protocol::limits::{
    MAX_COMMAND_ID_BYTES, MAX_COMMAND_NOTE_BYTES, MAX_OWNER_BYTES, MAX_RUNNING_COMMANDS,
};
use rustix::process::Signal;

use super::command::Command;
use super::files::{Job, Operation};
use super::{Key, Machine, Server};
use crate::generation::Status;
use crate::process::User;
use crate::wake_requests::RequestDirectory;

impl<M: Machine> Server<M> {
    /// Handles what a connection has sent, as far as there is room for the results.
    pub(super) fn serve(&mut self, index: usize) {
        loop {
            let connection = &mut self.connections[index];
            connection.flush();
            match connection.following.and_then(|key| self.commands.get_mut(&key)) {
                Some(command) if command.has_unread_input() => return,
                Some(_) if connection.only_feeds && connection.is_behind() => return,
                Some(command) => match connection.next_frame() {
                    Some(frame) if connection.only_feeds => connection.reply(&feed(command, frame)),
                    Some(frame) => command.give(frame),
                    None => return,
                },
                // An answer has no reply, and the daemon may read no more until it is taken.
                None if connection.is_behind() && !connection.carries_calls => return,
                None => match connection.next_frame() {
                    Some(frame) => {
                        if let Err(failure) = self.on_frame(index, &frame) {
                            self.connections[index].reply(&Reply::Failed(failure));
                        }
                    }
                    None => return,
                },
            }
        }
    }

    fn on_frame(&mut self, index: usize, frame: &Frame) -> Result<(), Failure> {
        match frame.message() {
            Ok(request) => self.on_request(index, request),
            // It was on its way to a command that has since ended.
            Err(_) if frame.kind != Kind::Message || frame.message::<Input>().is_ok() => Ok(()),
            Err(error) => Err(Failure::new(
                FailureCode::Unsupported,
                format!("the guest's agent is too old for this; stop and start the VM to renew it ({error})"),
            )),
        }
    }

    fn on_request(&mut self, index: usize, request: Request) -> Result<(), Failure> {
        let connection = &mut self.connections[index];
        let mut hand_over =
            |operation, path, user| self.jobs.start(Job { operation, path, user }, connection);
        match request {
            Request::Hello(hello) => {
                self.machine.greet(&hello)?;
                if let Some(status) = Status::after(self.status.as_ref(), &hello) {
                    status.write(self.machine.directory());
                    self.connections.iter_mut().for_each(|other| other.carries_calls = false);
                    self.calls.begin_generation(status.origin);
                    self.status = Some(status);
                }
                self.entrypoint.define(hello.entrypoint);
                // Before the reply, so that the host's next request finds it.
                self.start_entrypoint_if_due();
                let has_owners = !self.list_owners("").is_ok_and(|owners| owners.is_empty());
                self.connections[index].reply(&Reply::Hello(Greeted { version: VERSION, has_owners }));
            }
            Request::Exec(exec) => {
                let key = self.start(&exec)?;
                self.attach(index, key);
                if self.commands[&key].exit().is_some() {
                    self.forget_old_commands();
                }
            }
            Request::Session(exec) => {
                let key = self.start(&Exec { id: None, ..exec.clone() })?;
                self.commands.entry(key).and_modify(|command| command.is_session = true);
                self.connections[index].closes_on_hangup = exec.tty.is_some();
                self.attach(index, key);
            }
            Request::Dial(endpoint) => self.forwarder.dial(endpoint, connection)?,
            Request::Listen(endpoint) => self.forwarder.listen(endpoint, connection)?,
            Request::Take { id } => self.forwarder.take(id, connection)?,
            Request::Attach { id } => self.attach(index, self.find(&id)?),
            Request::Output { id } => {
                if self.replay(index, self.find(&id)?) {
                    self.connections[index].reply(&Reply::Done);
                }
            }
            Request::Follow { id } => self.follow(index, self.find(&id)?, false),
            Request::Feed { id } => self.follow(index, self.find(&id)?, true),
            Request::Note { id } => {
                let note = self.commands[&self.find(&id)?].note();
                self.connections[index].reply(&Reply::Note { note });
            }
            Request::Home { user } => connection.reply(&Reply::Home { path: User::find(Some(&user))?.home }),
            Request::Signal { id, signal } => {
                let signal = Signal::from_named_raw(signal).ok_or_else(|| {
                    Failure::new(FailureCode::BadRequest, format!("{signal} is not a signal"))
                })?;
                self.commands[&self.find(&id)?].signal(signal)?;
                self.connections[index].reply(&Reply::Done);
            }
            Request::ListCommands => {
                let readers = || self.connections.iter().filter(|other| other.is_reading());
                let followers = |key| readers().filter(|other| other.following == Some(key)).count();
                let commands =
                    self.commands.iter().map(|(key, command)| command.describe(followers(*key) as u32));
                let reply = Reply::Commands { commands: commands.collect() };
                self.connections[index].reply(&reply);
            }
            Request::ReadFile { path, user } => hand_over(Operation::Read, path, user)?,
            Request::WriteFile { path, user, mode, owner, defers_sync } => {
                hand_over(Operation::Write { mode, owner, defers_sync }, path, user)?
            }
            Request::Pack { path, user } => hand_over(Operation::Pack, path, user)?,
            Request::Unpack { path, user } => hand_over(Operation::Unpack, path, user)?,
            Request::Stat { path, user } => hand_over(Operation::Stat, path, user)?,
            Request::MakeDirectory { path, user, recursive } => {
                hand_over(Operation::MakeDirectory { recursive }, path, user)?
            }
            Request::Remove { path, user, recursive } => {
                hand_over(Operation::Remove { recursive }, path, user)?
            }
            Request::Watch { path, user, recursive } => {
                hand_over(Operation::Watch { recursive }, path, user)?
            }
            Request::Describe { path, user, depth } => hand_over(Operation::Describe { depth }, path, user)?,
            Request::Rename { path, user, to } => hand_over(Operation::Rename { to }, path, user)?,
            Request::GrowDisk { bytes } => hand_over(Operation::Grow(M::grow_disk, bytes), "/".into(), None)?,
            Request::Flush => hand_over(Operation::Flush, "/".into(), None)?,
            Request::ListOwners { after } => {
                let owners = self.list_owners(&after)?;
                self.connections[index].reply(&Reply::Owners { owners });
            }
            Request::EndOwned { owners } => {
                self.end_owned(&owners)?;
                self.connections[index].reply(&Reply::Done);
            }
            Request::WakeRequests => {
                let mut requests = RequestDirectory::within(self.machine.directory()).read();
                requests.wake_at = requests.wake_at.into_iter().chain(self.calls.first_timeout()).min();
                connection.reply(&Reply::WakeRequests(requests));
            }
            Request::Calls { notices } => {
                self.notices.show(notices);
                connection.reply(&self.calls.begin_connection());
                for (other, connection) in self.connections.iter_mut().enumerate() {
                    connection.carries_calls = other == index;
                }
            }
            Request::Answer { id, answer } => self.calls.on_answer(id, &answer),
            Request::Notices { notices } => self.notices.show(notices),
            Request::Connect { port } => self.dialer.call(port, self.machine.address(), connection)?,
            Request::Shutdown => {
                connection.reply(&Reply::Done);
                connection.flush();
                self.machine.power_off().unwrap_or_else(crate::log);
            }
        }
        Ok(())
    }

    fn start(&mut self, exec: &Exec) -> Result<Key, Failure> {
        if let Some(id) = &exec.id {
            if !(1..=MAX_COMMAND_ID_BYTES).contains(&id.len()) || id == ENTRYPOINT_ID {
                let message = format!(
                    "a command's id has 1 to {MAX_COMMAND_ID_BYTES} bytes, and is not {ENTRYPOINT_ID:?}"
                );
                return Err(Failure::new(FailureCode::BadRequest, message));
            }
            if let Ok(key) = self.find(id) {
                return Ok(key);
            }
        }
        if let Some((key, _)) = self.commands.iter().find(|(_, command)| command.is_joined_by(exec)) {
            return Ok(*key);
        }
        if exec.note.as_ref().is_some_and(|note| note.len() > MAX_COMMAND_NOTE_BYTES) {
            let message = format!("a command's note is at most {MAX_COMMAND_NOTE_BYTES} bytes");
            return Err(Failure::new(FailureCode::BadRequest, message));
        }
        if exec.owner.as_ref().is_some_and(|owner| !(1..=MAX_OWNER_BYTES).contains(&owner.len())) {
            let message = format!("the name of a command's owner has 1 to {MAX_OWNER_BYTES} bytes");
            return Err(Failure::new(FailureCode::BadRequest, message));
        }
        if self.commands.values().filter(|command| command.exit().is_none()).count() >= MAX_RUNNING_COMMANDS {
            let message = format!("a VM runs at most {MAX_RUNNING_COMMANDS} commands at once");
            return Err(Failure::new(FailureCode::Exhausted, message));
        }
        let command = Command::new(exec, self.spawner.spawn(exec, self.machine.vm_id())?);
        let key = self.new_key();
        self.commands.insert(key, command);
        Ok(key)
    }

    fn attach(&mut self, index: usize, key: Key) {
        if self.replay(index, key) {
            let connection = &mut self.connections[index];
            connection.following = Some(key);
            connection.only_feeds = false;
            connection.keeps_input = !self.commands[&key].is_session;
        }
    }

    fn follow(&mut self, index: usize, key: Key, only_feeds: bool) {
        let connection = &mut self.connections[index];
        let command = &self.commands[&key];
        connection.reply(&Reply::Started(command.started()));
        match command.exit() {
            Some(exit) => connection.reply(&Reply::Exited(exit)),
            None => {
                // A client that gives up on feeding a command which reads nothing must not keep its
                // connection open.
                connection.following = Some(key);
                connection.only_feeds = only_feeds;
                connection.closes_on_hangup = only_feeds;
            }
        }
    }

    /// Returns whether the command still runs.
    fn replay(&mut self, index: usize, key: Key) -> bool {
        let connection = &mut self.connections[index];
        let command = &self.commands[&key];
        connection.reply(&Reply::Started(command.started()));
        command.kept().chunks().for_each(|(kind, bytes)| connection.data(kind, bytes));
        command.exit().inspect(|exit| connection.reply(&Reply::Exited(*exit))).is_none()
    }

    fn find(&self, id: &str) -> Result<Key, Failure> {
        let found = self.commands.iter().find(|(_, command)| command.id() == id);
        found
            .map(|(key, _)| *key)
            .ok_or_else(|| Failure::new(FailureCode::NotFound, format!("the VM has no command {id:?}")))
    }
}

fn feed(command: &mut Command, frame: Frame) -> Reply {
    if frame.kind == Kind::Data && !command.takes_input() {
        let message = "the command's input is closed, or it was started without one";
        return Reply::Failed(Failure::new(FailureCode::BadRequest, message));
    }
    command.give(frame);
    Reply::Done
}
