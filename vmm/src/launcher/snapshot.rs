//! Snapshot, suspend and page-out: seal into a file, then write the layers that are still in RAM.

use std::path::Path;

use ramet_protocol::vmm::Saved;
use ramet_snapshot::{Capture, Folder};

use super::client::Client;
use super::vm::Vm;
use super::{Launcher, no_vm, warn};
use crate::orders::{Order, Purpose};
use crate::stopwatch::Stopwatch;
use crate::{Error, Result};

impl Launcher {
    /// The VM runs while its layers are written.
    pub(super) fn snapshot(&self, path: &Path, client: Client) -> Result<Saved> {
        let folder = &self.home.folder;
        let saved = self.with_vm_for(client, |vm| {
            let target = Folder::create(path)?;
            let saved = save(vm, folder, Purpose::Save, |capture| {
                client.check()?;
                Ok(target.save(&target.hold_all(capture)?)?)
            });
            let saved = saved.inspect_err(|_| drop(std::fs::remove_dir_all(path)))?;
            Ok(Saved { written_bytes: saved.written_bytes + target.written_bytes(), ..saved })
        });
        saved.map_err(|error| error.during("snapshot the VM"))
    }

    /// Leaves the VM paused, and safe in its own folder. On an error it runs on.
    pub(super) fn suspend(&self, vm: &mut Option<Vm>, client: Client) -> Result<Saved> {
        let vm = vm.as_mut().ok_or_else(no_vm)?;
        let folder = &self.home.folder;
        if self.home.is_temporary() {
            return Err(Error::wrong_state(
                "a VM without --dir has nowhere to be suspended to; take a snapshot",
            ));
        }
        client.check()?;
        let saved = save(vm, folder, Purpose::Suspend, |capture| {
            client.check()?;
            Ok(folder.save(capture)?)
        });
        saved.map_err(|error| {
            let _ = vm.set_paused(vm.paused);
            self.upkeep.reschedule();
            error.during("suspend the VM")
        })
    }

    /// Moves the guest's memory into files, where it is page cache that the host can reclaim. The guest
    /// keeps its process and its connections.
    pub(super) fn page_out(&self, client: Client) -> Result<Saved> {
        let saved = self.with_vm_for(client, |vm| {
            let folder = &self.home.folder;
            let saved = save(vm, folder, Purpose::Save, |_| Ok(()))?;
            // If this fails the request goes on, and only frees less memory.
            vm.flatten_if_scattered(folder).unwrap_or_else(warn);
            vm.rebase()?;
            vm.runner.ask::<()>(&Order::RemapAll, &[])?;
            vm.prune(folder);
            Ok(saved)
        });
        saved.map_err(|error| error.during("page the VM out"))
    }
}

/// `commit` gets the capture once all of it is in the VM's own folder.
fn save(
    vm: &mut Vm,
    folder: &Folder,
    purpose: Purpose,
    commit: impl FnOnce(&Capture) -> Result<()>,
) -> Result<Saved> {
    let before = folder.written_bytes();
    let (mut capture, seal) = vm.seal(folder, purpose, &mut Stopwatch::start())?;
    let write = || -> Result<Capture> {
        if purpose != Purpose::Suspend && !vm.paused {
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
    // After an error, remove what was written, so that it does not keep a full disk full.
    let held = { write }().inspect_err(|_| vm.prune(folder))?;
    // A rebase then moves the VM onto the files, and so frees the layers in RAM.
    if let Some(saved) = held.memory {
        vm.memory = saved.stack;
    }
    Ok(Saved { written_bytes: folder.written_bytes() - before, seal })
}
