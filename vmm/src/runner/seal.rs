//! Sealing a running VM: copy, pause, save, resume.

use ramet_protocol::vmm::SealReport;
use ramet_snapshot::{Change, Context, Draft, PAGE_SIZE, cbor};

use super::die;
use super::state::VmState;
use super::vm::Vm;
use crate::orders::Sealed;
use crate::stopwatch::Stopwatch;
use crate::x86::chipset;
use crate::{Error, Result};

impl Vm {
    /// On an error nothing is sealed, and the VM runs on.
    pub fn seal(&mut self, layer: Option<Draft>, top: Option<Draft>, stay_paused: bool) -> Result<Sealed> {
        let mut watch = Stopwatch::start();
        self.rebase = None;
        let first = self.memory.is_fresh();
        // A guest that is not to run again would only make more to copy.
        let early_pause = stay_paused.then(|| self.threads.pause());
        let mut sealing = self.memory.begin_seal(layer, &self.ram)?;
        if first {
            self.ram.start_logging()?;
        }
        // The disk may be in a long flush, through which the guest goes on writing memory. It stays
        // held until it is sealed, so that it agrees with the memory.
        let _disk = self.threads.disk.hold();
        self.board.with_disk(|disk| disk.check()).transpose().doing("seal the disk")?;
        sealing.catch_up(&self.ram)?;
        let ahead_micros = watch.lap("copyAhead");

        let pause = self.threads.pause();
        // Devices before KVM, which holds the interrupts that they have raised.
        let devices = self.board.save();
        let vcpus = self.threads.vcpus.save(&pause.vcpus, &self.msr_list)?;
        let state = VmState { devices, vcpus, chipset: chipset::save(&self.fd)?, tsc_khz: self.tsc_khz };
        // Memory last, since saving a vCPU can write to it.
        let captured = match sealing.capture(&self.ram) {
            Err(error) if first => die(error),
            captured => captured?,
        };
        let pause = (stay_paused || self.check_seals).then_some(pause);
        let pause_micros = watch.lap("pause");
        captured.write_back()?;

        // The launcher cannot follow a seal that is half done.
        let memory = captured.finish().unwrap_or_else(|error| die(error));
        let disk = top.and_then(|top| self.board.with_disk(|disk| disk.seal(top)));
        let disk = disk.transpose().unwrap_or_else(|error| die(error)).unwrap_or_default();
        let state = cbor::encode(&state).unwrap_or_else(|error| die(error)).into();
        self.board.hold_flushes();
        if self.check_seals
            && let Some(page) = self.memory.first_difference().unwrap_or_else(|error| die(error))
        {
            die(format_args!("page {page:#x} of the memory differs from its seal"));
        }
        if stay_paused {
            self.held = pause;
        }
        watch.lap("stack");

        let mut report = SealReport {
            pause_micros,
            copied_before_pause_bytes: memory.pages_copied_before_pause * PAGE_SIZE,
            copied_in_pause_bytes: memory.pages_copied_in_pause * PAGE_SIZE,
        };
        if early_pause.is_some() {
            report.pause_micros += ahead_micros;
            report.copied_in_pause_bytes += std::mem::take(&mut report.copied_before_pause_bytes);
        }
        Ok(Sealed { memory: memory.change, disk, state, report, phases: watch.finish() })
    }

    /// The vCPUs run throughout. On an error the disk is as it was.
    pub fn grow_disk(&self, top: Draft, pages: u64) -> Result<Change> {
        let _disk = self.threads.disk.hold();
        self.board.with_disk(|disk| disk.check()).transpose().doing("seal the disk")?;
        let grown = self.board.grow_disk(top, pages).ok_or_else(|| Error::internal("the VM has no disk"))?;
        self.board.hold_flushes();
        Ok(grown.unwrap_or_else(|error| die(error)))
    }
}
