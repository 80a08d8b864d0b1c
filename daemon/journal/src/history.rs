//! Ending the commands in a VM's history. A command's start stays open in the database until its end is recorded.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::clock::{unix_millis, unix_seconds};
use ramet_base::error::{Context, Result};
use ramet_protocol::agent::Exited;
use ramet_protocol::api::{CommandMode, Event, EventDetails, EventKind};
use ramet_store::Database;
use ramet_store::history::CommandRecord;
use tokio::time::sleep;
use tracing::warn;

use crate::journal::{EventObserver, Journal};

const FORGETTING_INTERVAL: Duration = Duration::from_secs(60);

const FORGETTING_PAUSE: Duration = Duration::from_millis(10);

pub enum CommandEnd<'a> {
    /// With how long it took in ms, if it ended earlier than now.
    Exited(Exited, Option<u64>),
    /// With why.
    Lost(&'a str),
}

/// Ends the open commands of a VM at each event that they do not outlast.
pub struct LostCommands;

impl EventObserver for LostCommands {
    fn observe(&self, journal: &Journal, event: &Event) {
        journal.lose_commands_at(event.kind, &event.subject);
    }
}

impl Journal {
    /// Records a command's end, and returns who had started it. Returns `None` if its end was recorded
    /// already.
    pub fn end_command(&self, vm: &str, id: &str, ending: CommandEnd) -> Option<Actor> {
        // Held until the event is stored, so that two tasks that learn of the same end record it once.
        let _recording = self.database.lock();
        let CommandRecord { start, open_since, .. } = logged(vm, self.database.command(vm, id))??;
        let until_now = unix_millis().saturating_sub(open_since?);
        let mut details = start.details;
        let message = match ending {
            CommandEnd::Exited(Exited { exit_code, timed_out }, took_ms) => {
                let duration_ms = Some(took_ms.unwrap_or(until_now).min(until_now));
                details = EventDetails {
                    exit_code: Some(exit_code),
                    timed_out: Some(timed_out),
                    duration_ms,
                    ..details
                };
                None
            }
            CommandEnd::Lost(why) => Some(why),
        };
        let actor = start.actor.as_deref().map(Actor::named).unwrap_or_default();
        actor.clone().sync_scope(|| self.announce_with(EventKind::CommandExited, vm, message, details));
        Some(actor)
    }

    /// Ends the commands that do not outlast an event of this kind. Those of a VM that is to recover may.
    pub fn lose_commands_at(&self, kind: EventKind, vm: &str) {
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
                matches!(self.database.vm(vm), Ok(Some(vm)) if vm.is_due_to_recover())
            }
            _ => false,
        };
        for command in open.iter().filter(|command| !may_go_on || is_session(command)) {
            self.end_command(vm, &command.id, CommandEnd::Lost(why));
        }
    }
}

pub fn is_session(command: &CommandRecord) -> bool {
    command.start.details.mode == Some(CommandMode::Session)
}

/// Logs an error in reading the history, since no command should fail because of that.
pub fn logged<T>(vm: &str, read: Result<T>) -> Option<T> {
    read.context(format!("cannot read the history of {vm}")).map_err(|error| warn!("{error}")).ok()
}

/// Removes the histories of VMs that are long gone. Never returns.
pub async fn forget_old(database: Arc<Database>) {
    loop {
        let forgot = database.forget_some_history(unix_seconds());
        let forgot = forgot.context("cannot remove old history").map_err(|error| warn!("{error}"));
        sleep(if forgot == Ok(true) { FORGETTING_PAUSE } else { FORGETTING_INTERVAL }).await;
    }
}
