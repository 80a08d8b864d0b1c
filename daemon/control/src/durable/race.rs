//! A race: each command runs in a fork of its own, and the VM takes over the state of the first
//! that succeeds.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use ramet_protocol::agent::{Exec, Exited, Started};
use ramet_protocol::api::{
    CheckpointReason, Code, ForkVm, Life, Persistence, RaceResult, RaceVm, RacerResult, VmId,
};
use ramet_protocol::limits::{MAX_RACE_OUTPUT_BYTES, MAX_RACERS};

use super::undo::{self, Cause};
use super::{checkpoint, step};
use crate::agent::{CollectedOutput, run_in};
use crate::attempt::Attempt;
use crate::calls::signals;
use crate::database::{Settings, unix_millis};
use crate::error::{Context, Error, Result};
use crate::verbs::{delete, fork};
use crate::{Daemon, log};

struct Racer {
    id: VmId,
    output: CollectedOutput,
    end: Option<Result<(Started, Exited)>>,
}

/// Drive it to its end. It is called off if `left` completes before there is a winner. Also returns
/// whether a command printed a secret.
pub async fn race(
    daemon: Arc<Daemon>,
    vm: VmId,
    request: RaceVm,
    left: impl Future<Output = ()>,
) -> Result<(RaceResult, bool)> {
    let count = request.commands.len();
    if !(1..=MAX_RACERS).contains(&count) {
        return Err(Error::bad_request(format!("a race has 1 to {MAX_RACERS} commands, not {count}")));
    }
    let _only = step::sole_right(&daemon, &vm)?;
    // The VM is as much in use as its forks are.
    let _in_use = daemon.process(&vm).map(|vmm| crate::audience::hold(&vmm.activity));
    let (attempt, began, mut spared) = (Attempt::fresh()?, unix_millis(), None);
    let ids: Vec<_> = (0..count as u32).map(|index| attempt.vm_id(index)).collect();
    // The fork makes this durable before it makes anything.
    daemon.database.add_racers(&ids)?;
    let racer = |id: &VmId| Racer {
        id: id.clone(),
        output: CollectedOutput::up_to(MAX_RACE_OUTPUT_BYTES),
        end: None,
    };
    let mut racers: Vec<_> = ids.iter().map(racer).collect();

    let won = async {
        let (parent, forks) = (vm.to_string(), ForkVm { count: Some(count as u32), from: None });
        daemon.carry_out(|daemon| fork::fork_adapted(daemon, parent, forks, attempt, for_a_racer)).await?;
        let winner = tokio::select! {
            winner = first_to_succeed(&daemon, &mut racers, &request) => winner,
            () = left => return Err(Error::bad_request("the client left")),
        };
        let Some(winner) = winner else { return Ok(None) };
        // The losers go first: they may still be acting on the world, and their memory is needed.
        dismiss(&daemon, ids.iter().filter(|id| **id != ids[winner])).await;
        let id = &ids[winner];
        let taken = daemon.carry_out(|daemon| take_over(daemon, vm.clone(), id.clone(), winner, began));
        if let Err(error) = taken.await {
            // Its state is the only copy of the result.
            spared = daemon.database.forget_racer(id).ok().map(|()| id);
            let what =
                format!("command {} won, but the state of its fork {id} cannot be taken over", winner + 1);
            return Err(error).context(what);
        }
        Ok(Some(winner))
    };
    let won = won.await;
    dismiss(&daemon, ids.iter().filter(|id| Some(*id) != spared)).await;

    let mask = daemon.mask_by_id(vm.as_str());
    let holds_secret = racers.iter().any(|racer| racer.output.holds_secret(&mask));
    let results = racers.into_iter().map(|Racer { output, end, .. }| {
        let (exited, truncated) =
            (end.as_ref().and_then(|end| Some(end.as_ref().ok()?.1)), output.is_truncated());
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
    let result =
        RaceResult { winner: won?, results: results.collect(), vm: daemon.describe(daemon.vm(vm.as_str())?) };
    Ok((result, holds_secret))
}

/// It neither takes checkpoints nor is evicted. While its command runs, it can idle only if the race has no
/// client.
fn for_a_racer(settings: &mut Settings) {
    let idle_timeout_seconds = settings.life.idle_timeout_seconds;
    settings.life = Life { persistence: Persistence::Persistent {}, idle_timeout_seconds, ..Life::default() };
}

async fn first_to_succeed(daemon: &Arc<Daemon>, racers: &mut [Racer], request: &RaceVm) -> Option<usize> {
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
            let end = racer.end.insert(run_in(daemon, &racer.id, exec, &mut racer.output).await);
            end.as_ref().is_ok_and(|(_, exited)| exited.exit_code == 0).then_some(index)
        });
    }
    loop {
        if let winner @ Some(_) = running.next().await? {
            return winner;
        }
    }
}

async fn take_over(daemon: Arc<Daemon>, vm: VmId, winner: VmId, index: usize, began: u64) -> Result<()> {
    let state = checkpoint::take(&daemon.turn(winner.as_str()).await?, CheckpointReason::Race).await?;
    let mut turn = daemon.turn(vm.as_str()).await?;
    signals::untake_since(&daemon, &vm, began);
    let message = format!("command {} won a race in its fork {winner}", index + 1);
    undo::replace(&mut turn, &state.record, Cause::Race, &message).await?;
    Ok(())
}

/// One that cannot be deleted now is left to the next daemon.
pub async fn dismiss(daemon: &Arc<Daemon>, racers: impl Iterator<Item = &VmId>) {
    let deletions = racers.map(|id| async move {
        let deleted = match daemon.carry_out(|daemon| delete::vm(daemon, id.to_string(), true)).await {
            Err(error) if error.code != Code::VmNotFound => Err(error),
            _ => daemon.database.forget_racer(id),
        };
        deleted.unwrap_or_else(|error| log(format_args!("cannot delete {id}, the fork of a race: {error}")));
    });
    join_all(deletions).await;
}
