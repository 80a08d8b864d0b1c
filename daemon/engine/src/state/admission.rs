//! The host's memory, as admission counts it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ramet_base::config::Config;
use ramet_base::locked;
use ramet_base::proc::HostMemory;
use ramet_protocol::api::VmId;
use ramet_protocol::limits::{MEMORY_RESERVE_PERCENT, MEMORY_TO_START, MIN_MEMORY};
use ramet_protocol::size::Size;
use ramet_store::VmRecord;

/// The size of each VM that runs or is starting.
#[derive(Default)]
pub struct Admission {
    reserved: Mutex<Reserved>,
    /// Each start that is making room for itself holds a clone, so the reference count says how many are.
    pub making_room: Arc<()>,
}

#[derive(Default)]
struct Reserved {
    running: HashMap<VmId, u64>,
    starting: HashMap<VmId, u64>,
    /// What forks that are under way may copy into RAM.
    lent: u64,
}

/// Memory set aside for a fork to copy its parent's changes into.
pub struct Loan<'a> {
    admission: &'a Admission,
    bytes: u64,
}

/// Memory set aside for VMs that are starting. Keep it until they have their processes.
pub struct Ticket<'a> {
    admission: &'a Admission,
    vms: Vec<VmId>,
}

/// What the host has, and what the operator allows.
#[derive(Clone, Copy)]
pub struct Room {
    /// The setting `memoryBudget`: the most that the sizes of the running VMs may add up to.
    pub limit: Option<Size>,
    pub available: u64,
    /// How much of the host's memory is to stay available.
    pub reserve: u64,
}

impl Admission {
    pub fn enter(&self, vm: &VmRecord) {
        locked(&self.reserved).running.insert(vm.id.clone(), vm.settings.memory_bytes);
    }

    pub fn leave(&self, id: &VmId) {
        locked(&self.reserved).running.remove(id);
    }

    pub fn running_count(&self) -> usize {
        locked(&self.reserved).running.len()
    }

    pub fn running_bytes(&self) -> u64 {
        locked(&self.reserved).running.values().sum()
    }

    /// `None` if that much would eat into the reserve.
    pub fn lend(&self, bytes: u64, room: Room) -> Option<Loan<'_>> {
        let mut reserved = locked(&self.reserved);
        let spare = room.available.saturating_sub(room.reserve).saturating_sub(reserved.lent);
        if bytes > spare {
            return None;
        }
        reserved.lent += bytes;
        Some(Loan { admission: self, bytes })
    }

    /// The error says what is lacking.
    pub fn ticket(&self, vms: &[VmRecord], room: Room) -> Result<Ticket<'_>, String> {
        let mut reserved = locked(&self.reserved);
        let new = || vms.iter().map(|vm| (vm.id.clone(), vm.settings.memory_bytes));
        if let Some(budget) = room.limit {
            let all: HashMap<_, _> =
                reserved.running.clone().into_iter().chain(reserved.starting.clone()).chain(new()).collect();
            let total = Size(all.into_values().sum());
            if total > budget {
                return Err(format!(
                    "the running VMs would have {total} of memory, and memoryBudget is {budget}"
                ));
            }
        }
        let needed =
            room.reserve.saturating_add((reserved.starting.len() + vms.len()) as u64 * MEMORY_TO_START.0);
        if room.available < needed {
            let available = room.available >> 20;
            let needed = needed >> 20;
            return Err(format!(
                "the host has {available} MiB of memory available, and this needs {needed} MiB"
            ));
        }
        reserved.starting.extend(new());
        Ok(Ticket { admission: self, vms: vms.iter().map(|vm| vm.id.clone()).collect() })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut reserved = locked(&self.admission.reserved);
        for id in &self.vms {
            reserved.starting.remove(id);
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        locked(&self.admission.reserved).lent -= self.bytes;
    }
}

impl Room {
    pub fn new(config: &Config, host: Option<HostMemory>) -> Self {
        let host = host.unwrap_or(HostMemory { available: u64::MAX, ..HostMemory::default() });
        let usual = (host.total / 100 * MEMORY_RESERVE_PERCENT).max(MIN_MEMORY.0);
        let reserve = config.memory_reserve.map_or(usual, |reserve| reserve.0);
        Self { limit: config.memory_budget, available: host.available, reserve }
    }
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use ramet_store::samples::vm;

    use super::*;

    const PLENTY: Room = Room { limit: None, available: u64::MAX, reserve: 0 };

    #[test]
    fn the_budget_counts_each_running_or_starting_vm_once() {
        let admission = Admission::default();
        let vms = [vm("a"), vm("b"), vm("c")];
        let room = Room { limit: Some(Size(2 * vms[0].settings.memory_bytes)), ..PLENTY };
        let _first = admission.ticket(&vms[..1], room).unwrap();
        admission.enter(&vms[0]);
        assert!(admission.ticket(&vms[1..], room).err().unwrap().contains("memoryBudget is 1"));
        let second = admission.ticket(&vms[1..2], room).unwrap();
        assert!(admission.ticket(&vms[2..], room).is_err());
        drop(second);
        assert!(admission.ticket(&vms[2..], room).is_ok());
    }

    #[test]
    fn forks_at_once_copy_no_more_into_ram_than_is_above_the_reserve() {
        let admission = Admission::default();
        let room = Room { available: 150, reserve: 100, ..PLENTY };
        let first = admission.lend(30, room).unwrap();
        assert!(admission.lend(30, room).is_none());
        drop(first);
        assert!(admission.lend(50, room).is_some());
    }

    #[test]
    fn starts_at_once_share_what_is_above_the_reserve() {
        let admission = Admission::default();
        let room = Room { available: 100 + MEMORY_TO_START.0, reserve: 100, ..PLENTY };
        let _first = admission.ticket(from_ref(&vm("a")), room).unwrap();
        assert!(admission.ticket(from_ref(&vm("b")), room).err().unwrap().contains("available"));
    }
}
