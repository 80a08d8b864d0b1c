//! Start, suspend, stop and kill: the steps of the state machine in [`crate::lifecycle`].

use std::sync::Arc;

use ramet_protocol::api::{Code, LastExit, Vm, VmState};
use ramet_snapshot::{Folder, Pool};

use super::launch::{Source, launch};
use crate::error::{Context, Error, Result};
use crate::guest::Gone;
use crate::lifecycle::{Step, Verb, plan};
use crate::turn::Turn;
use crate::{Daemon, blocking};

pub struct Outcome {
    pub vm: Vm,
    /// A guest did not shut down in time, so its power was cut.
    pub forced: bool,
}

pub async fn apply(daemon: Arc<Daemon>, vm: String, verb: Verb) -> Result<Outcome> {
    let mut turn = daemon.turn(&vm).await?;
    let what = format!("cannot {} {}", verb.word(), turn.vm.label());
    let forced = take_steps(&mut turn, verb).await.context(what)?;
    Ok(Outcome { vm: turn.describe(), forced })
}

async fn take_steps(turn: &mut Turn, verb: Verb) -> Result<bool> {
    if turn.vm.state != VmState::Running {
        let state = turn.state_on_disk().await?;
        if state != turn.vm.state {
            turn.vm.state = state;
            turn.save()?;
        }
    }
    if let Some(vmm) = turn.process().filter(|_| matches!(verb, Verb::Suspend | Verb::Stop | Verb::Kill)) {
        vmm.read_counters().await;
    }
    let mut forced = false;
    for step in plan(verb, turn.vm.state).map_err(|why| Error::new(Code::WrongState, why))? {
        let done = match (step, turn.process()) {
            (Step::Boot, _) => start(turn, Source::OwnDisk).await,
            (Step::Resume, _) => start(turn, Source::OwnMemory).await,
            (Step::DiscardMemory, _) => discard_memory(turn).await,
            (Step::Suspend, Some(vmm)) => vmm.suspend().await,
            (Step::ShutDown, Some(vmm)) => {
                forced = !vmm.shut_down().await;
                Ok(())
            }
            (Step::CutPower, Some(vmm)) => {
                vmm.kill(Gone::Killed).await;
                Ok(())
            }
            // It ended by itself after the step before.
            (Step::Suspend | Step::ShutDown | Step::CutPower, None) => Ok(()),
        };
        // The record needs no sync: if it is lost, recovery finds the same state in the folder.
        let recorded = turn.catch_up().await;
        done.and(recorded)?;
    }
    Ok(forced)
}

async fn start(turn: &mut Turn, source: Source) -> Result<()> {
    let resumes = matches!(source, Source::OwnMemory);
    let last_exit = turn.vm.last_exit.take();
    turn.vm.state = VmState::Running;
    turn.save()?;
    // Not awaited: without it, a power cut leaves only a listed state that the next verb corrects.
    drop(turn.daemon.database.sync());

    let vmm = match launch(&turn.daemon, &turn.vm, source).await {
        Ok(vmm) => vmm,
        Err(error) => {
            turn.rest(last_exit).await?;
            return Err(if resumes { advise_discard(error) } else { error });
        }
    };
    turn.take_process(vmm.clone());
    let greeted = vmm.greet((&turn.vm).into()).await;
    // A resumed guest is left running even if it is silent, as its memory is now nowhere else.
    if greeted.is_err() && !resumes {
        vmm.kill(Gone::Killed).await;
    }
    greeted
}

fn advise_discard(error: Error) -> Error {
    match error.code {
        Code::BadRequest => Error::new(
            error.code,
            format!("{error}; `ramet vm start --discard-memory` boots it from its disk"),
        ),
        _ => error,
    }
}

async fn discard_memory(turn: &mut Turn) -> Result<()> {
    let (dir, pool) = (turn.place().dir, Pool::new(&turn.daemon.home.pool()));
    let discard = blocking(move || {
        let folder = Folder::open(&dir)?.with_pool(Some(pool));
        let mut capture = folder.load()?;
        capture.memory = None;
        folder.commit(&capture, None)?;
        Ok(folder.prune(capture.layers().map(|layer| layer.id()))?)
    });
    discard.await?;
    turn.rest(Some(LastExit { reason: "killed".to_owned(), message: None })).await?;
    turn.daemon.database.sync().await
}
