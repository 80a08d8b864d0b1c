//! Learning how the commands end that no client watches. This keeps no VM awake, and asks nothing of a
//! guest that has no such command.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::error::Result;
use ramet_journal::history::{CommandEnd, is_session};
use ramet_machine::guest::Guest;
use ramet_protocol::agent::{Command, Exited, TIMED_OUT_STATUS};
use ramet_protocol::api::{Event, EventKind};
use ramet_protocol::limits::{MAX_AWAITED_COMMANDS, MAX_PAGE_ENTRIES, MAX_RUNNING_COMMANDS};
use ramet_store::VmRecord;
use ramet_store::history::{CommandRecord, Span};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::exits::command_exited;
use crate::state::Core;
use crate::state::running::RunningVm;

/// Between two checks of commands that have no connection to wait on, and after a failure.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

struct Follower {
    core: Arc<Core>,
    vmm: Arc<RunningVm>,
    vm: VmRecord,

    /// Whether the guest may have come from a snapshot in which commands ran that have ended since.
    may_repeat: bool,
    /// The id of the last event before this process.
    began_after: u64,
    awaited: HashSet<String>,
    /// A task for each command in `awaited`, which returns that command's id.
    waits: JoinSet<String>,
}

/// Starts the follower of a process, which ends with it.
pub fn follow(core: &Arc<Core>, vm: &VmRecord, vmm: Arc<RunningVm>) {
    let may_repeat = vm.snapshot_id.is_some() && core.database.has_had_commands(&vm.id).unwrap_or(false);
    let began_after = core.database.last_event_id().unwrap_or(0);
    let follower = Follower {
        core: core.clone(),
        vmm: vmm.clone(),
        vm: vm.clone(),
        may_repeat,
        began_after,
        awaited: HashSet::new(),
        waits: JoinSet::new(),
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = vmm.gone() => {}
            () = follower.run() => {}
        }
    });
}

impl Follower {
    async fn run(mut self) {
        if self.may_repeat || self.unwatched().is_ok_and(|commands| !commands.is_empty()) {
            // Wait for the verb that started the process, so that its event comes first.
            drop(self.core.locks.vms.shared(&self.vm.id).await);
        }
        loop {
            let is_settled = self.check().await.unwrap_or(false);
            tokio::select! {
                () = self.vmm.watches.dropped.notified() => {}
                Some(Ok(id)) = self.waits.join_next() => drop(self.awaited.remove(&id)),
                () = sleep(CHECK_INTERVAL), if !is_settled => {}
            }
        }
    }

    /// The open commands whose exit nobody waits for.
    fn unwatched(&self) -> Result<Vec<CommandRecord>> {
        let mut open = self.core.database.open_commands(self.vm.id.as_str())?;
        open.retain(|command| !self.awaited.contains(&command.id) && !self.vmm.watches.has(&command.id));
        Ok(open)
    }

    /// Asks the guest about the unwatched commands. Returns whether somebody now waits for each.
    async fn check(&mut self) -> Result<bool> {
        // Read before the guest's list, so that a command which starts in between is not taken for lost.
        let mut unwatched = self.unwatched()?;
        if unwatched.is_empty() && !self.may_repeat {
            return Ok(true);
        }
        self.vmm.until_greeted().await?;
        let guest = self.vmm.unheld_guest(&self.vm);
        let commands = guest.commands().await?;
        // After a rollback, the next process's follower deals with the commands.
        if !self.core.process(&self.vm.id).is_some_and(|now| Arc::ptr_eq(&now, &self.vmm)) {
            return Ok(true);
        }
        if self.may_repeat {
            let running = commands.iter().filter(|command| command.exit_code.is_none());
            for command in running.take(MAX_RUNNING_COMMANDS) {
                unwatched.extend(self.reopen(&command.id)?);
            }
            self.may_repeat = false;
        }
        let mut is_settled = true;
        for record in unwatched {
            match commands.iter().find(|command| command.id == record.id) {
                Some(command) if !is_session(&record) => is_settled &= self.wait_for(&guest, record, command),
                _ => {
                    let lost = CommandEnd::Lost(self.why_lost(&record)?);
                    self.core.journal.end_command(self.vm.id.as_str(), &record.id, lost);
                }
            }
        }
        Ok(is_settled)
    }

    /// Records a second start for a command that had ended, and that runs again in this process.
    fn reopen(&self, id: &str) -> Result<Option<CommandRecord>> {
        let _recording = self.core.database.lock();
        let vm = self.vm.id.as_str();
        let ended = self.core.database.command(vm, id)?.filter(|record| record.open_since.is_none());
        let Some(CommandRecord { start, .. }) = ended.filter(|record| !is_session(record)) else {
            return Ok(None);
        };
        // Its exit may have come from this very process, just after the list.
        let kinds = Some(vec![EventKind::CommandExited]);
        let span = Span {
            after: self.began_after,
            before: u64::MAX,
            kinds,
            newest_first: true,
            limit: MAX_PAGE_ENTRIES,
        };
        let exits = self.core.database.history(&self.vm.id, &span)?.events;
        if exits.iter().any(|exit| exit.details.command_id == start.details.command_id) {
            return Ok(None);
        }
        let why = Some("it runs again, as the VM went back to a time when it ran");
        let actor = start.actor.as_deref().map(Actor::named).unwrap_or_default();
        actor.sync_scope(|| {
            self.core.journal.announce_with(EventKind::CommandStarted, vm, why, start.details)
        });
        self.core.database.command(vm, id)
    }

    fn why_lost(&self, record: &CommandRecord) -> Result<&'static str> {
        Ok(match self.went_back_since(&record.start)? {
            Some(EventKind::RolledBack) => "the VM was rolled back",
            Some(_) => "the VM crashed, and went back to a checkpoint",
            None if is_session(record) => "its connection ended, so it was hung up",
            None => "the guest rebooted, or no longer remembers it",
        })
    }

    fn went_back_since(&self, start: &Event) -> Result<Option<EventKind>> {
        let kinds = Some(vec![EventKind::RolledBack, EventKind::Recovered]);
        let span = Span { after: start.id, before: u64::MAX, kinds, newest_first: true, limit: 1 };
        Ok(self.core.database.history(&self.vm.id, &span)?.events.pop().map(|event| event.kind))
    }

    /// Starts a task that waits for the command's exit. False if there are too many, so that the command must
    /// be checked again.
    fn wait_for(&mut self, guest: &Guest, record: CommandRecord, listed: &Command) -> bool {
        let core = self.core.clone();
        let guest = guest.clone();
        let id = record.id;

        if listed.exit_code.is_none() && self.awaited.len() >= MAX_AWAITED_COMMANDS {
            return false;
        }
        let known = listed.exit_code.map(|exit_code| Exited { exit_code, timed_out: false });
        let took_ms =
            listed.ended_at_ms.zip(listed.started_at_ms).and_then(|(end, start)| end.checked_sub(start));
        self.awaited.insert(id.clone());
        self.waits.spawn(async move {
            let exited = match known {
                // The list does not say whether this status came from a timeout.
                Some(known) if known.exit_code == TIMED_OUT_STATUS => guest.exit_of(&id).await.or(Ok(known)),
                Some(known) => Ok(known),
                None => guest.exit_of(&id).await,
            };
            if let Ok(exited) = exited {
                command_exited(&core, &guest.id, &id, exited, took_ms).await;
            }
            // The connection failed, or the disk is full.
            if !core
                .database
                .command(guest.id.as_str(), &id)
                .is_ok_and(|now| now.is_none_or(|now| now.open_since.is_none()))
            {
                sleep(CHECK_INTERVAL).await;
            }
            id
        });
        true
    }
}
