//! The channels and listeners of one connection, and their limits. Dropping this ends them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ramet_base::error::{Error, Result, one_line};
use ramet_base::locked;
use ramet_protocol::agent::{Exec, Program};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{MAX_SSH_CHANNELS, MAX_SSH_CHANNELS_EVER, MAX_SSH_REQUEST_BYTES};
use russh::server::{ChannelOpenHandle, Handle, Msg};
use russh::{Channel, ChannelId, ChannelOpenFailure, Sig};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use super::{forward, session};
use crate::login::Login;

/// Signals that wait for their session to start, or for the guest.
const QUEUED_SIGNALS: usize = 16;

/// What each request counts as before its session starts. Until then nothing empties the session's queue, and a full
/// one would stop the connection for good.
const LEAST_REQUEST_BYTES: usize = 128;

pub struct Channels {
    table: Arc<ChannelTable>,
    sessions: HashMap<ChannelId, Session>,
    listeners: HashMap<(String, u32), AbortHandle>,
    /// The task of a session returns its channel's id.
    tasks: JoinSet<Option<ChannelId>>,
}

/// The connection's open channels. A listener's task shares it, since that opens channels too.
pub struct ChannelTable {
    pub login: Arc<Login>,
    state: Mutex<TableState>,
}

#[derive(Default)]
struct TableState {
    /// Each is dropped when its channel closes.
    open: HashMap<ChannelId, oneshot::Sender<()>>,
    count_ever: usize,
}

/// A channel's share of the limits.
pub struct ChannelSlot {
    table: Arc<ChannelTable>,
    id: ChannelId,
    /// Completes when the client has closed the channel. The library tells only its reader, so a
    /// writer would wait for ever.
    pub closed: oneshot::Receiver<()>,
    _permit: OwnedSemaphorePermit,
}

struct Session {
    request_bytes: usize,
    stage: Stage,
}

enum Stage {
    Preparing(Box<(Channel<Msg>, ChannelSlot, Exec)>),
    Running(mpsc::Sender<i32>),
}

impl ChannelTable {
    pub fn enter(self: &Arc<Self>, id: ChannelId, permit: OwnedSemaphorePermit) -> ChannelSlot {
        let (on_close, closed) = oneshot::channel();
        let mut state = locked(&self.state);
        state.open.insert(id, on_close);
        state.count_ever += 1;
        if state.count_ever > MAX_SSH_CHANNELS_EVER {
            let message =
                format!("a connection opens at most {MAX_SSH_CHANNELS_EVER} channels; connect again");
            let _ = self.login.ending.try_send(Error::new(Code::TooLarge, message));
        }
        ChannelSlot { table: self.clone(), id, closed, _permit: permit }
    }

    fn permit(&self) -> Result<OwnedSemaphorePermit> {
        self.login.permits.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                Code::TooLarge,
                format!("an identity, or a connection of the operator, has at most {MAX_SSH_CHANNELS} channels at once"),
            )
        })
    }
}

impl Drop for ChannelSlot {
    fn drop(&mut self) {
        locked(&self.table.state).open.remove(&self.id);
    }
}

impl Channels {
    pub fn new(login: Arc<Login>) -> Self {
        let table = Arc::new(ChannelTable { login, state: Mutex::default() });
        Self { table, sessions: HashMap::new(), listeners: HashMap::new(), tasks: JoinSet::new() }
    }

    fn permit(&mut self) -> Result<OwnedSemaphorePermit> {
        while let Some(ended) = self.tasks.try_join_next() {
            if let Ok(Some(id)) = ended {
                self.sessions.remove(&id);
            }
        }
        self.table.permit()
    }

    fn spawn(&mut self, task: impl Future<Output = Option<ChannelId>> + Send + 'static) -> AbortHandle {
        self.tasks.spawn(task.in_current_span())
    }

    pub fn close(&mut self, id: ChannelId) {
        self.sessions.remove(&id);
        locked(&self.table.state).open.remove(&id);
    }

    pub fn open_session(&mut self, channel: Channel<Msg>) -> Result<()> {
        let id = channel.id();
        let permit = self.permit()?;
        let stage = Stage::Preparing(Box::new((channel, self.table.enter(id, permit), Exec::default())));
        self.sessions.insert(id, Session { request_bytes: 0, stage });
        Ok(())
    }

    /// Counts the text of a session's request.
    pub fn charge(&mut self, id: ChannelId, bytes: usize) -> Result<()> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        let is_unread = matches!(session.stage, Stage::Preparing(_));
        session.request_bytes += if is_unread { bytes.max(LEAST_REQUEST_BYTES) } else { bytes };
        if session.request_bytes > MAX_SSH_REQUEST_BYTES {
            let message =
                format!("a session's command and variables have at most {MAX_SSH_REQUEST_BYTES} bytes");
            return Err(Error::new(Code::TooLarge, message));
        }
        Ok(())
    }

    /// Of a session that has not started.
    pub fn setup(&mut self, id: ChannelId) -> Option<&mut Exec> {
        match &mut self.sessions.get_mut(&id)?.stage {
            Stage::Preparing(prepared) => Some(&mut prepared.2),
            Stage::Running(_) => None,
        }
    }

    pub fn start(&mut self, id: ChannelId, command: Program) -> Option<()> {
        self.setup(id)?;
        let (to_session, signals) = mpsc::channel(QUEUED_SIGNALS);
        let login = self.table.login.clone();
        let stage = std::mem::replace(&mut self.sessions.get_mut(&id)?.stage, Stage::Running(to_session));
        let Stage::Preparing(prepared) = stage else { return None };
        let (channel, slot, setup) = *prepared;
        self.spawn(async move {
            session::run(&login, channel, slot, Exec { command, stdin: true, ..setup }, signals).await;
            Some(id)
        });
        Some(())
    }

    pub fn signal(&self, id: ChannelId, signal: &Sig) -> Option<()> {
        let Stage::Running(session) = &self.sessions.get(&id)?.stage else { return None };
        session.try_send(session::signal_number(signal)?).ok()
    }

    pub async fn dial(&mut self, channel: Channel<Msg>, reply: ChannelOpenHandle, host: &str, port: u32) {
        match self.permit().and_then(|permit| Ok((permit, forward::endpoint(host, port)?))) {
            Ok((permit, to)) => {
                let slot = self.table.enter(channel.id(), permit);
                let login = self.table.login.clone();
                self.spawn(async move {
                    forward::dial(&login, to, channel, slot, reply).await;
                    None
                });
            }
            Err(error) => reply.reject(refusal(&error)).await,
        }
    }

    /// Returns the port, which the guest chooses if it is 0.
    pub async fn listen(&mut self, host: &str, port: u32, client: Handle) -> Result<u16> {
        let permit = self.permit()?;
        let listener = forward::Listener::open(&self.table.login, host, port).await?;
        let port = listener.port;
        let table = self.table.clone();
        let task = self.spawn(async move {
            let _permit = permit;
            listener.serve(table, client).await;
            None
        });
        self.listeners.insert((host.into(), port.into()), task);
        Ok(port)
    }

    pub fn stop_listening(&mut self, host: &str, port: u32) -> bool {
        self.listeners.remove(&(host.into(), port)).map(|task| task.abort()).is_some()
    }
}

/// With the codes of RFC 4254, section 5.1.
pub fn refusal(error: &Error) -> ChannelOpenFailure {
    let kind = match error.code {
        Code::TooLarge => ChannelOpenFailure::ResourceShortage,
        _ => ChannelOpenFailure::ConnectFailed,
    };
    ChannelOpenFailure::Other { code: kind.code(), reason: one_line(&error.message) }
}
