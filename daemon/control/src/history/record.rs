//! Where each command of a user passes, by whichever door it came.

use std::sync::{Arc, Mutex};

use ramet_protocol::agent::{Exec, Exited, Request, Started};
use ramet_protocol::api::{CommandMode, EventDetails, EventKind, VmId};
use ramet_protocol::limits::MAX_COMMAND_ID_BYTES;
use tokio::sync::Notify;

use super::{logged, text};
use crate::actor::Actor;
use crate::budgets::{Reservation, Tab};
use crate::error::Result;
use crate::guest::Guest;
use crate::mask::Mask;
use crate::meter::Meter;
use crate::{Daemon, locked, ssh};

/// A user's name is cut to this length.
const USER_CHARS: usize = 128;

/// Records what one caller runs in one VM.
pub struct Recorder {
    daemon: Arc<Daemon>,
    vm: VmId,
    actor: Actor,
    mask: Mask,
    watches: Arc<Watches>,
    meter: Arc<Meter>,
}

/// The commands of one process whose exit a client's connection will see.
#[derive(Default)]
pub struct Watches {
    /// An id is here once for each connection.
    ids: Mutex<Vec<String>>,
    /// Told when a connection has ended before its command.
    pub(super) dropped: Notify,
}

/// A request that starts a command or follows one, and has had no reply yet.
pub struct Entry {
    recorder: Arc<Recorder>,
    /// Nothing if it only follows.
    start: Option<EventDetails>,
    /// Whether the guest may have the command already, and then only attaches to it.
    may_attach: bool,
    /// From the VM's budget.
    reserved: Option<Reservation>,
}

/// A connection's promise to report a command's exit.
pub struct Watch {
    recorder: Arc<Recorder>,
    id: String,
    is_over: bool,
}

impl Recorder {
    pub fn new(daemon: &Arc<Daemon>, guest: &Guest) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            vm: guest.id.clone(),
            actor: Actor::current(),
            mask: guest.mask.clone(),
            watches: guest.watches.clone(),
            meter: guest.meter.clone(),
        })
    }

    /// Comes before each request is sent. An error keeps it from the guest.
    pub fn admit(self: &Arc<Self>, request: &Request) -> Result<Option<Entry>> {
        let Some(mut entry) = self.entry(request) else { return Ok(None) };
        let tab = self.meter.tab.get().filter(|_| entry.start.is_some());
        entry.reserved = tab.map(Tab::reserve_command).transpose()?;
        Ok(Some(entry))
    }

    /// Nothing for a request that has no part in a user's command.
    pub fn entry(self: &Arc<Self>, request: &Request) -> Option<Entry> {
        let recorder = self.clone();
        let (exec, mode) = match request {
            Request::Session(exec) if exec.command == ssh::command::sftp() => return None,
            Request::Session(exec) => (exec, CommandMode::Session),
            Request::Exec(exec @ Exec { terminal: Some(_), tty: Some(_), .. }) => {
                (exec, CommandMode::Terminal)
            }
            Request::Exec(exec) if exec.detached => (exec, CommandMode::Background),
            Request::Exec(exec) => (exec, CommandMode::Exec),
            Request::Attach { .. } | Request::Follow { .. } => {
                return Some(Entry { recorder, start: None, may_attach: true, reserved: None });
            }
            _ => return None,
        };
        let user = exec.user.as_deref().unwrap_or("root");
        let start = EventDetails {
            command: Some(text::of(&exec.command, &self.mask)),
            user: Some(self.mask.apply(user).chars().take(USER_CHARS).collect()),
            mode: Some(mode),
            name: exec.terminal.clone(),
            ..EventDetails::default()
        };
        Some(Entry {
            recorder,
            reserved: None,
            start: Some(start),
            may_attach: exec.id.is_some() || mode == CommandMode::Terminal,
        })
    }
}

impl Entry {
    pub fn started(self, started: &Started) -> Watch {
        let Recorder { daemon, vm, actor, watches, .. } = &*self.recorder;
        let (vm, id) = (vm.as_str(), started.id.chars().take(MAX_COMMAND_ID_BYTES).collect::<String>());
        // First, so that the follower never finds it open and unwatched.
        locked(&watches.ids).push(id.clone());
        self.reserved.into_iter().for_each(Reservation::keep);
        if let Some(start) = self.start {
            let _recording = daemon.database.lock();
            if !self.may_attach || logged(vm, daemon.database.command(vm, &id)).flatten().is_none() {
                let details = EventDetails { command_id: Some(id.clone()), ..start };
                actor.clone().does_now(|| daemon.announce_with(EventKind::CommandStarted, vm, None, details));
            }
        }
        Watch { recorder: self.recorder, id, is_over: false }
    }
}

impl Watch {
    /// Await it before the client is told. False if the checkpoint that is to follow it is lacking.
    pub async fn exited(mut self, exited: Exited) -> bool {
        let Recorder { daemon, vm, .. } = &*self.recorder;
        let is_safe = daemon.command_exited(vm, &self.id, exited, None).await;
        self.is_over = true;
        is_safe
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Recorder { daemon, vm, watches, .. } = &*self.recorder;
        let mut ids = locked(&watches.ids);
        ids.iter().position(|id| *id == self.id).map(|at| ids.swap_remove(at));
        drop(ids);
        if !self.is_over {
            daemon.stop_watching(vm);
        }
    }
}

impl Watches {
    pub(super) fn has(&self, id: &str) -> bool {
        locked(&self.ids).iter().any(|watched| watched == id)
    }
}
