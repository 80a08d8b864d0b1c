//! The guest's memory as KVM and the devices see it, and their two records of writes.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use ramet_devices::GuestRam;
use ramet_snapshot::memory::{Guest, Memory};
use ramet_snapshot::{Context, PAGE_SIZE, PageSet, Pages};
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestMemoryBackend, GuestRegionMmap};

use super::helper::Helper;
use super::vcpu::Vcpus;
use crate::x86::layout;
use crate::{Error, Result};

const BITMAP_PAGE: NonZeroUsize = NonZeroUsize::new(PAGE_SIZE as usize).unwrap();

pub struct Ram {
    vm: Arc<VmFd>,
    guest: GuestRam,
    slots: Vec<(kvm_userspace_memory_region, Pages)>,
}

impl Ram {
    /// Gives `memory` to the guest.
    pub fn attach(vm: Arc<VmFd>, memory: &Memory) -> Result<Self> {
        // KVM and the devices' threads use these addresses until the process ends.
        std::mem::forget(memory.handle());
        let mut regions = Vec::new();
        let mut slots = Vec::new();
        for ((start, pages), slot) in layout::banks(memory.mapping().all().count()).zip(0..) {
            let address = memory.mapping().address(pages);
            let size = pages.bytes() as usize;
            let builder = MmapRegionBuilder::new_with_bitmap(size, AtomicBitmap::new(size, BITMAP_PAGE));
            // SAFETY: the range lies in the mapping, which the forgotten handle keeps alive for good.
            let region =
                unsafe { builder.with_raw_mmap_pointer(address) }.build().map_err(Error::internal)?;
            regions.extend(GuestRegionMmap::new(region, start));
            let memory_size = pages.bytes();
            let userspace_addr = address as u64;
            slots.push((
                kvm_userspace_memory_region {
                    slot,
                    flags: 0,
                    guest_phys_addr: start.0,
                    memory_size,
                    userspace_addr,
                },
                pages,
            ));
        }
        let ram = Self { vm, guest: GuestRam::from_regions(regions).map_err(Error::internal)?, slots };
        ram.set_slots(0).doing("give the guest its memory")?;
        Ok(ram)
    }

    pub fn guest(&self) -> &GuestRam {
        &self.guest
    }

    fn set_slots(&self, flags: u32) -> io::Result<()> {
        for (slot, _) in &self.slots {
            // SAFETY: the slots do not overlap, and their memory is never unmapped.
            unsafe { self.vm.set_user_memory_region(kvm_userspace_memory_region { flags, ..*slot }) }?;
        }
        Ok(())
    }
}

/// The VM, as its memory sees it.
pub struct Writers {
    pub ram: Ram,
    pub vcpus: Arc<Vcpus>,
    pub helper: Helper,
}

impl Guest for Writers {
    /// Switches only KVM's log. The devices' bitmap of written pages is always on.
    fn set_logging(&self, on: bool) -> io::Result<()> {
        self.ram.set_slots(if on { KVM_MEM_LOG_DIRTY_PAGES } else { 0 })
    }

    fn drain(&self, written: &mut PageSet) -> io::Result<()> {
        let Ram { vm, guest, slots } = &self.ram;
        for ((slot, pages), region) in slots.iter().zip(guest.iter()) {
            written.insert_bitmap(pages.start, &vm.get_dirty_log(slot.slot, slot.memory_size as usize)?);
            written.insert_bitmap(pages.start, &region.get_mmap().bitmap().get_and_reset());
        }
        Ok(())
    }

    fn while_stopped(&self, work: &mut dyn FnMut()) {
        let _stopped = self.vcpus.stop();
        work();
    }

    fn wake_helper(&self) {
        self.helper.wake();
    }
}
