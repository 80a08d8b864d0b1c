//! Start, suspend, stop and kill: the steps of the state machine in [`crate::lifecycle`].

use std::slice::from_ref;
use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::{Gone, Vmm};
use ramet_protocol::api::{ChangeLife, Code, DeleteEvent, EventKind, ExitReason, LastExit, Vm, VmState};
use ramet_snapshot::{Folder, Pool};
use tokio::time::Instant;

use crate::checkpoint::triggers;
use crate::launch::{Source, launch};
use crate::lifecycle::{Step, Verb, plan};
use crate::memory::admission::admit;
use crate::replace::recover;
use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::storage::remove::remove_vm;
use crate::vm_lock::VmLock;

/// The result of a suspend, a stop or a kill.
pub struct Outcome {
    pub vm: Vm,
    /// A guest did not shut down in time, so its power was cut.
    pub forced: bool,
    /// It was ephemeral, and is gone.
    pub deleted: bool,
}

/// A suspend, stop or kill that a user asks for. `life` is applied once that has succeeded.
pub async fn end(core: Arc<Core>, vm: String, verb: Verb, life: Option<ChangeLife>) -> Result<Outcome> {
    let mut lock = if verb == Verb::Kill {
        VmLock::acquire_urgently(&core, &vm).await
    } else {
        VmLock::acquire(&core, &vm).await
    }?;
    let what = format!("cannot {} {}", verb.word(), lock.vm.label());
    let event = if verb == Verb::Suspend { DeleteEvent::OnSuspend } else { DeleteEvent::OnStop };
    let deleted = lock.vm.settings.life.persistence.delete_event() == Some(event);
    let forced = match verb {
        // An ephemeral VM is about to be deleted, so its memory is not saved.
        Verb::Suspend if deleted && lock.vm.state != VmState::Stopped => {
            lock.vm.state = VmState::Suspended;
            false
        }
        _ => take_steps(&mut lock, verb).await.context(&what)?,
    };
    // A raise of its budget no longer resumes it.
    core.database.set_held(&lock.vm.id, false).context(&what)?;
    if deleted {
        remove_vm(&lock, None).await.context(what)?;
    } else if lock.vm.interrupted || lock.vm.alarms.at_once {
        // Its user wants it at rest, so it must not wake or recover by itself.
        lock.vm.interrupted = false;
        lock.vm.alarms.at_once = false;
        lock.save_durably().await.context(what)?;
        if lock.vm.state == VmState::Stopped {
            core.journal.lose_commands_at(EventKind::Crashed, lock.vm.id.as_str());
        }
    }

    if !deleted {
        if let Some(life) = life {
            super::settings::change_life(&mut lock, &life).await?;
        }
        core.buckets.queue.hand_over(&lock.vm.id).await;
    }
    Ok(Outcome { vm: lock.describe(), forced, deleted })
}

/// Starts a VM that is asleep, and leaves any other as it is.
pub async fn wake(lock: &mut VmLock) -> Result<()> {
    if lock.vm.is_asleep() {
        take_steps(lock, Verb::Start).await?;
    }
    Ok(())
}

/// Takes the steps of a verb. Returns whether a guest that was to shut down had its power cut.
pub async fn take_steps(lock: &mut VmLock, verb: Verb) -> Result<bool> {
    if lock.vm.state != VmState::Running {
        let state = lock.state_on_disk().await?;
        if state == VmState::Stopped && lock.vm.state == VmState::Suspended {
            // The last daemon ended in the middle of a kill.
            rest_killed(lock).await?;
        } else if state != lock.vm.state {
            lock.vm.state = state;
            lock.save_with(EventKind::Suspended, Some("its folder holds its memory"))?;
        }
    }
    let mut forced = false;
    for step in plan(verb, lock.vm.state).map_err(|why| Error::new(Code::WrongState, why))? {
        let done = match (step, lock.process()) {
            (Step::Boot, _) => boot(lock, verb).await,
            (Step::Resume, _) => run(lock, Source::OwnMemory).await,
            (Step::DiscardMemory, _) => {
                discard_memory(lock).await?;
                rest_killed(lock).await
            }
            (Step::Suspend, Some(_)) => {
                lock.wait_for_wake_requests().await;
                put_to_sleep(lock, None).await
            }
            (Step::ShutDown, Some(vmm)) => {
                vmm.read_counters().await;
                vmm.shut_down().await.map(|in_time| forced = !in_time)
            }
            (Step::CutPower, Some(vmm)) => cut_power(lock, &vmm).await,
            // It ended by itself after the step before.
            (Step::Suspend | Step::ShutDown | Step::CutPower, None) => Ok(()),
        };
        let recorded = lock.catch_up().await;
        done.and(recorded)?;
    }
    // Without this, a power cut would leave the VM marked as interrupted, and it would wake.
    if matches!(verb, Verb::Stop | Verb::Kill) {
        lock.core.database.sync().await?;
    }
    Ok(forced)
}

async fn boot(lock: &mut VmLock, verb: Verb) -> Result<()> {
    if verb == Verb::StartFromDisk || !recover::instead_of_boot(lock).await? {
        run(lock, Source::OwnDisk).await?;
        triggers::ensure_one(lock).await;
    }
    Ok(())
}

async fn run(lock: &mut VmLock, source: Source) -> Result<()> {
    let core = lock.core.clone();
    let _ticket = admit(&core, from_ref(&lock.vm)).await?;
    let began = Instant::now();
    let resumes = matches!(source, Source::OwnMemory);
    let before = lock.vm.clone();
    if !resumes {
        core.database.unmark_last_checkpoint(&lock.vm.id)?;
    }
    // A running VM with a last exit shows the next daemon that this start has no event yet.
    lock.vm.last_exit.get_or_insert(LastExit {
        reason: if before.state == VmState::Suspended { ExitReason::Suspended } else { ExitReason::Stopped },
        message: None,
    });
    lock.vm.state = VmState::Running;
    lock.vm.interrupted = false;
    lock.save()?;
    let recorded = core.database.sync();

    let vmm = match launch(&core, &lock.vm, source).await {
        Ok(vmm) => vmm,
        Err(error) => {
            lock.vm = before;
            lock.rest(lock.vm.last_exit.clone(), None).await?;
            return Err(if resumes { advise_discard(error) } else { error });
        }
    };
    lock.take_process(vmm.clone());
    // Only now are its alarms used up: the daemon might have died before the launch.
    lock.vm.alarms = before.alarms.ahead();
    if !resumes {
        lock.vm.alarms.guest = None;
    }
    let mut saved = lock.save();
    let greeted = vmm.greet(lock.greeting()).await;
    // A resumed guest is left running even if it is silent, as its memory is now nowhere else.
    if !resumes && greeted.as_ref().is_err_and(|error| error.code != Code::VmmStalled) {
        vmm.kill(Gone::Killed).await;
    } else {
        lock.vm.last_exit = None;
        saved = lock.save_with(EventKind::Started, Some(if resumes { "it resumed" } else { "it booted" }));
    }
    let verb = if resumes { "resume" } else { "boot" };
    greeted.and(saved).and(recorded.await).inspect(|()| core.journal.metrics.took(verb, began))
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

async fn cut_power(lock: &VmLock, vmm: &Vmm) -> Result<()> {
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
    if lock.state_on_disk().await.is_ok_and(|state| state == VmState::Suspended) {
        discard_memory(lock).await?;
    }
    Ok(())
}

async fn discard_memory(lock: &VmLock) -> Result<()> {
    let discard = || {
        let dir = lock.dir();
        let pool = Pool::new(&lock.core.home.pool());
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
            lock.core.database.give_up_some_reserve();
            discard().await
        }
        discarded => discarded,
    }
}

async fn rest_killed(lock: &mut VmLock) -> Result<()> {
    lock.rest(Some(LastExit { reason: ExitReason::Killed, message: None }), Some(EventKind::Killed)).await
}
