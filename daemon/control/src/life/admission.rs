//! Keeping the running VMs within the host's memory.
//!
//! A guest takes memory only as it touches it, and forks share theirs, so a VM's size says little of
//! what it will take. A start therefore needs only a little room above a reserve, and
//! [`pressure`] keeps that reserve free afterwards. An operator's budget counts whole sizes instead.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::slice::from_ref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::{MEMORY_RESERVE_PERCENT, MEMORY_TO_START, MIN_MEMORY};
use ramet_protocol::size::Size;
use ramet_snapshot::memory::DENSE_ONE_IN;
use tokio::time::sleep;

use super::host_memory::HostMemory;
use super::{FOR_MEMORY, idle, pressure, space};
use crate::actor::Actor;
use crate::database::VmRecord;
use crate::error::{Error, Result};
use crate::turn::Turn;
use crate::verbs::power;
use crate::vmm::Vmm;
use crate::{Daemon, locked, log};

/// A VM that is quiet for this long gives way.
const QUIET: Duration = Duration::from_millis(500);
/// How many looks may find no such VM before a start is refused.
const LOOKS: u32 = 3;

/// The size of each VM that runs or is starting.
#[derive(Default)]
pub struct Ledger {
    books: Mutex<Books>,
    /// Shared with each start that is making room for itself.
    seekers: Arc<()>,
}

#[derive(Default)]
struct Books {
    running: HashMap<VmId, u64>,
    starting: HashMap<VmId, u64>,
    /// What forks that are under way may copy into RAM.
    lent: u64,
}

/// Room for a fork to copy its parent's changes.
pub struct Loan<'a> {
    ledger: &'a Ledger,
    bytes: u64,
}

/// Room for VMs that are starting. Keep it until they have their processes.
pub struct Ticket<'a> {
    ledger: &'a Ledger,
    vms: Vec<VmId>,
}

#[derive(Clone, Copy)]
pub(super) struct Room {
    budget: Option<Size>,
    pub available: u64,
    pub reserve: u64,
}

impl Ledger {
    pub fn enter(&self, vm: &VmRecord) {
        locked(&self.books).running.insert(vm.id.clone(), vm.settings.memory_bytes);
    }

    pub fn leave(&self, id: &VmId) {
        locked(&self.books).running.remove(id);
    }

    pub fn running_bytes(&self) -> u64 {
        locked(&self.books).running.values().sum()
    }

    fn lend(&self, bytes: u64, room: Room) -> Option<Loan<'_>> {
        let mut books = locked(&self.books);
        let spare = room.available.saturating_sub(room.reserve).saturating_sub(books.lent);
        books.lent += (bytes <= spare).then_some(bytes)?;
        Some(Loan { ledger: self, bytes })
    }

    fn ticket(&self, vms: &[VmRecord], room: Room) -> Result<Ticket<'_>, String> {
        let mut books = locked(&self.books);
        let new = || vms.iter().map(|vm| (vm.id.clone(), vm.settings.memory_bytes));
        if let Some(budget) = room.budget {
            let all: HashMap<_, _> =
                books.running.clone().into_iter().chain(books.starting.clone()).chain(new()).collect();
            let total = Size(all.into_values().sum());
            if total > budget {
                return Err(format!(
                    "the running VMs would have {total} of memory, and memoryBudget is {budget}"
                ));
            }
        }
        let needed =
            room.reserve.saturating_add((books.starting.len() + vms.len()) as u64 * MEMORY_TO_START.0);
        if room.available < needed {
            let (available, needed) = (room.available >> 20, needed >> 20);
            return Err(format!(
                "the host has {available} MiB of memory available, and this needs {needed} MiB"
            ));
        }
        books.starting.extend(new());
        Ok(Ticket { ledger: self, vms: vms.iter().map(|vm| vm.id.clone()).collect() })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut books = locked(&self.ledger.books);
        for id in &self.vms {
            books.starting.remove(id);
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        locked(&self.ledger.books).lent -= self.bytes;
    }
}

impl Room {
    pub fn of(daemon: &Daemon) -> Self {
        let host = HostMemory::read().unwrap_or(HostMemory { available: u64::MAX, ..HostMemory::default() });
        let usual = (host.total / 100 * MEMORY_RESERVE_PERCENT).max(MIN_MEMORY.0);
        let reserve = daemon.config.memory_reserve.map_or(usual, |reserve| reserve.0);
        Self { budget: daemon.config.memory_budget, available: host.available, reserve }
    }
}

/// For work that takes memory, and that nobody but a guest has asked for.
pub fn check_reserve(daemon: &Daemon) -> Result<()> {
    let room = Room::of(daemon);
    if room.available < room.reserve {
        return Err(Error::new(Code::NoMemory, "the host is short of memory; try again later"));
    }
    Ok(())
}

/// Nothing if a copy of what this VM has changed could eat into the reserve. A seal copies the gaps in a
/// dense change too, up to the VM's `size`.
pub fn lend_for_fork<'a>(daemon: &'a Daemon, parent: &Vmm, size: u64) -> Option<Loan<'a>> {
    let changed = parent.memory().unwrap_or_default().private;
    daemon.ledger.lend(changed.saturating_mul(DENSE_ONE_IN).min(size), Room::of(daemon))
}

/// Makes room for all of these VMs by suspending idle ones or paging others out, or refuses.
pub async fn admit<'a>(daemon: &'a Arc<Daemon>, vms: &[VmRecord]) -> Result<Ticket<'a>> {
    vms.iter().try_for_each(|vm| crate::budgets::check(daemon, vm))?;
    space::check_not_full(daemon)?;
    let (mut looks, _seeking) = (0, daemon.ledger.seekers.clone());
    // Guests that fill up again could otherwise be paged out for ever.
    let mut page_outs = 0..locked(&daemon.ledger.books).running.len();
    loop {
        let room = Room::of(daemon);
        let lack = match daemon.ledger.ticket(vms, room) {
            Ok(ticket) => return Ok(ticket),
            Err(lack) => lack,
        };
        if Ledger::default().ticket(vms, Room { available: u64::MAX, ..room }).is_err() {
            return Err(Error::new(Code::NoMemory, format!("{lack}; ask for less")));
        }
        if looks == LOOKS {
            return Err(Error::new(Code::NoMemory, format!("{lack}; no VM is idle, so suspend or stop one")));
        }
        let is_within_budget = daemon.ledger.ticket(vms, Room { available: u64::MAX, ..room }).is_ok();
        let has_freed =
            is_within_budget && page_outs.next().is_some() && Box::pin(pressure::page_one_out(daemon)).await
                || Actor::Ramet.does(Box::pin(suspend_an_idle_vm(daemon))).await;
        looks += u32::from(!has_freed);
    }
}

/// Whether a VM could start without taking another's place, or the room that is being made for one.
pub fn has_room(daemon: &Daemon, vm: &VmRecord) -> bool {
    Arc::strong_count(&daemon.ledger.seekers) == 1
        && daemon.ledger.ticket(from_ref(vm), Room::of(daemon)).is_ok()
}

/// The VM may only have been waiting for something, so it goes on when there is room again.
pub(super) async fn put_aside(turn: &mut Turn) -> Result<()> {
    turn.vm.alarms.at_once = true;
    power::put_to_sleep(turn, Some(FOR_MEMORY)).await
}

/// Watches the VMs that may idle, and suspends the one that has been quiet for longest.
pub(super) async fn suspend_an_idle_vm(daemon: &Arc<Daemon>) -> bool {
    let may_idle = |vm: VmRecord| {
        let vmm = daemon.process(&vm.id).filter(|_| vm.settings.life.idle_timeout_seconds.is_some())?;
        Some((vm, vmm))
    };
    let mut candidates: Vec<_> =
        daemon.database.running_vms().unwrap_or_default().into_iter().filter_map(may_idle).collect();
    join_all(candidates.iter().map(|(vm, vmm)| watch_briefly(daemon, vm, vmm))).await;
    candidates.sort_by_cached_key(|(_, vmm)| Reverse(vmm.activity.quiet_for()));
    for (vm, _) in candidates {
        // The caller may hold a turn, so it waits for no other.
        if let Some(mut turn) = daemon.free_turn(vm.id.as_str()).await
            && idle::claim(&mut turn, QUIET).await
            && put_aside(&mut turn).await.inspect_err(|error| log(error)).is_ok()
        {
            return true;
        }
    }
    false
}

async fn watch_briefly(daemon: &Daemon, vm: &VmRecord, vmm: &Vmm) {
    let first = idle::sample(vmm).await;
    sleep(QUIET).await;
    idle::look(daemon, vmm, first, vm.settings.life.activity_threshold_bytes).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::database::tests::vm;

    const PLENTY: Room = Room { budget: None, available: u64::MAX, reserve: 0 };

    #[test]
    fn the_budget_counts_each_running_or_starting_vm_once() {
        let (ledger, vms) = (Ledger::default(), [vm("a"), vm("b"), vm("c")]);
        let room = Room { budget: Some(Size(2 * vms[0].settings.memory_bytes)), ..PLENTY };
        let _first = ledger.ticket(&vms[..1], room).unwrap();
        ledger.enter(&vms[0]);
        assert!(ledger.ticket(&vms[1..], room).err().unwrap().contains("memoryBudget is 1"));
        let second = ledger.ticket(&vms[1..2], room).unwrap();
        assert!(ledger.ticket(&vms[2..], room).is_err());
        drop(second);
        assert!(ledger.ticket(&vms[2..], room).is_ok());
    }

    #[test]
    fn forks_at_once_copy_no_more_into_ram_than_is_above_the_reserve() {
        let (ledger, room) = (Ledger::default(), Room { available: 150, reserve: 100, ..PLENTY });
        let first = ledger.lend(30, room).unwrap();
        assert!(ledger.lend(30, room).is_none());
        drop(first);
        assert!(ledger.lend(50, room).is_some());
    }

    #[test]
    fn starts_at_once_share_what_is_above_the_reserve() {
        let (ledger, room) =
            (Ledger::default(), Room { available: 100 + MEMORY_TO_START.0, reserve: 100, ..PLENTY });
        let _first = ledger.ticket(from_ref(&vm("a")), room).unwrap();
        assert!(ledger.ticket(from_ref(&vm("b")), room).err().unwrap().contains("available"));
    }
}
