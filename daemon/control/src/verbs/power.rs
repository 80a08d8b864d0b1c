//! Start, suspend, stop and kill: the steps of the state machine in [`crate::lifecycle`].

use std::slice::from_ref;
use std::sync::Arc;

use ramet_protocol::api::{ChangeLife, Code, DeleteEvent, EventKind, LastExit, StartVm, Vm, VmState};
use ramet_snapshot::{Folder, Pool};

use super::launch::{Source, launch};
use super::{change, delete};
use crate::durable::{recover, triggers};
use crate::error::{Context, Error, Result};
use crate::guest::Gone;
use crate::life::FOR_SHUTDOWN;
use crate::life::admission::admit;
use crate::lifecycle::{Step, Verb, plan};
use crate::specs::ready;
use crate::turn::Turn;
use crate::vmm::Vmm;
use crate::{Daemon, blocking, e2b};

pub struct Outcome {
    pub vm: Vm,
    /// A guest did not shut down in time, so its power was cut.
    pub forced: bool,
    /// It was ephemeral, and is gone.
    pub deleted: bool,
}

pub async fn start(daemon: &Arc<Daemon>, vm: String, request: StartVm, is_freestyle: bool) -> Result<Vm> {
    let verb = if request.discard_memory { Verb::StartFromDisk } else { Verb::Start };
    let seconds = request.ready_signal_timeout_seconds;
    ready::check(seconds)?;
    let life = ChangeLife {
        idle_timeout_seconds: request.idle_timeout_seconds,
        activity_threshold_bytes: request.activity_threshold_bytes,
        ..ChangeLife::default()
    };
    let notices = crate::bucket::take_over::bring_if_away(daemon, &vm).await?;
    let started = daemon.carry_out(|daemon| async move {
        let mut turn = daemon.turn_for_use(&vm).await?;
        let what = format!("cannot start {}", turn.vm.label());
        change::change_life(&mut turn, &life).await.context(&what)?;
        // One that could not be suspended at its budget is paused, and has no step to take.
        turn.process().and_then(|vmm| vmm.meter.tab.get()?.overdue()).map_or(Ok(()), Err).context(&what)?;
        take_steps(&mut turn, verb).await.context(what)?;
        turn.process().iter().for_each(|vmm| vmm.activity.touch());
        Ok(turn.describe())
    });
    let vm = Vm { notices, ..started.await? };
    if request.wait_for_ready_signal {
        let (_, guest) = daemon.reach(vm.id.as_str(), "wait for").await?;
        // The guests of Freestyle's clients know no `ramet-guest ready`.
        if is_freestyle {
            ready::started_up(&guest, seconds).await?
        } else {
            ready::wait(&guest, seconds).await?
        }
    }
    Ok(vm)
}

/// A suspend, stop or kill that a user asks for.
pub async fn end(daemon: Arc<Daemon>, vm: String, verb: Verb) -> Result<Outcome> {
    let mut turn = if verb == Verb::Kill { daemon.urgent_turn(&vm).await } else { daemon.turn(&vm).await }?;
    let what = format!("cannot {} {}", verb.word(), turn.vm.label());
    let event = if verb == Verb::Suspend { DeleteEvent::OnSuspend } else { DeleteEvent::OnStop };
    let deleted = turn.vm.settings.life.persistence.delete_event() == Some(event);
    let forced = match verb {
        // Nothing is saved only to be thrown away.
        Verb::Suspend if deleted && turn.vm.state != VmState::Stopped => {
            turn.vm.state = VmState::Suspended;
            false
        }
        _ => take_steps(&mut turn, verb).await.context(&what)?,
    };
    // A raise of its budget no longer resumes it.
    daemon.database.set_held(&turn.vm.id, false).context(&what)?;
    if deleted {
        delete::remove_vm(&turn, None).await.context(what)?;
    } else if turn.vm.interrupted || turn.vm.alarms.at_once {
        // It now rests because its user says so.
        (turn.vm.interrupted, turn.vm.alarms.at_once) = (false, false);
        turn.save_durably().await.context(what)?;
        if turn.vm.state == VmState::Stopped {
            daemon.lose_commands_at(EventKind::Crashed, turn.vm.id.as_str());
        }
    }
    if verb == Verb::Suspend && !deleted {
        e2b::note_suspend(&mut turn).await?;
    }
    if !deleted {
        crate::bucket::replicate::hand_over(&daemon, &turn.vm.id).await;
    }
    Ok(Outcome { vm: turn.describe(), forced, deleted })
}

/// Starts a VM that is asleep, and leaves any other as it is.
pub async fn wake(turn: &mut Turn) -> Result<()> {
    if turn.vm.is_asleep() {
        take_steps(turn, Verb::Start).await?;
    }
    Ok(())
}

/// Suspends a VM, if it runs, and records why unless a user asked. Hear its wishes first.
pub async fn put_to_sleep(turn: &mut Turn, why: Option<&str>) -> Result<()> {
    let Some(vmm) = turn.process() else { return Ok(()) };
    let suspended = turn.daemon.saving(&vmm, async {
        // Whoever waits for a shutdown has a deadline too, and cuts the power at that.
        vmm.flush_guest(why == Some(FOR_SHUTDOWN)).await;
        vmm.read_counters().await;
        // The alarms must be on disk by the time that the VM is.
        turn.save_durably().await?;
        vmm.suspend().await
    });
    let began = std::time::Instant::now();
    let suspended = suspended.await.inspect(|()| turn.daemon.metrics.took("suspend", began));
    if suspended.is_err() {
        vmm.stay();
    }
    let recorded = turn.catch_up_after(why).await;
    triggers::after_suspend(turn).await;
    turn.daemon.stored_more.notify_one();
    suspended.and(recorded)
}

async fn take_steps(turn: &mut Turn, verb: Verb) -> Result<bool> {
    if turn.vm.state != VmState::Running {
        let state = turn.state_on_disk().await?;
        if state == VmState::Stopped && turn.vm.state == VmState::Suspended {
            // The last daemon ended in the middle of a kill.
            rest_killed(turn).await?;
        } else if state != turn.vm.state {
            turn.vm.state = state;
            turn.save_with(EventKind::Suspended, Some("its folder holds its memory"))?;
        }
    }
    let mut forced = false;
    for step in plan(verb, turn.vm.state).map_err(|why| Error::new(Code::WrongState, why))? {
        let done = match (step, turn.process()) {
            (Step::Boot, _) => boot(turn, verb).await,
            (Step::Resume, _) => run(turn, Source::OwnMemory).await,
            (Step::DiscardMemory, _) => {
                discard_memory(turn).await?;
                rest_killed(turn).await
            }
            (Step::Suspend, Some(_)) => {
                turn.wait_for_wishes().await;
                put_to_sleep(turn, None).await
            }
            (Step::ShutDown, Some(vmm)) => {
                vmm.read_counters().await;
                vmm.shut_down().await.map(|in_time| forced = !in_time)
            }
            (Step::CutPower, Some(vmm)) => cut_power(turn, &vmm).await,
            // It ended by itself after the step before.
            (Step::Suspend | Step::ShutDown | Step::CutPower, None) => Ok(()),
        };
        let recorded = turn.catch_up().await;
        done.and(recorded)?;
    }
    // Or a power cut would leave it as one that was interrupted, and that wakes.
    if matches!(verb, Verb::Stop | Verb::Kill) {
        turn.daemon.database.sync().await?;
    }
    Ok(forced)
}

async fn boot(turn: &mut Turn, verb: Verb) -> Result<()> {
    if verb == Verb::StartFromDisk || !recover::instead_of_boot(turn).await? {
        run(turn, Source::OwnDisk).await?;
        triggers::anchor(turn).await;
    }
    Ok(())
}

async fn run(turn: &mut Turn, source: Source) -> Result<()> {
    let daemon = turn.daemon.clone();
    let _ticket = admit(&daemon, from_ref(&turn.vm)).await?;
    let began = std::time::Instant::now();
    let (resumes, before) = (matches!(source, Source::OwnMemory), turn.vm.clone());
    if !resumes {
        daemon.database.unmark_last_checkpoint(&turn.vm.id)?;
    }
    // If the daemon ends before the start has its event, the next one sees that by this.
    turn.vm.last_exit.get_or_insert(LastExit { reason: before.state.to_string(), message: None });
    (turn.vm.state, turn.vm.interrupted) = (VmState::Running, false);
    turn.save()?;
    let recorded = daemon.database.sync();

    let vmm = match launch(&daemon, &turn.vm, source).await {
        Ok(vmm) => vmm,
        Err(error) => {
            turn.vm = before;
            turn.rest(turn.vm.last_exit.clone(), None).await?;
            return Err(if resumes { advise_discard(error) } else { error });
        }
    };
    turn.take_process(vmm.clone());
    // Only now are its alarms used up: the daemon might have died before the launch.
    turn.vm.alarms = before.alarms.ahead();
    turn.vm.alarms.guest.take_if(|_| !resumes);
    let mut saved = turn.save();
    let greeted = vmm.greet(turn.identity()).await;
    // A resumed guest is left running even if it is silent, as its memory is now nowhere else.
    if !resumes && greeted.as_ref().is_err_and(|error| error.code != Code::VmmStalled) {
        vmm.kill(Gone::Killed).await;
    } else {
        turn.vm.last_exit = None;
        saved = turn.save_with(EventKind::Started, Some(if resumes { "it resumed" } else { "it booted" }));
    }
    let verb = if resumes { "resume" } else { "boot" };
    greeted.and(saved).and(recorded.await).inspect(|()| daemon.metrics.took(verb, began))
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

async fn cut_power(turn: &Turn, vmm: &Vmm) -> Result<()> {
    if !vmm.seems_stuck() {
        vmm.read_counters().await;
    }
    vmm.kill(Gone::Killed).await;
    if !vmm.has_ended() {
        return Err(Error::new(
            Code::VmmStalled,
            "the kernel cannot end its process yet; does its disk hang?",
        ));
    }
    // A process that is ended by force just after a resume, or as it suspends, leaves memory behind.
    if turn.state_on_disk().await.is_ok_and(|state| state == VmState::Suspended) {
        discard_memory(turn).await?;
    }
    Ok(())
}

async fn discard_memory(turn: &Turn) -> Result<()> {
    let discard = || {
        let (dir, pool) = (turn.dir(), Pool::new(&turn.daemon.home.pool()));
        blocking(move || {
            let folder = Folder::open(&dir)?.with_pool(Some(pool));
            let capture = folder.load_without_memory()?;
            folder.commit(&capture, None)?;
            Ok(folder.prune(capture.layers().map(|layer| layer.id()))?)
        })
    };
    match discard().await {
        // The new manifest needs room before the old memory gives any back.
        Err(error) if error.code == Code::NoSpace => {
            turn.daemon.database.give_up_some_reserve();
            discard().await
        }
        discarded => discarded,
    }
}

async fn rest_killed(turn: &mut Turn) -> Result<()> {
    turn.rest(Some(LastExit { reason: "killed".to_owned(), message: None }), Some(EventKind::Killed)).await
}
