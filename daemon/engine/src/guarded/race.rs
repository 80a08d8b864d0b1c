//! A race: each command runs in a fork of its own, and the VM takes over the state of the first
//! that succeeds.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use ramet_base::clock::unix_millis;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::audience;
use ramet_machine::guest::CollectedOutput;
use ramet_protocol::agent::{Exec, Exited, Started};
use ramet_protocol::api::{
    CheckpointReason, Code, ForkVm, Life, Persistence, RaceResult, RaceVm, RacerResult, VmId,
};
use ramet_protocol::limits::{MAX_RACE_OUTPUT_BYTES, MAX_RACERS};
use ramet_store::{Attempt, Settings};
use tracing::warn;

use super::command::run_in;
use super::step;
use crate::replace::recover::untake_signals_since;
use crate::replace::undo::{self, Cause};
use crate::state::Core;
use crate::verbs::{delete, fork};
use crate::vm_lock::VmLock;
use crate::{checkpoint, describe};

struct Racer {
    id: VmId,
    output: CollectedOutput,
    end: Option<Result<(Started, Exited)>>,
}

/// Do not drop the future before it ends: the race is called off if `left` completes before there is a
/// winner. Also returns whether a command printed a secret.
pub async fn race(
    core: Arc<Core>,
    vm: VmId,
    request: RaceVm,
    left: impl Future<Output = ()>,
) -> Result<(RaceResult, bool)> {
    let count = request.commands.len();
    if !(1..=MAX_RACERS).contains(&count) {
        return Err(Error::bad_request(format!("a race has 1 to {MAX_RACERS} commands, not {count}")));
    }
    let _lock = step::lock_exclusively(&core, &vm)?;
    // The VM is as much in use as its forks are.
    let _in_use = core.process(&vm).map(|vmm| audience::hold(&vmm.activity));
    let attempt = Attempt::fresh()?;
    let began = unix_millis();
    let mut spared = None;
    let ids: Vec<_> = (0..count as u32).map(|index| attempt.vm_id(index)).collect();
    // The fork makes this durable before it makes anything.
    core.database.add_racers(&ids)?;
    let racer = |id: &VmId| Racer {
        id: id.clone(),
        output: CollectedOutput::up_to(MAX_RACE_OUTPUT_BYTES),
        end: None,
    };
    let mut racers: Vec<_> = ids.iter().map(racer).collect();

    let won = async {
        let parent = vm.to_string();
        let forks = ForkVm { count: Some(count as u32), from: None };
        core.spawn(|core| fork::fork_adapted(core, parent, forks, attempt, for_a_racer)).await?;
        let winner = tokio::select! {
            winner = first_to_succeed(&core, &mut racers, &request) => winner,
            () = left => return Err(Error::bad_request("the client left")),
        };
        let Some(winner) = winner else { return Ok(None) };
        // The losers go first: they may still be acting on the world, and their memory is needed.
        dismiss(&core, ids.iter().filter(|id| **id != ids[winner])).await;
        let id = &ids[winner];
        let taken = core.spawn(|core| take_over(core, vm.clone(), id.clone(), winner, began));
        if let Err(error) = taken.await {
            // Its state is the only copy of the result.
            spared = core.database.forget_racer(id).ok().map(|()| id);
            let what =
                format!("command {} won, but the state of its fork {id} cannot be taken over", winner + 1);
            return Err(error).context(what);
        }
        Ok(Some(winner))
    };
    let won = won.await;
    dismiss(&core, ids.iter().filter(|id| Some(*id) != spared)).await;

    let mask = core.journal.mask_by_id(vm.as_str());
    let holds_secret = racers.iter().any(|racer| racer.output.holds_secret(&mask));
    let results = racers.into_iter().map(|Racer { output, end, .. }| {
        let exited = end.as_ref().and_then(|end| Some(end.as_ref().ok()?.1));
        let truncated = output.is_truncated();
        let [stdout, stderr] = output.into_text(request.encoding);
        RacerResult {
            exit_code: exited.map(|exited| exited.exit_code),
            timed_out: exited.is_some_and(|exited| exited.timed_out),
            error: end.and_then(Result::err).map(|error| error.message),
            stdout,
            stderr,
            truncated,
        }
    });
    let result = RaceResult {
        winner: won?,
        results: results.collect(),
        vm: describe::vm(&core, core.database.require_vm(vm.as_str())?),
    };
    Ok((result, holds_secret))
}

/// A racer neither takes checkpoints nor is evicted. While its command runs, it can idle only if the race has
/// no client.
fn for_a_racer(settings: &mut Settings) {
    let idle_timeout_seconds = settings.life.idle_timeout_seconds;
    settings.life = Life { persistence: Persistence::Persistent {}, idle_timeout_seconds, ..Life::default() };
}

async fn first_to_succeed(core: &Arc<Core>, racers: &mut [Racer], request: &RaceVm) -> Option<usize> {
    let mut running = FuturesUnordered::new();
    for (index, (racer, command)) in racers.iter_mut().zip(&request.commands).enumerate() {
        let exec = Exec {
            command: command.clone(),
            user: request.user.clone(),
            workdir: request.workdir.clone(),
            env: request.env.clone(),
            timeout_ms: request.timeout_ms,
            ..Exec::default()
        };
        running.push(async move {
            let end = racer.end.insert(run_in(core, &racer.id, exec, &mut racer.output).await);
            end.as_ref().is_ok_and(|(_, exited)| exited.exit_code == 0).then_some(index)
        });
    }
    loop {
        if let winner @ Some(_) = running.next().await? {
            return winner;
        }
    }
}

async fn take_over(core: Arc<Core>, vm: VmId, winner: VmId, index: usize, began: u64) -> Result<()> {
    let state =
        checkpoint::take(&VmLock::acquire(&core, winner.as_str()).await?, CheckpointReason::Race).await?;
    let mut lock = VmLock::acquire(&core, vm.as_str()).await?;
    untake_signals_since(&core, &vm, began);
    let message = format!("command {} won a race in its fork {winner}", index + 1);
    undo::replace(&mut lock, &state.record, Cause::Race, &message).await?;
    Ok(())
}

/// Deletes a race's forks. One that cannot be deleted now is left to the next daemon.
pub async fn dismiss(core: &Arc<Core>, racers: impl Iterator<Item = &VmId>) {
    let deletions = racers.map(|id| async move {
        let deleted = match core.spawn(|core| delete::vm(core, id.to_string(), true)).await {
            Err(error) if error.code != Code::VmNotFound => Err(error),
            _ => core.database.forget_racer(id),
        };
        deleted.unwrap_or_else(|error| warn!("cannot delete {id}, the fork of a race: {error}"));
    });
    join_all(deletions).await;
}
