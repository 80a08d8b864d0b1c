//! Carrying calls from the guest's programs to the daemon, and answers back.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use ramet_protocol::agent::{Answer, Call, CallId, Failure, FailureCode, Origin, Reply};
use ramet_protocol::limits::{CALL_TIMEOUT_SECONDS, MAX_CALL_BYTES, MAX_CALLERS, MAX_QUEUED_CALLS};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use super::connection::Connection;
use super::{Interest, readable};
use crate::call_client::SOCKET_FILE;
use crate::{cannot, log, random};

const CALL_TIMEOUT: Duration = Duration::from_secs(CALL_TIMEOUT_SECONDS);

pub struct Calls {
    listener: Option<UnixListener>,
    callers: Vec<CallerConnection>,
    /// Oldest first.
    pending: Vec<Pending>,
    /// When the daemon's connection ended, if there is none.
    disconnected_since: Option<Instant>,
    /// Whether a daemon has ever taken this guest's calls. One that only `ramet-vmm` runs has none to wait for.
    has_had_daemon: bool,
}

#[derive(Clone, Copy)]
pub enum Event {
    Listener,
    Caller(usize),
}

struct CallerConnection {
    connection: Connection,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Silent,
    Asked(CallId),
    Answered,
}

struct Pending {
    id: CallId,
    call: Call,
    /// Whether it has yet to go out on the present connection.
    is_due: bool,
    /// Whether a daemon may have acted on it.
    was_sent: bool,
}

impl Calls {
    /// The agent serves the host even if it cannot have its socket.
    pub fn open(directory: &Path) -> Self {
        let listener = listen(&directory.join(SOCKET_FILE)).map_err(cannot("listen for calls"));
        let listener = listener.map_err(log).ok();
        let disconnected_since = Some(Instant::now());
        Self { listener, callers: Vec::new(), pending: Vec::new(), disconnected_since, has_had_daemon: false }
    }

    pub fn interests(&self) -> impl Iterator<Item = (Event, Interest<'_>)> {
        let callers = self.callers.iter().enumerate();
        let callers =
            callers.filter_map(|(index, caller)| Some((Event::Caller(index), caller.connection.interest()?)));
        self.listener.iter().map(|listener| (Event::Listener, readable(listener))).chain(callers)
    }

    /// When the calls that can do without a daemon stop waiting for one. They wait that long for the hello
    /// that follows a resume or a fork.
    pub fn due(&self) -> Option<Instant> {
        let waits = |pending: &Pending| !self.waits_for_daemon(&pending.call) && self.has_caller(pending.id);
        Some(self.disconnected_since? + CALL_TIMEOUT).filter(|_| self.pending.iter().any(waits))
    }

    /// Whether this call waits without a timeout while no daemon is connected.
    fn waits_for_daemon(&self, call: &Call) -> bool {
        match call {
            // Until it is greeted, a copy of a guest would take itself for the original.
            Call::Ping => self.has_had_daemon,
            Call::Progress { .. } | Call::Budget => false,
            _ => true,
        }
    }

    /// The Unix second by which the first wait has timed out.
    pub fn first_timeout(&self) -> Option<u64> {
        let timeouts = self.pending.iter().filter_map(|pending| match &pending.call {
            Call::Wait(wait) => wait.until,
            _ => None,
        });
        Some(timeouts.min()?.div_ceil(1000))
    }

    pub fn on_ready(&mut self, event: Event) {
        let Event::Caller(index) = event else { return self.accept() };
        let CallerConnection { connection, state } = &mut self.callers[index];
        connection.on_ready();
        connection.flush();
        let frame = connection.next_frame();
        let call = match frame.as_ref().map(|frame| (frame.payload.len(), frame.message::<Call>())) {
            None if connection.unread_bytes() <= MAX_CALL_BYTES => return,
            Some((..=MAX_CALL_BYTES, Ok(call))) if *state == State::Silent => call,
            _ => return connection.close(),
        };
        match call.check() {
            Ok(()) if matches!(call, Call::EndWait { .. }) => connection.close(),
            Ok(()) => self.callers[index].state = State::Asked(self.add(call)),
            Err(why) => self.callers[index].answer(&refusal(FailureCode::BadRequest, why)),
        }
    }

    pub fn on_answer(&mut self, id: CallId, answer: &Answer) {
        let Some(index) = self.pending.iter().position(|pending| pending.id == id) else { return };
        let is_heard = self.tell(id, answer);
        if let Call::Wait(_) = self.pending.remove(index).call {
            self.add(Call::EndWait { wait: id, took: is_heard && matches!(answer, Answer::Signal { .. }) });
        }
    }

    /// Returns the first reply.
    pub fn begin_connection(&mut self) -> Reply {
        self.has_had_daemon = true;
        self.pending.iter_mut().for_each(|pending| pending.is_due = true);
        let ids = self.pending.iter().filter_map(|pending| match pending.call {
            Call::Wait(_) => Some(pending.id),
            Call::EndWait { wait, .. } => Some(wait),
            _ => None,
        });
        Reply::Waits { ids: ids.collect() }
    }

    /// Calls that were already sent belong to the original guest, and are not sent again. A wait for a signal
    /// continues as a new call.
    pub fn begin_generation(&mut self, origin: Origin) {
        for mut pending in std::mem::take(&mut self.pending) {
            match pending.call {
                _ if !pending.was_sent => {}
                Call::EndWait { .. } => {}
                Call::Wait(_) => {
                    let old = std::mem::replace(&mut pending.id, random());
                    self.caller(old).into_iter().for_each(|caller| caller.state = State::Asked(pending.id));
                }
                _ => {
                    self.tell(pending.id, &Answer::Copied { origin });
                    continue;
                }
            }
            self.pending.push(pending);
        }
    }

    /// Call it at the end of each iteration of the agent's loop.
    pub fn tend(&mut self, mut daemon: Option<&mut Connection>) {
        self.forget_callers();
        if let Some(daemon) = &mut daemon {
            for pending in self.pending.iter_mut().filter(|pending| pending.is_due) {
                if daemon.is_behind() || !daemon.carries_calls {
                    break;
                }
                daemon.reply(&Reply::Call { id: pending.id, call: pending.call.clone() });
                daemon.flush();
                pending.is_due = false;
                // Just after a restore, this write is how the agent learns that the connection is gone.
                pending.was_sent |= daemon.carries_calls;
            }
        }
        let is_disconnected = !daemon.is_some_and(|daemon| daemon.carries_calls);
        self.disconnected_since =
            is_disconnected.then(|| self.disconnected_since.unwrap_or_else(Instant::now));
        if self.due().is_some_and(|due| due <= Instant::now()) {
            let timed_out = self.pending.iter().filter(|pending| !self.waits_for_daemon(&pending.call));
            for id in timed_out.map(|pending| pending.id).collect::<Vec<_>>() {
                self.tell(id, &Answer::NoDaemon);
            }
            self.forget_callers();
        }
    }

    fn forget_callers(&mut self) {
        let is_over = |caller: &mut CallerConnection| {
            !caller.connection.is_open() || caller.state == State::Answered && !caller.connection.is_behind()
        };
        if self.callers.extract_if(.., is_over).count() == 0 {
            return;
        }
        let mut queued = 0;
        for index in (0..self.pending.len()).rev() {
            let Pending { id, ref call, .. } = self.pending[index];
            if self.has_caller(id) {
                continue;
            }
            let is_dropped = matches!(call, Call::Ping | Call::Budget | Call::Checkpoint { .. });
            queued += usize::from(!is_dropped);
            match call {
                Call::Wait(_) => self.pending[index] = Pending::new(Call::EndWait { wait: id, took: false }),
                _ if is_dropped => _ = self.pending.remove(index),
                // Without it, the signal would be given again.
                Call::EndWait { took: true, .. } => {}
                _ if queued > MAX_QUEUED_CALLS => _ = self.pending.remove(index),
                _ => {}
            }
        }
    }

    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        match accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(Connection::new) {
            Ok(connection) if self.callers.len() < MAX_CALLERS => {
                self.callers.push(CallerConnection { connection, state: State::Silent });
            }
            Ok(mut connection) => {
                let why = format!("{MAX_CALLERS} programs already wait for the daemon");
                connection.answer(&refusal(FailureCode::Exhausted, why));
            }
            // The connection stays queued, and trying again at once would spin.
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(_) => {}
        }
    }

    fn add(&mut self, call: Call) -> CallId {
        let pending = Pending::new(call);
        let id = pending.id;
        self.pending.push(pending);
        id
    }

    /// Returns whether the caller was still there.
    fn tell(&mut self, id: CallId, answer: &Answer) -> bool {
        self.caller(id).is_some_and(|caller| {
            caller.answer(answer);
            caller.connection.is_open()
        })
    }

    fn caller(&mut self, id: CallId) -> Option<&mut CallerConnection> {
        self.callers.iter_mut().find(|caller| caller.state == State::Asked(id))
    }

    fn has_caller(&self, id: CallId) -> bool {
        self.callers.iter().any(|caller| caller.state == State::Asked(id))
    }
}

impl CallerConnection {
    fn answer(&mut self, answer: &Answer) {
        self.state = State::Answered;
        self.connection.answer(answer);
    }
}

impl Pending {
    fn new(call: Call) -> Self {
        Self { id: random(), call, is_due: true, was_sent: false }
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = ramet_protocol::unix::bind(path)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn refusal(code: FailureCode, why: String) -> Answer {
    Answer::Failed(Failure::new(code, why))
}
