//! A running VM.

use std::sync::Arc;

use kvm_ioctls::VmFd;
use ramet_protocol::vmm::COPIED_IN_BYTES;
use ramet_snapshot::memory::Memory;
use ramet_snapshot::{PAGE_SIZE, Runs, Stack};

use super::board::Board;
use super::gate::Closed;
use super::io_thread::IoThread;
use super::ram::Ram;
use super::rebasing::Rebasing;
use super::vcpu::Vcpus;
use crate::Result;
use crate::orders::Counters;

pub struct Vm {
    pub fd: Arc<VmFd>,
    pub memory: Memory,
    pub ram: Ram,
    pub board: Arc<Board>,
    pub threads: Threads,
    pub msr_list: Vec<u32>,
    pub tsc_khz: u32,
    pub check_seals: bool,
    /// The pause that a client asked for.
    pub held: Option<Pause>,
    pub rebase: Option<Rebasing>,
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

    pub fn trim(&mut self) -> Runs {
        let released = self.memory.trim();
        if !released.is_empty() {
            self.rebase = None;
        }
        released
    }

    /// Moves the disk at once. The memory follows by [`Vm::continue_rebase`].
    pub fn rebase(&mut self, disk: Option<Stack>, memory: Option<Stack>) -> Result<()> {
        if let Some(stack) = disk {
            self.board.with_disk(|disk| disk.rebase(stack));
        }
        let rebase = memory.map(|stack| self.memory.begin_rebase(stack)).transpose()?;
        self.rebase = rebase.flatten().map(Rebasing::new);
        Ok(())
    }

    pub fn continue_rebase(&mut self) {
        if let Some(rebase) = self.rebase.take_if(Rebasing::may_step) {
            let _pause = self.threads.pause();
            let rest = self.memory.continue_rebase(rebase.rest, &self.ram);
            self.rebase = rest.unwrap_or_else(|error| super::die(error)).map(Rebasing::under_way);
        }
    }

    pub fn remap_all(&mut self) {
        let _pause = self.threads.pause();
        self.rebase = None;
        self.memory.remap_all(&self.ram).unwrap_or_else(|error| super::die(error));
    }

    pub fn counters(&self) -> Counters {
        let (mappings, copied) = self.memory.layout();
        let put_off = self.rebase.as_ref().map(Rebasing::is_put_off);
        let own = [
            ("memory.mappings", mappings as u64),
            (COPIED_IN_BYTES, copied * PAGE_SIZE),
            ("memory.rebasing", (put_off == Some(false)).into()),
            ("memory.rebasePutOff", (put_off == Some(true)).into()),
        ];
        self.board.counters().into_iter().chain(own.map(|(name, count)| (name.to_owned(), count))).collect()
    }
}
