//! Recording the commands that users start, whichever way they reach the guest.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_base::actor::Actor;
use ramet_base::error::Result;
use ramet_base::locked;
use ramet_base::mask::Mask;
use ramet_budgets::Reservation;
use ramet_journal::history::logged;
use ramet_machine::guest::{CommandObserver, CommandWatch, Guest, PendingCommand, session};
use ramet_protocol::agent::{Exec, Exited, Request, Started};
use ramet_protocol::api::{CommandMode, EventDetails, EventKind, VmId};
use ramet_protocol::limits::MAX_COMMAND_ID_BYTES;

use super::exits::{command_exited, stop_watching};
use super::text;
use crate::state::Core;
use crate::state::running::RunningVm;

/// A user's name is cut to this length.
const USER_CHARS: usize = 128;

/// Records what one caller runs in one VM.
pub struct Recorder {
    core: Arc<Core>,
    vm: VmId,
    actor: Actor,
    mask: Mask,
    vmm: Arc<RunningVm>,
}

/// A request that starts a command or follows one, and has had no reply yet.
struct Entry {
    recorder: Arc<Recorder>,
    /// The details of its start event. `None` if it only follows a command.
    start: Option<EventDetails>,
    /// Whether the guest may have the command already, and then only attaches to it.
    may_attach: bool,
    /// One command of the VM's budget, which is given back unless the command starts.
    reserved: Option<Reservation>,
}

/// A connection that waits for a command's exit. If it is dropped before that, the VM's follower takes over.
struct Watch {
    recorder: Arc<Recorder>,
    id: String,
    is_over: bool,
}

impl Recorder {
    pub fn new(core: &Arc<Core>, guest: &Guest, vmm: Arc<RunningVm>) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            vm: guest.id.clone(),
            actor: Actor::current(),
            mask: guest.mask.clone(),
            vmm,
        })
    }

    /// `None` for a request that neither starts nor follows a user's command.
    fn entry(self: &Arc<Self>, request: &Request) -> Option<Entry> {
        let recorder = self.clone();
        let (exec, mode) = match request {
            // A transfer of files is no command.
            Request::Session(exec) if exec.command == session::sftp() => return None,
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

impl CommandObserver for Recorder {
    fn admit(self: Arc<Self>, request: &Request) -> Result<Option<Box<dyn PendingCommand>>> {
        let Some(mut entry) = self.entry(request) else { return Ok(None) };
        if let (Some(usage), Some(_)) = (self.vmm.usage.get(), &entry.start) {
            entry.reserved = Some(usage.reserve_command()?);
        }
        Ok(Some(Box::new(entry)))
    }

    fn readmit(self: Arc<Self>, request: &Request) -> Option<Box<dyn PendingCommand>> {
        Some(Box::new(self.entry(request)?))
    }
}

impl PendingCommand for Entry {
    fn started(self: Box<Self>, started: &Started) -> Box<dyn CommandWatch> {
        let Recorder { core, vm, actor, vmm, .. } = &*self.recorder;
        let vm = vm.as_str();
        let id = started.id.chars().take(MAX_COMMAND_ID_BYTES).collect::<String>();
        // First, so that the follower never finds it open and unwatched.
        locked(&vmm.watches.ids).push(id.clone());
        if let Some(reserved) = self.reserved {
            reserved.keep();
        }
        if let Some(start) = self.start {
            let _recording = core.database.lock();
            if !self.may_attach || logged(vm, core.database.command(vm, &id)).flatten().is_none() {
                let details = EventDetails { command_id: Some(id.clone()), ..start };
                actor
                    .clone()
                    .sync_scope(|| core.journal.announce_with(EventKind::CommandStarted, vm, None, details));
            }
        }
        Box::new(Watch { recorder: self.recorder, id, is_over: false })
    }
}

impl CommandWatch for Watch {
    fn exited(mut self: Box<Self>, exited: Exited) -> BoxFuture<'static, bool> {
        Box::pin(async move {
            let Recorder { core, vm, .. } = &*self.recorder;
            let is_safe = command_exited(core, vm, &self.id, exited, None).await;
            self.is_over = true;
            is_safe
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Recorder { core, vm, vmm, .. } = &*self.recorder;
        let mut ids = locked(&vmm.watches.ids);
        if let Some(index) = ids.iter().position(|id| *id == self.id) {
            ids.swap_remove(index);
        }
        drop(ids);
        if !self.is_over {
            stop_watching(core, vm);
        }
    }
}
