//! Taking a restored guest's page faults for it, in bulk, while it runs.
//!
//! A fault that the guest takes costs an exit. The same work from here costs a fraction of that, and
//! on a host with a second CPU it costs the guest nothing.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::{VcpuFd, VmFd};
use ramet_snapshot::memory::Mapping;
use ramet_snapshot::{PAGE_SIZE, Pages, SavedMemory};
use rustix::mm::Advice;
use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr};

use crate::x86::layout;

const KVM_PRE_FAULT_MEMORY: libc::Ioctl =
    ioctl_expr(_IOC_READ | _IOC_WRITE, KVMIO, 0xd5, size_of::<kvm_pre_fault_memory>() as u32);

/// What a guest's kernel writes whenever it wakes shows in the newest layer as pieces this small.
const SMALL_PIECE_PAGES: u64 = 4;
/// The most that is copied for writing on a guess (1.5 MiB).
const MAX_WRITTEN_PAGES: u64 = 384;
/// A standby has time for a wider guess (4 MiB).
const STANDBY_PIECE_PAGES: u64 = 64;
const STANDBY_WRITTEN_PAGES: u64 = 1024;
/// A page that is warmed counts as touched, so the working set could only grow. Leaving a random
/// one in this many stretches to the guest lets what it no longer uses drop out.
const RETESTED_ONE_IN: u64 = 16;
const STRETCH_PAGES: u64 = 128;

#[derive(Default)]
pub struct WarmUp {
    written: Vec<Pages>,
    read: Vec<Pages>,
}

/// Whether KVM can fill the guest's page tables ahead (Linux 6.11). That is a call on a vCPU, so it
/// takes a spare one, which shares those tables and never runs.
pub fn wants_spare_vcpu(vm: &VmFd) -> bool {
    vm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0
}

impl WarmUp {
    /// `random` picks what is left out.
    pub fn plan(saved: &SavedMemory, random: u64, is_standby: bool) -> Self {
        let (largest_piece, most_written) = match is_standby {
            true => (STANDBY_PIECE_PAGES, STANDBY_WRITTEN_PAGES),
            false => (SMALL_PIECE_PAGES, MAX_WRITTEN_PAGES),
        };
        let stack = &saved.stack;
        let newest = saved.stack.layers().len().checked_sub(1).filter(|index| *index > 0);
        let written = stack
            .indexed_pieces(stack.all())
            .filter(|(pages, layer)| layer.is_some() && *layer == newest && pages.count() <= largest_piece);
        let mut total = 0;
        let written = written.map(|(pages, _)| pages).take_while(|pages| {
            total += pages.count();
            total <= most_written
        });
        let stretches =
            saved.working_set.iter().flat_map(|run| run.intersect(stack.all()).split(STRETCH_PAGES));
        let kept = stretches
            .filter(|stretch| stretch.start / STRETCH_PAGES % RETESTED_ONE_IN != random % RETESTED_ONE_IN);
        let read =
            kept.flat_map(|stretch| stack.indexed_pieces(stretch)).filter(|(_, layer)| layer.is_some());
        Self {
            written: written.collect(),
            read: read.map(|(pages, _)| pages).collect::<ramet_snapshot::Runs>().iter().collect(),
        }
    }

    /// None of this changes a byte, so it needs no pause, and what fails is left to the guest.
    pub fn run(self, mapping: &Mapping, spare: Option<&VcpuFd>) {
        for &pages in &self.written {
            let _ = mapping.advise(pages, Advice::LinuxPopulateWrite);
        }
        for &pages in self.written.iter().chain(&self.read) {
            match spare {
                Some(vcpu) => pre_fault(vcpu, mapping, pages),
                None => drop(mapping.advise(pages, Advice::LinuxPopulateRead)),
            }
            // On a host with few CPUs, the launcher and its client would otherwise wait for the end of this
            // thread's time slice.
            std::thread::yield_now();
        }
    }
}

fn pre_fault(vcpu: &VcpuFd, mapping: &Mapping, pages: Pages) {
    for (start, bank) in layout::banks(mapping.all().count()) {
        let part = pages.intersect(bank);
        if !part.is_empty() {
            let gpa = start.0 + (part.start - bank.start) * PAGE_SIZE;
            let mut range = kvm_pre_fault_memory { gpa, size: part.bytes(), ..Default::default() };
            // SAFETY: the request reads and updates one `kvm_pre_fault_memory`.
            unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &mut range) };
        }
    }
}

#[cfg(test)]
mod tests {
    use ramet_snapshot::{Change, Draft, Stack};

    use super::*;

    #[test]
    fn every_part_of_the_working_set_is_sometimes_left_to_the_guest() {
        const PAGES: u64 = STRETCH_PAGES * RETESTED_ONE_IN;
        let all = Change { data: [Pages::new(0, PAGES)].into_iter().collect(), ..Change::default() };
        let newest =
            Change { data: [Pages::one(3), Pages::new(50, 90)].into_iter().collect(), ..Change::default() };
        let layer = || Draft::in_ram(PAGES).unwrap().seal(0).unwrap();
        let stack = Stack::zeros(PAGES).with_layer(layer(), &all).with_layer(layer(), &newest);
        let saved = SavedMemory { stack, state: Default::default(), working_set: all.data, untrusted: false };
        for random in 0..RETESTED_ONE_IN {
            let plan = WarmUp::plan(&saved, random, false);
            assert_eq!(plan.written, [Pages::one(3)]);
            assert_eq!(plan.read.iter().map(|pages| pages.count()).sum::<u64>(), PAGES - STRETCH_PAGES);
            assert!(
                plan.read.iter().all(|pages| pages.intersect(Pages::one(random * STRETCH_PAGES)).is_empty())
            );
        }
    }
}
