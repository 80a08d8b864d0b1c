//! The commands in a VM's history: one start and one exit for each that a user asks for.
//!
//! The connection that starts a command records that, and its exit if it sees it ([`record`]). A command
//! that no client watches is the job of its VM's [`follow`]er. A start stays open in the database until
//! its exit is recorded, so this holds across suspends and daemons.

mod follow;
mod record;
mod text;

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::Exited;
use ramet_protocol::api::{CommandMode, EventDetails, EventKind, VmId, VmState};
use tokio::time::sleep;

use crate::actor::Actor;
use crate::database::history::CommandRecord;
use crate::database::unix_millis;
use crate::error::{Context, Result};
use crate::{Daemon, log};
pub use follow::follow;
pub use record::{Recorder, Watch, Watches};

const FORGETTING_INTERVAL: Duration = Duration::from_secs(60);
const FORGETTING_PAUSE: Duration = Duration::from_millis(10);

enum Ending<'a> {
    /// With how long it took, in ms, if that was not until now.
    Exited(Exited, Option<u64>),
    /// With why.
    Lost(&'a str),
}

impl Daemon {
    /// Returns once the exit is recorded, and what follows a command is done, by this caller or another.
    /// False if its checkpoint is lacking.
    async fn command_exited(
        self: &Arc<Self>,
        vm: &VmId,
        id: &str,
        exited: Exited,
        took_ms: Option<u64>,
    ) -> bool {
        let _alone = self.queues.alone(&format!("command {vm} {id}")).await;
        match self.end_command(vm.as_str(), id, Ending::Exited(exited, took_ms)) {
            Some(actor) => actor.does(crate::durable::after_command(self, vm)).await,
            None => true,
        }
    }

    /// Returns who had asked for it, unless it had ended before.
    fn end_command(&self, vm: &str, id: &str, ending: Ending) -> Option<Actor> {
        // Until the event is stored, so that two who learn of the same thing record it once.
        let _recording = self.database.lock();
        let CommandRecord { start, open_since, .. } = logged(vm, self.database.command(vm, id))??;
        let (until_now, mut details) = (unix_millis().saturating_sub(open_since?), start.details);
        let message = match ending {
            Ending::Exited(Exited { exit_code, timed_out }, took_ms) => {
                let duration_ms = Some(took_ms.unwrap_or(until_now).min(until_now));
                details = EventDetails {
                    exit_code: Some(exit_code),
                    timed_out: Some(timed_out),
                    duration_ms,
                    ..details
                };
                None
            }
            Ending::Lost(why) => Some(why),
        };
        let actor = start.actor.as_deref().map(Actor::named).unwrap_or_default();
        actor.clone().does_now(|| self.announce_with(EventKind::CommandExited, vm, message, details));
        Some(actor)
    }

    /// Ends the commands that do not outlast an event of this kind. Those of a VM that is to recover may.
    pub(crate) fn lose_commands_at(&self, kind: EventKind, vm: &str) {
        let why = match kind {
            EventKind::Suspended => "the VM was suspended",
            EventKind::Stopped => "the VM was stopped",
            EventKind::Killed => "the VM was killed",
            EventKind::Crashed => "the VM crashed",
            EventKind::Deleted | EventKind::Evicted => "the VM was deleted",
            _ => return,
        };
        let open = logged(vm, self.database.open_commands(vm)).unwrap_or_default();
        let may_go_on = match kind {
            EventKind::Suspended => true,
            EventKind::Crashed | EventKind::Killed => {
                matches!(self.database.vm(vm), Ok(Some(vm)) if crate::durable::recover::is_due(&vm))
            }
            _ => false,
        };
        for command in open.iter().filter(|command| !may_go_on || is_session(command)) {
            self.end_command(vm, &command.id, Ending::Lost(why));
        }
    }

    /// Leaves a command to its VM's follower.
    fn stop_watching(&self, vm: &VmId) {
        match (self.process(vm), self.database.vm(vm.as_str())) {
            (Some(vmm), _) => vmm.watches.dropped.notify_one(),
            // Its start may have been recorded after the VM's end.
            (None, Ok(None)) => self.lose_commands_at(EventKind::Deleted, vm.as_str()),
            (None, Ok(Some(record))) if record.state == VmState::Stopped => {
                let crashed = record.last_exit.is_some_and(|exit| exit.reason == "crashed");
                self.lose_commands_at(
                    if crashed { EventKind::Crashed } else { EventKind::Killed },
                    vm.as_str(),
                );
            }
            (None, _) => {}
        }
    }
}

fn is_session(command: &CommandRecord) -> bool {
    command.start.details.mode == Some(CommandMode::Session)
}

/// No command fails for want of a record.
fn logged<T>(vm: &str, read: Result<T>) -> Option<T> {
    read.context(format!("cannot read the history of {vm}")).map_err(log).ok()
}

/// Removes the histories of VMs that are long gone. Never returns.
pub async fn forget_old(daemon: Arc<Daemon>) {
    loop {
        let forgot = daemon.database.forget_some_history(unix_millis() / 1000);
        let forgot = forgot.context("cannot remove old history").map_err(log);
        sleep(if forgot == Ok(true) { FORGETTING_PAUSE } else { FORGETTING_INTERVAL }).await;
    }
}
