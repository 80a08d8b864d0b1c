//! Sealing a running VM: copy, pause, save, resume.

use ramet_protocol::vmm::SealReport;
use ramet_snapshot::memory::{Captured, Destination};
use ramet_snapshot::{Change, Context, Draft, PAGE_SIZE, cbor};

use super::die;
use super::state::VmState;
use super::vm::Vm;
use crate::orders::{Purpose, Sealed};
use crate::stopwatch::Stopwatch;
use crate::x86::chipset;
use crate::{Error, Result};

impl Vm {
    /// `layer` is as the order says. On an error nothing is sealed, and the VM runs on.
    pub fn seal(&mut self, layer: Draft, top: Option<Draft>, purpose: Purpose) -> Result<Sealed> {
        let mut watch = Stopwatch::start();
        let is_for_fork = purpose == Purpose::Share;
        let stay_paused = purpose == Purpose::Suspend;
        self.chores.before_seal(is_for_fork);
        // For a suspend, pause first: the guest will not run again, and would only dirty more pages to copy.
        let early_pause = stay_paused.then(|| self.threads.pause());
        let destination =
            if is_for_fork { Destination::Top { next: layer } } else { Destination::File(layer) };
        let mut sealing = self.memory.begin_seal(destination, &self.writers)?;
        // The disk may be in a long flush, through which the guest goes on writing memory. It stays
        // held until it is sealed, so that it agrees with the memory.
        let _disk = self.threads.disk.hold();
        self.board.with_disk(|disk| disk.check()).transpose().doing("seal the disk")?;
        sealing.catch_up(&self.writers)?;
        let ahead_micros = watch.lap("copyAhead");

        let pause = self.threads.pause();
        // Devices before KVM, which holds the interrupts that they have raised.
        let devices = self.board.save();
        let vcpus = self.threads.vcpus.save(&pause.vcpus, &self.msr_list)?;
        let state = VmState { devices, vcpus, chipset: chipset::save(&self.fd)?, tsc_khz: self.tsc_khz };
        // Memory last, since saving a vCPU can write to it.
        let captured = sealing.capture(&self.writers)?;
        let is_held_on = stay_paused || self.check_seals;
        // The launcher cannot recover from a seal that is half done, so an error here ends the VM.
        let finish = |captured: Captured| captured.finish().unwrap_or_else(|error| die(error));
        let (pause, pause_micros, memory) = if captured.needs_pause() {
            let memory = finish(captured);
            (is_held_on.then_some(pause), watch.lap("pause"), memory)
        } else {
            let pause = is_held_on.then_some(pause);
            let micros = watch.lap("pause");
            captured.write_back()?;
            (pause, micros, finish(captured))
        };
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
