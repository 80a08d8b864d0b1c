//! Requests for the block device, and a disk that checks what it is asked.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use ramet_fuzz_kit::Input;
use virtio_bindings::virtio_blk::*;

use super::{LARGE, Subject};
use crate::block::{Block, Storage};
use crate::virtio::fake::{Driver, Part, WRITE};

const SECTORS: u64 = 1 << 15;
const BROKEN_SECTOR: u64 = 13;
const BUSY_SECTOR: u64 = 14;

/// It holds the device to the contract of [`Storage`], and keeps nothing.
pub struct Disk;

impl Disk {
    fn access(&self, offset: u64, length: u64) -> io::Result<()> {
        let is_within = offset.checked_add(length).is_some_and(|end| end <= self.size());
        assert!(is_within && length > 0 && (offset | length).is_multiple_of(512), "{length} at {offset}");
        match offset / 512 {
            BROKEN_SECTOR => Err(ErrorKind::Other.into()),
            BUSY_SECTOR => Err(ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        }
    }
}

impl Storage for Disk {
    fn size(&self) -> u64 {
        SECTORS * 512
    }

    fn read(&mut self, offset: u64, buffers: &mut [IoSliceMut]) -> io::Result<()> {
        buffers.iter_mut().filter_map(|buffer| buffer.last_mut()).for_each(|byte| *byte = 7);
        self.access(offset, buffers.iter().map(|buffer| buffer.len() as u64).sum())
    }

    fn write(&mut self, offset: u64, buffers: &mut [IoSlice]) -> io::Result<()> {
        self.access(offset, buffers.iter().map(|buffer| buffer.len() as u64).sum())
    }

    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.access(offset, length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Subject for Block<Disk> {
    type Host = ();
    const QUEUE: usize = 0;

    fn make() -> (Self, ()) {
        (Self::new(Disk).unwrap(), ())
    }

    fn request(driver: &mut Driver<Self>, _: usize, input: &mut Input) -> Vec<Part> {
        let kinds = [
            VIRTIO_BLK_T_IN,
            VIRTIO_BLK_T_OUT,
            VIRTIO_BLK_T_FLUSH,
            VIRTIO_BLK_T_DISCARD,
            VIRTIO_BLK_T_GET_ID,
        ];
        let kind = input.pick(&kinds);
        let sector = input.number();
        let header = driver.data([input.usually(kind.into()), sector].map(u64::to_le_bytes).as_flattened());
        let data = match kind {
            VIRTIO_BLK_T_DISCARD => {
                driver.data([sector, input.number()].map(u64::to_le_bytes).as_flattened())
            }
            VIRTIO_BLK_T_OUT => (LARGE, input.pick(&[512, 8192, 1 << 20]), 0),
            _ if input.flag() => (LARGE, input.pick(&[8192, 1 << 20]), WRITE),
            _ => driver.room(512),
        };
        vec![header, data, driver.room(1)]
    }
}
