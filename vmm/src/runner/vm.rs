//! A running VM.

use std::sync::Arc;

use kvm_ioctls::VmFd;
use ramet_protocol::vmm::{COPIED_AHEAD_BYTES, COPIED_IN_BYTES};
use ramet_snapshot::memory::Memory;
use ramet_snapshot::{PAGE_SIZE, Runs, Stack};

use super::board::Board;
use super::chores::{Chore, Chores};
use super::die;
use super::gate::Closed;
use super::io_thread::IoThread;
use super::ram::Writers;
use super::vcpu::Vcpus;
use crate::orders::Counters;

pub struct Vm {
    pub fd: Arc<VmFd>,
    pub memory: Memory,
    pub writers: Writers,
    pub board: Arc<Board>,
    pub threads: Threads,
    pub msr_list: Vec<u32>,
    pub tsc_khz: u32,
    pub check_seals: bool,
    /// The pause that a client asked for.
    pub held: Option<Pause>,
    pub chores: Chores,
}

pub struct Threads {
    pub disk: IoThread,
    pub devices: IoThread,
    pub vcpus: Arc<Vcpus>,
}

/// While this lives, no instruction runs, no request is in flight and no page changes.
pub struct Pause {
    pub vcpus: Closed,
    pub _devices: Closed,
    pub _disk: Closed,
}

impl Threads {
    /// The disk comes first: the guest runs on while a flush finishes.
    pub fn pause(&self) -> Pause {
        let (_disk, _devices) = (self.disk.hold(), self.devices.hold());
        Pause { vcpus: self.vcpus.hold(), _devices, _disk }
    }
}

impl Vm {
    pub fn hold(&mut self, paused: bool) {
        self.held = paused.then(|| self.threads.pause());
    }

    /// Takes the freed pages out of the stack. This cancels any rebase under way, so a new one must follow.
    pub fn trim(&mut self) -> Runs {
        let released = self.memory.trim();
        if !released.is_empty() {
            self.chores.begin_rebase(None);
        }
        released
    }

    /// Moves the disk at once. The memory follows by [`Vm::do_chore`].
    pub fn rebase(&mut self, disk: Option<Stack>, memory: Stack) {
        if let Some(stack) = disk {
            self.board.with_disk(|disk| disk.rebase(stack));
        }
        self.chores.begin_rebase(self.memory.begin_rebase(memory));
    }

    /// A copy or a rest that fails leaves all as it was, for the next seal to do.
    pub fn do_chore(&mut self) {
        match self.chores.next() {
            Some(Chore::Rebase(rebase)) => {
                let _pause = self.threads.pause();
                let rest = self.memory.continue_rebase(rebase, &self.writers);
                self.chores.after_rebase_step(rest.unwrap_or_else(|error| die(error)));
            }
            // It may be frozen because the host is short of memory.
            Some(Chore::CopyAhead) if !self.threads.vcpus.are_stopped() => {
                self.chores.after_copy(self.memory.copy_ahead(&self.writers).unwrap_or(false));
            }
            Some(Chore::Rest) => drop(self.memory.rest(&self.writers)),
            Some(Chore::CopyAhead) | None => {}
        }
    }

    pub fn remap_all(&mut self) {
        let _pause = self.threads.pause();
        self.memory.remap_all(&self.writers).unwrap_or_else(|error| die(error));
        self.chores.begin_rebase(None);
    }

    pub fn counters(&self) -> Counters {
        let (mappings, copied) = self.memory.layout();
        let put_off = self.chores.is_rebase_put_off();
        let own = [
            ("memory.mappings", mappings as u64),
            (COPIED_IN_BYTES, copied * PAGE_SIZE),
            (COPIED_AHEAD_BYTES, self.memory.copied_ahead() * PAGE_SIZE),
            ("memory.logged", self.memory.is_logged().into()),
            ("memory.rebasing", (put_off == Some(false)).into()),
            ("memory.rebasePutOff", (put_off == Some(true)).into()),
        ];
        let own = own.into_iter().chain(self.threads.vcpus.counters());
        self.board.counters().into_iter().chain(own.map(|(name, count)| (name.to_owned(), count))).collect()
    }
}
