//! What happens when guests grow into the reserve of memory. The kernel's OOM killer would lose their
//! work, so the daemon acts first.
//!
//! A guest can fill memory faster than any disk takes it. So the VMs that are growing are frozen, which
//! takes no time, and only then is memory freed: by paging VMs out, which costs them nothing but speed,
//! and when that does not help, by suspending them. The frozen VMs go on once there is room.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::size::{GIB, MIB};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::admission::{self, Room};
use super::space;
use crate::error::Result;
use crate::vmm::Vmm;
use crate::{Daemon, log};

/// How much memory a guest is taken to touch in a second, on each of the host's CPUs.
const GROWTH_PER_CPU: u64 = GIB;
const SHORTEST_LOOK: Duration = Duration::from_millis(10);
const LONGEST_LOOK: Duration = Duration::from_millis(250);
/// A VM that has grown by this much since memory became short is growing.
const GROWTH: u64 = 2 * MIB;
/// A VM that holds less is not worth paging out.
const LEAST_TO_PAGE_OUT: u64 = 16 * MIB;
/// After an attempt that freed nothing.
const RELIEF_RETRY: Duration = Duration::from_secs(2);

pub(super) async fn guard(daemon: Arc<Daemon>) {
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
    let (mut growth, mut relief) = (Growth::default(), Relief::default());
    loop {
        let running = daemon.running();
        if running.is_empty() {
            sleep(LONGEST_LOOK).await;
            continue;
        }
        let room = Room::of(&daemon);
        relief.attend(&daemon, room.available < room.reserve).await;
        // Where nothing can be freed, guests may use half of the reserve.
        let limit = if relief.failed_at.is_some() { room.reserve / 2 } else { room.reserve };
        if room.available < limit {
            running.iter().for_each(|(_, vmm)| growth.freeze_if_growing(vmm));
        } else {
            growth = Growth::default();
            running.iter().for_each(|(_, vmm)| vmm.set_frozen(false));
        }
        sleep(next_look(room.available.saturating_sub(limit), cpus, daemon.slowness())).await;
    }
}

/// Soon enough that guests cannot use up `headroom` before it.
fn next_look(headroom: u64, cpus: u64, slowness: u32) -> Duration {
    let time = Duration::from_secs_f64(headroom as f64 / (GROWTH_PER_CPU * cpus) as f64);
    time.clamp(SHORTEST_LOOK, LONGEST_LOOK).saturating_mul(slowness).min(LONGEST_LOOK)
}

/// The least that each VMM, by its pid, has held since memory became short.
#[derive(Default)]
struct Growth(HashMap<u32, u64>);

impl Growth {
    fn freeze_if_growing(&mut self, vmm: &Vmm) {
        if vmm.is_frozen() {
            // Or it would pass for idle.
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

/// Frees memory in a task of its own, so that the guard goes on looking meanwhile.
#[derive(Default)]
struct Relief {
    task: Option<JoinHandle<bool>>,
    /// Set while the last attempt of this shortage freed nothing.
    failed_at: Option<Instant>,
}

impl Relief {
    async fn attend(&mut self, daemon: &Arc<Daemon>, is_short: bool) {
        if let Some(task) = self.task.take_if(|task| task.is_finished()) {
            self.failed_at = (!task.await.unwrap_or(false)).then(Instant::now);
        }
        if !is_short {
            self.failed_at = None;
        } else if self.task.is_none() && self.failed_at.is_none_or(|time| time.elapsed() >= RELIEF_RETRY) {
            self.task = Some(tokio::spawn(relieve(daemon.clone())));
        }
    }
}

/// Whether it has freed anything.
async fn relieve(daemon: Arc<Daemon>) -> bool {
    if page_one_out(&daemon).await {
        return true;
    }
    daemon.carry_out(suspend_one).await.unwrap_or_else(|error| {
        if error.code != Code::ShuttingDown {
            log(format_args!("cannot free memory: {error}"));
        }
        false
    })
}

/// Pages out the VM that holds most, or else the next. Returns whether that freed anything. It changes
/// no record, so it needs no turn.
pub(super) async fn page_one_out(daemon: &Daemon) -> bool {
    for (before, id, vmm) in largest_first(daemon).await {
        if before < LEAST_TO_PAGE_OUT || !space::can_take(daemon, before) {
            continue;
        }
        let paged_out = tokio::select! {
            paged_out = vmm.page_out() => paged_out,
            () = vmm.until_it_seems_stuck() => continue,
        };
        match paged_out {
            Ok(()) => log(format_args!("memory is short, so {} MiB of {id} went to disk", before / MIB)),
            Err(_) if vmm.has_ended() => return true,
            Err(error) => log(format_args!("cannot free the memory of {id}: {error}")),
        }
        if unsaved_bytes(&vmm).await + LEAST_TO_PAGE_OUT / 2 <= before {
            return true;
        }
    }
    false
}

/// An idle VM, or once half of the reserve is gone, the largest.
async fn suspend_one(daemon: Arc<Daemon>) -> Result<bool> {
    let room = Room::of(&daemon);
    if room.available >= room.reserve || admission::suspend_an_idle_vm(&daemon).await {
        return Ok(true);
    }
    if Room::of(&daemon).available >= room.reserve / 2 {
        return Ok(false);
    }
    for (bytes, id, vmm) in largest_first(&daemon).await {
        if !vmm.seems_stuck()
            && space::can_take(&daemon, bytes)
            && let Some(mut turn) = daemon.free_turn(id.as_str()).await
        {
            log(format_args!("suspending {}, as the host is nearly out of memory", turn.vm.label()));
            turn.hear_wishes().await;
            return admission::put_aside(&mut turn).await.map(|()| true);
        }
    }
    Ok(false)
}

async fn largest_first(daemon: &Daemon) -> Vec<(u64, VmId, Arc<Vmm>)> {
    let sizes = daemon.running().into_iter().map(|(id, vmm)| async { (unsaved_bytes(&vmm).await, id, vmm) });
    let mut sizes = join_all(sizes).await;
    sizes.sort_by_key(|(bytes, ..)| Reverse(*bytes));
    sizes
}

async fn unsaved_bytes(vmm: &Vmm) -> u64 {
    vmm.read_counters().await;
    let (own, shared) = vmm.unsaved_bytes();
    own + shared
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_looks_again_before_guests_at_a_gibibyte_a_second_use_the_headroom() {
        for (headroom, cpus) in [(100 * MIB, 1), (200 * MIB, 8), (4 * GIB, 64), (u64::MAX, 1)] {
            let touched = next_look(headroom, cpus, 1).as_secs_f64() * (GIB * cpus) as f64;
            assert!(touched as u64 <= headroom.saturating_add(MIB), "{headroom} bytes, {cpus} CPUs");
        }
        assert_eq!(next_look(0, 64, 1), SHORTEST_LOOK);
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
