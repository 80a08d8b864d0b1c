//! Learning how the commands end that no client watches. This keeps no VM awake, and asks nothing of a
//! guest that has no such command.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::{Command, Exited, Reply, Request, TERMINAL_VERSION, TIMED_OUT_STATUS};
use ramet_protocol::api::{CommandMode, Event, EventKind};
use ramet_protocol::limits::{MAX_AWAITED_COMMANDS, MAX_PAGE_ENTRIES, MAX_RUNNING_COMMANDS};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Ending, is_session};
use crate::Daemon;
use crate::actor::Actor;
use crate::agent::link::{self, Received, out_of_turn};
use crate::database::history::{CommandRecord, Span};
use crate::error::Result;
use crate::guest::Guest;
use crate::turn::Turn;
use crate::vmm::Vmm;

/// Between two looks at commands that have no connection to wait on, and after a failure.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

struct Follower {
    daemon: Arc<Daemon>,
    vmm: Arc<Vmm>,
    guest: Guest,
    /// Whether the guest may have come from a snapshot in which commands ran that have ended since.
    may_repeat: bool,
    /// The id of the last event before this process.
    began_after: u64,
    awaited: HashSet<String>,
    /// One for each of those. It returns the id.
    waits: JoinSet<String>,
}

/// Goes on for as long as this process runs the VM.
pub fn follow(turn: &Turn, vmm: Arc<Vmm>) {
    let (daemon, vm) = (turn.daemon.clone(), &turn.vm);
    let mut guest = Guest::new(vm, &vmm, daemon.slowness());
    guest.let_idle();
    let may_repeat = vm.snapshot_id.is_some() && daemon.database.has_had_commands(&vm.id).unwrap_or(false);
    let began_after = daemon.database.last_event_id().unwrap_or(0);
    let follower = Follower {
        daemon,
        vmm: vmm.clone(),
        guest,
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
        if self.may_repeat || self.neglected().is_ok_and(|commands| !commands.is_empty()) {
            // The verb that started the process is recorded first.
            drop(self.daemon.queues.shared(self.guest.id.as_str()).await);
        }
        loop {
            let is_settled = self.look().await.unwrap_or(false);
            tokio::select! {
                () = self.vmm.watches.dropped.notified() => {}
                Some(Ok(id)) = self.waits.join_next() => drop(self.awaited.remove(&id)),
                () = sleep(LOOK_INTERVAL), if !is_settled => {}
            }
        }
    }

    /// The open commands whose exit nobody waits for.
    fn neglected(&self) -> Result<Vec<CommandRecord>> {
        let mut open = self.daemon.database.open_commands(self.guest.id.as_str())?;
        open.retain(|command| !self.awaited.contains(&command.id) && !self.vmm.watches.has(&command.id));
        Ok(open)
    }

    /// Returns whether somebody now waits for each.
    async fn look(&mut self) -> Result<bool> {
        // Before the list, which may lack a command that starts meanwhile.
        let mut neglected = self.neglected()?;
        if neglected.is_empty() && !self.may_repeat {
            return Ok(true);
        }
        self.vmm.until_greeted().await?;
        self.guest.agent_version = self.vmm.agent_version();
        let Reply::Commands { commands } = link::ask(&self.guest, Request::ListCommands).await? else {
            return Err(out_of_turn());
        };
        // After a rollback, the commands are the next process's to judge.
        if !self.daemon.process(&self.guest.id).is_some_and(|now| Arc::ptr_eq(&now, &self.vmm)) {
            return Ok(true);
        }
        if self.may_repeat {
            let running = commands.iter().filter(|command| command.exit_code.is_none());
            for command in running.take(MAX_RUNNING_COMMANDS) {
                neglected.extend(self.reopen(&command.id)?);
            }
            self.may_repeat = false;
        }
        let mut is_settled = true;
        for record in neglected {
            match commands.iter().find(|command| command.id == record.id) {
                Some(command) if !is_session(&record) => is_settled &= self.wait_for(record, command),
                _ => {
                    let lost = Ending::Lost(self.why_lost(&record)?);
                    self.daemon.end_command(self.guest.id.as_str(), &record.id, lost);
                }
            }
        }
        Ok(is_settled)
    }

    /// A command that had ended, and runs, gets a second start.
    fn reopen(&self, id: &str) -> Result<Option<CommandRecord>> {
        let (_recording, vm) = (self.daemon.database.lock(), self.guest.id.as_str());
        let ended = self.daemon.database.command(vm, id)?.filter(|record| record.open_since.is_none());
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
        let exits = self.daemon.database.history(&self.guest.id, &span)?.events;
        if exits.iter().any(|exit| exit.details.command_id == start.details.command_id) {
            return Ok(None);
        }
        let why = Some("it runs again, as the VM went back to a time when it ran");
        let actor = start.actor.as_deref().map(Actor::named).unwrap_or_default();
        actor.does_now(|| self.daemon.announce_with(EventKind::CommandStarted, vm, why, start.details));
        self.daemon.database.command(vm, id)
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
        Ok(self.daemon.database.history(&self.guest.id, &span)?.events.pop().map(|event| event.kind))
    }

    /// Returns false for one that runs, and must be asked after again.
    fn wait_for(&mut self, record: CommandRecord, listed: &Command) -> bool {
        let (daemon, guest, id) = (self.daemon.clone(), self.guest.clone(), record.id);
        let is_terminal = record.start.details.mode == Some(CommandMode::Terminal);
        // The first agent that takes a feeder counts it among a terminal's clients.
        let takes_feeder = guest.agent_version >= TERMINAL_VERSION + u32::from(is_terminal);
        if listed.exit_code.is_none() && (!takes_feeder || self.awaited.len() >= MAX_AWAITED_COMMANDS) {
            return false;
        }
        let known = listed.exit_code.map(|exit_code| Exited { exit_code, timed_out: false });
        let took_ms =
            listed.ended_at_ms.zip(listed.started_at_ms).and_then(|(end, start)| end.checked_sub(start));
        self.awaited.insert(id.clone());
        self.waits.spawn(async move {
            let exited = match known {
                // A list does not tell a timeout from this status.
                Some(known) if known.exit_code == TIMED_OUT_STATUS => {
                    exit_of(&guest, &id).await.or(Ok(known))
                }
                Some(known) => Ok(known),
                None => exit_of(&guest, &id).await,
            };
            if let Ok(exited) = exited {
                daemon.command_exited(&guest.id, &id, exited, took_ms).await;
            }
            // The connection failed, or the disk is full.
            if !daemon
                .database
                .command(guest.id.as_str(), &id)
                .is_ok_and(|now| now.is_none_or(|now| now.open_since.is_none()))
            {
                sleep(LOOK_INTERVAL).await;
            }
            id
        });
        true
    }
}

/// A feeder gets none of the output, and so holds nothing back.
async fn exit_of(guest: &Guest, id: &str) -> Result<Exited> {
    let (_, mut receiver, _sender) = link::request(guest, &Request::Feed { id: id.into() }).await?;
    match receiver.next().await? {
        Received::Reply(Reply::Exited(exited)) => Ok(exited),
        _ => Err(out_of_turn()),
    }
}
