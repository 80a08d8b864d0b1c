//! Start: a boot or a resume that a client asks for, of a VM that may first have to come from the bucket.

use std::sync::Arc;

use ramet_base::error::{Context, Result};
use ramet_machine::guest::ready;
use ramet_protocol::api::{ChangeLife, StartVm, Vm};

use super::power::take_steps;
use super::settings::change_life;
use super::{materialize, reach};
use crate::bucket::take_over;
use crate::lifecycle::Verb;
use crate::specs::Readiness;
use crate::state::Core;
use crate::vm_lock::VmLock;

pub async fn start(core: &Arc<Core>, vm: String, request: StartVm, readiness: Readiness) -> Result<Vm> {
    let verb = if request.discard_memory { Verb::StartFromDisk } else { Verb::Start };
    let seconds = request.ready_signal_timeout_seconds;
    ready::check(seconds)?;
    let life = ChangeLife {
        idle_timeout_seconds: request.idle_timeout_seconds,
        activity_threshold_bytes: request.activity_threshold_bytes,
        ..ChangeLife::default()
    };
    let notices = take_over::bring_if_away(core, &vm).await?;
    let started = core.spawn(|core| async move {
        materialize::vm(&core, &vm).await?;
        let mut lock = VmLock::acquire(&core, &vm).await?;
        let what = format!("cannot start {}", lock.vm.label());
        change_life(&mut lock, &life).await.context(&what)?;
        // A VM that is paused at its budget counts as running, so no step below would refuse it.
        if let Some(vmm) = lock.process() {
            vmm.meter.check_budget().context(&what)?;
        }
        take_steps(&mut lock, verb).await.context(what)?;
        if let Some(vmm) = lock.process() {
            vmm.activity.touch();
        }
        Ok(lock.describe())
    });
    let vm = Vm { notices, ..started.await? };
    if request.wait_for_ready_signal {
        let guest = reach::plain_guest(core, vm.id.as_str(), "wait for").await?;
        match readiness {
            Readiness::Signal => ready::wait(&guest, seconds).await?,
            Readiness::StartUp => ready::started_up(&guest, seconds).await?,
        }
    }
    Ok(vm)
}
