//! Noticing that a VM is idle, and putting it to sleep.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_protocol::api::{Code, DeleteEvent, VmId};
use ramet_protocol::limits::WAITING_IDLE_SECONDS;
use tokio::time::{Instant, sleep};

use super::activity::{Sample, demanded_time};
use crate::database::VmRecord;
use crate::error::Result;
use crate::turn::Turn;
use crate::verbs::{delete, power};
use crate::vmm::Vmm;
use crate::{Daemon, blocking, log};

const SHORTEST_LOOK: Duration = Duration::from_millis(500);
const LONGEST_LOOK: Duration = Duration::from_secs(10);

/// Goes on for as long as this process runs the VM. Boxed because it takes a turn, which may start
/// another of these.
pub fn watch(daemon: Arc<Daemon>, id: VmId, vmm: Arc<Vmm>) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut last = None;
        while let Ok(Some(vm)) = daemon.database.vm(id.as_str()) {
            let interval =
                idle_timeout(&vm, &vmm).map(|timeout| (timeout / 4).clamp(SHORTEST_LOOK, LONGEST_LOOK));
            tokio::select! {
                _ = vmm.gone() => return,
                () = vmm.activity.rules_changed.notified() => continue,
                () = sleep(interval.unwrap_or_default()), if interval.is_some() => {}
            }
            last = look(&daemon, &vmm, last, vm.settings.life.activity_threshold_bytes).await;
            if idle_timeout(&vm, &vmm).is_some_and(|timeout| vmm.activity.quiet_for() >= timeout) {
                let id = id.clone();
                match daemon.carry_out(|daemon| time_out(daemon, id)).await {
                    Err(error) if !matches!(error.code, Code::ShuttingDown | Code::VmNotFound) => {
                        log(format_args!("cannot suspend {}, which is idle: {error}", vm.label()));
                        vmm.activity.touch();
                    }
                    _ => {}
                }
            }
        }
    })
}

/// A wait for a signal shortens it, unless the VM would be deleted.
fn idle_timeout(vm: &VmRecord, vmm: &Vmm) -> Option<Duration> {
    let life = &vm.settings.life;
    let is_short = vmm.line.is_waiting() && life.persistence.delete_event() != Some(DeleteEvent::OnSuspend);
    let longest = if is_short { WAITING_IDLE_SECONDS } else { u64::MAX };
    Some(Duration::from_secs(life.idle_timeout_seconds?.min(longest)))
}

pub(super) async fn sample(vmm: &Vmm) -> Option<Sample> {
    let runner = vmm.read_counters().await?.runner_pid?;
    let cpu = blocking(move || Ok(demanded_time(runner, "vcpu"))).await.ok()?;
    Some(Sample { at: Instant::now(), traffic: vmm.meter.traffic(), cpu })
}

/// Notes any activity since `last`. A VM that cannot be compared with an earlier look is active.
pub(super) async fn look(daemon: &Daemon, vmm: &Vmm, last: Option<Sample>, threshold: u64) -> Option<Sample> {
    let now = sample(vmm).await;
    if now.zip(last).is_none_or(|(now, last)| now.shows_activity_since(&last, threshold, daemon.emulated)) {
        vmm.activity.touch();
    }
    vmm.activity.set_awaits_answer(vmm.meter.awaits_answer());
    now
}

async fn time_out(daemon: Arc<Daemon>, id: VmId) -> Result<()> {
    let mut turn = daemon.turn(id.as_str()).await?;
    let Some(vmm) = turn.process() else { return Ok(()) };
    let Some(timeout) = idle_timeout(&turn.vm, &vmm) else { return Ok(()) };
    if !claim(&mut turn, timeout).await {
        return Ok(());
    }
    match turn.vm.settings.life.persistence.delete_event() {
        Some(DeleteEvent::OnSuspend) => delete::remove_vm(&turn, None).await,
        _ if vmm.line.is_waiting() => power::put_to_sleep(&mut turn, Some("it waits for a signal")).await,
        _ => power::put_to_sleep(&mut turn, Some("it was idle")).await,
    }
    .inspect_err(|_| turn.process().iter().for_each(|vmm| vmm.stay()))
}

/// Whether the VM has been quiet for this long and does not ask to stay awake. If so, requests wait
/// for its turn from now on, and so wake it again: the caller must end its process.
pub(super) async fn claim(turn: &mut Turn, quiet: Duration) -> bool {
    let Some(vmm) = turn.process().filter(|vmm| vmm.activity.quiet_for() >= quiet) else { return false };
    if turn.hear_wishes().await.keep_awake {
        vmm.activity.touch();
        return false;
    }
    // The guest may have sent a request since the last look.
    vmm.read_counters().await;
    vmm.activity.set_awaits_answer(vmm.meter.awaits_answer());
    // A request takes its hold and then looks at this, so one of the two sees the other.
    vmm.prepare_to_sleep();
    let is_idle = vmm.activity.quiet_for() >= quiet;
    if !is_idle {
        vmm.stay();
    }
    is_idle
}
