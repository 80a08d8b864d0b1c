//! Growing a VM's disk, at a boot or under a running guest.

use std::os::fd::AsFd;

use ramet_protocol::limits::MAX_DISK;
use ramet_protocol::size::Size;
use ramet_snapshot::{Change, Folder, PAGE_SIZE, Stack};

use super::Launcher;
use super::vm::Vm;
use crate::orders::Order;
use crate::{Error, Result, lock};

impl Launcher {
    /// If only the recording fails, the disk stays grown, and the same request finishes the work.
    pub(super) fn grow_disk(&self, size: Size) -> Result<()> {
        let folder = &self.home.folder;
        self.with_vm(|vm| {
            let disk = vm.disk.as_ref().ok_or_else(|| Error::wrong_state("the VM has no disk to grow"))?;
            let pages = grown(disk, size)?.all().count();
            if pages > disk.all().count() {
                vm.grow_disk(folder, pages).inspect_err(|_| vm.prune(folder))?;
                lock(&self.status).disk_bytes = size.0;
            }
            vm.settle(folder).map_err(|error| error.during("record the disk's new size"))
        })
    }
}

impl Vm {
    fn grow_disk(&mut self, folder: &Folder, pages: u64) -> Result<()> {
        self.merge_if_deepest(folder)?;
        let top = folder.top(pages)?;
        let change: Change = self.runner.ask(&Order::GrowDisk { top: top.id, pages }, &[top.file.as_fd()])?;
        self.schedule.after_seal();
        self.follow_disk(&change, Some(top)).inspect_err(|_| self.abandon())?;
        self.disk = self.disk.as_ref().map(|disk| disk.grown(pages));
        Ok(())
    }
}

pub fn grown(disk: &Stack, size: Size) -> Result<Stack> {
    let least = Size(disk.all().bytes().max(PAGE_SIZE));
    if size < least {
        return Err(Error::bad_request(format_args!(
            "a disk cannot shrink: its size must be at least {least}, not {size}"
        )));
    }
    if !size.0.is_multiple_of(PAGE_SIZE) {
        return Err(Error::bad_request(format_args!("a disk's size is a multiple of 4 KiB, not {size}")));
    }
    check_size(size)?;
    Ok(disk.grown(size.0 / PAGE_SIZE))
}

pub fn check_size(size: Size) -> Result<()> {
    if size > MAX_DISK {
        return Err(Error::bad_request(format_args!("a disk has at most {MAX_DISK}, not {size}")));
    }
    Ok(())
}
