//! The layered disk behind the block device.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ramet_devices::block::Storage;
use ramet_snapshot::disk::Disk;

use super::board::LauncherSignal;

pub struct LayeredDisk {
    pub disk: Disk,
    /// Whether the VM's folder durably names the present top, and all below it.
    pub settled: Arc<AtomicBool>,
    pub attention: LauncherSignal,
}

impl Storage for LayeredDisk {
    fn size(&self) -> u64 {
        self.disk.size()
    }

    fn read(&mut self, offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        self.disk.read(offset, buffers)
    }

    fn write(&mut self, offset: u64, buffers: &mut [IoSlice<'_>]) -> io::Result<()> {
        self.disk.write(offset, buffers)
    }

    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.disk.discard(offset, length)
    }

    /// Waiting here for the launcher would deadlock with a seal, so the request stays in its queue.
    fn flush(&mut self) -> io::Result<()> {
        if self.settled.load(Ordering::Acquire) {
            return self.disk.flush();
        }
        self.attention.call();
        Err(io::ErrorKind::WouldBlock.into())
    }
}
