//! What happens when guests grow into the reserve of memory. The kernel's OOM killer would lose their
//! work, so the daemon acts first.
//!
//! A guest can fill memory faster than any disk takes it. So the VMs that are growing are frozen, which
//! takes no time, and only then is memory freed: by paging VMs out, which costs them nothing but speed,
//! and when that does not help, by suspending them. The frozen VMs go on once there is room.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::Result;
use ramet_base::host::TimeScale;
use ramet_machine::Vmm;
use ramet_protocol::api::Code;
use ramet_protocol::size::{GIB, MIB};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::memory::admission;
use crate::memory::page_out::{largest_first, page_one_out};
use crate::state::Core;
use crate::storage::space;
use crate::vm_lock::VmLock;

/// How much memory a guest is taken to touch in a second, on each of the host's CPUs.
const GROWTH_PER_CPU: u64 = GIB;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A VM that has grown by this much since memory became short is growing.
const GROWTH: u64 = 2 * MIB;
/// After an attempt that freed nothing.
const RELIEF_RETRY: Duration = Duration::from_secs(2);

pub(super) async fn guard(core: Arc<Core>) {
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
    let mut growth = Growth::default();
    let mut relief = Relief::default();
    loop {
        let running = core.running();
        if running.is_empty() {
            sleep(MAX_CHECK_INTERVAL).await;
            continue;
        }
        let room = core.room();
        relief.attend(&core, room.available < room.reserve).await;
        // Where nothing can be freed, guests may use half of the reserve.
        let limit = if relief.failed_at.is_some() { room.reserve / 2 } else { room.reserve };
        if room.available < limit {
            running.iter().for_each(|(_, vmm)| growth.freeze_if_growing(vmm));
        } else {
            growth = Growth::default();
            running.iter().for_each(|(_, vmm)| vmm.set_frozen(false));
        }
        sleep(next_check(room.available.saturating_sub(limit), cpus, core.host.time_scale())).await;
    }
}

/// The time until the next check: short enough that guests cannot use up `headroom` before it.
fn next_check(headroom: u64, cpus: u64, scale: TimeScale) -> Duration {
    let time = Duration::from_secs_f64(headroom as f64 / (GROWTH_PER_CPU * cpus) as f64);
    scale.of(time.clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL)).min(MAX_CHECK_INTERVAL)
}

/// The least that each VMM, by its pid, has held since memory became short.
#[derive(Default)]
struct Growth(HashMap<u32, u64>);

impl Growth {
    fn freeze_if_growing(&mut self, vmm: &Vmm) {
        if vmm.is_frozen() {
            // It would otherwise count as idle.
            vmm.activity.touch();
        } else if vmm.memory().is_none_or(|memory| self.has_grown(vmm.pid, memory.total())) {
            vmm.set_frozen(true);
        }
    }

    fn has_grown(&mut self, pid: u32, bytes: u64) -> bool {
        let least = self.0.entry(pid).or_insert(bytes);
        *least = bytes.min(*least);
        bytes - *least >= GROWTH
    }
}

/// Frees memory in a task of its own, so that the guard goes on checking meanwhile.
#[derive(Default)]
struct Relief {
    task: Option<JoinHandle<bool>>,
    /// Set while the last attempt of this shortage freed nothing.
    failed_at: Option<Instant>,
}

impl Relief {
    async fn attend(&mut self, core: &Arc<Core>, is_short: bool) {
        if let Some(task) = self.task.take_if(|task| task.is_finished()) {
            self.failed_at = (!task.await.unwrap_or(false)).then(Instant::now);
        }
        if !is_short {
            self.failed_at = None;
        } else if self.task.is_none() && self.failed_at.is_none_or(|time| time.elapsed() >= RELIEF_RETRY) {
            self.task = Some(tokio::spawn(relieve(core.clone())));
        }
    }
}

/// Returns whether it has freed anything.
async fn relieve(core: Arc<Core>) -> bool {
    if page_one_out(&core).await {
        return true;
    }
    core.spawn(suspend_one).await.unwrap_or_else(|error| {
        if error.code != Code::ShuttingDown {
            warn!("cannot free memory: {error}");
        }
        false
    })
}

/// Suspends an idle VM, or the largest once half of the reserve is gone.
async fn suspend_one(core: Arc<Core>) -> Result<bool> {
    let room = core.room();
    if room.available >= room.reserve || admission::suspend_an_idle_vm(&core).await {
        return Ok(true);
    }
    if core.room().available >= room.reserve / 2 {
        return Ok(false);
    }
    for (bytes, id, vmm) in largest_first(&core).await {
        if !vmm.seems_stuck()
            && space::can_take(&core, bytes)
            && let Some(mut lock) = VmLock::try_acquire(&core, &id).await
        {
            warn!("suspending {}, as the host is nearly out of memory", lock.vm.label());
            lock.read_wake_requests().await;
            return admission::suspend_until_room(&mut lock).await.map(|()| true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_looks_again_before_guests_at_a_gibibyte_a_second_use_the_headroom() {
        for (headroom, cpus) in [(100 * MIB, 1), (200 * MIB, 8), (4 * GIB, 64), (u64::MAX, 1)] {
            let touched = next_check(headroom, cpus, TimeScale::REAL).as_secs_f64() * (GIB * cpus) as f64;
            assert!(touched as u64 <= headroom.saturating_add(MIB), "{headroom} bytes, {cpus} CPUs");
        }
        assert_eq!(next_check(0, 64, TimeScale::REAL), MIN_CHECK_INTERVAL);
    }

    #[test]
    fn a_vm_is_growing_once_it_holds_more_than_its_least_of_this_shortage() {
        let mut growth = Growth::default();
        let mut grown = |pid, mebibytes: u64| growth.has_grown(pid, mebibytes * MIB);
        assert_eq!([grown(1, 900), grown(2, 10), grown(1, 901), grown(2, 12)], [false, false, false, true]);
        // It was paged out, and fills up again.
        assert_eq!([grown(1, 5), grown(1, 8)], [false, true]);
    }
}
