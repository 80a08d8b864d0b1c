//! Snapshot and suspend: seal, then write the layers that are not on disk yet.

use std::path::Path;

use ramet_protocol::vmm::Saved;
use ramet_snapshot::{Capture, Folder};

use super::vm::Vm;
use super::{Launcher, no_vm};
use crate::stopwatch::Stopwatch;
use crate::{Error, Result};

impl Launcher {
    /// The VM runs while its layers are written.
    pub(super) fn snapshot(&self, path: &Path) -> Result<Saved> {
        let folder = &self.home.folder;
        let saved = self.with_vm(|vm| {
            let target = Folder::create(path)?;
            let saved = save(vm, folder, false, |capture| Ok(target.save(&target.hold_all(capture)?)?));
            let saved = saved.inspect_err(|_| drop(std::fs::remove_dir_all(path)))?;
            Ok(Saved { written_bytes: saved.written_bytes + target.written_bytes(), ..saved })
        });
        saved.map_err(|error| error.during("snapshot the VM"))
    }

    /// Leaves the VM paused, and safe in its own folder. On an error it runs on.
    pub(super) fn suspend(&self, vm: &mut Option<Vm>) -> Result<Saved> {
        let (vm, folder) = (vm.as_mut().ok_or_else(no_vm)?, &self.home.folder);
        if self.home.is_temporary() {
            return Err(Error::wrong_state(
                "a VM without --dir has nowhere to be suspended to; take a snapshot",
            ));
        }
        save(vm, folder, true, |capture| Ok(folder.save(capture)?)).map_err(|error| {
            let _ = vm.set_paused(vm.paused);
            self.upkeep.reschedule();
            error.during("suspend the VM")
        })
    }
}

/// `commit` gets the capture once all of it is in the VM's own folder.
fn save(
    vm: &mut Vm,
    folder: &Folder,
    stay_paused: bool,
    commit: impl FnOnce(&Capture) -> Result<()>,
) -> Result<Saved> {
    let before = folder.written_bytes();
    let (mut capture, seal) = vm.seal(folder, stay_paused, &mut Stopwatch::start())?;
    let write = || -> Result<Capture> {
        if !stay_paused {
            // First, so that the guest's flushes need not wait for its memory to be written.
            vm.settle(folder)?;
        }
        vm.record_working_set();
        if let Some(saved) = &mut capture.memory {
            saved.working_set = vm.working_set.clone();
            saved.stack = super::merging::without_dead_ram(&saved.stack, folder)?;
        }
        let held = folder.hold_all(&capture)?;
        commit(&held)?;
        Ok(held)
    };
    // What was written before an error would only keep a full disk full.
    let held = { write }().inspect_err(|_| vm.prune(folder))?;
    // Upkeep then moves the VM onto the files, and so frees the layers in RAM.
    vm.memory = held.memory.map(|saved| saved.stack);
    Ok(Saved { written_bytes: folder.written_bytes() - before, seal })
}
