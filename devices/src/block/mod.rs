//! The virtio block device (virtio 1.2, 5.2).

#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use ramet_protocol::net::RateLimits;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use crate::Error;
use crate::throttle::{Bucket, Timer};
use crate::virtio::{Buffers, Device, Queue, Request, Turn};

const SECTOR_BYTES: u64 = 512;
const SECTORS_PER_BLOCK: u16 = 8;
const QUEUE_SIZE: u16 = 256;
/// A request's header and status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
/// 2 GiB: Linux keeps a request's length in 32 bits.
const MAX_DISCARD_SECTORS: u32 = 1 << 22;
/// A turn ends after this much data, so that a pause and the guest's interrupt come soon.
const TURN_BYTES: u64 = 4 << 20;
/// How often a request is tried again while the host's disk is full.
const SPACE_RETRY: Duration = Duration::from_millis(250);
const SERIAL_NUMBER: &[u8; VIRTIO_BLK_ID_BYTES as usize] = b"ramet-disk\0\0\0\0\0\0\0\0\0\0";

/// What holds a disk's bytes.
///
/// Each call covers a whole request, which is not empty, is aligned to 512 bytes and lies within
/// `size`. Buffers point straight at guest RAM. [`ErrorKind::WouldBlock`] means "not yet": the
/// request stays in its ring, and is tried again from the start after [`crate::virtio::Mmio::kick`].
/// So does one that finds the host's disk or quota full, and the device itself tries it again.
/// Any other error reaches the guest as an I/O error.
pub trait Storage: Send + 'static {
    /// In bytes. It only grows, and only inside [`crate::virtio::Mmio::reconfigure`].
    fn size(&self) -> u64;
    fn read(&mut self, offset: u64, buffers: &mut [IoSliceMut]) -> io::Result<()>;
    fn write(&mut self, offset: u64, buffers: &mut [IoSlice]) -> io::Result<()>;
    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()>;
    /// Makes every earlier write durable.
    fn flush(&mut self) -> io::Result<()>;
}

pub struct Block<S: Storage> {
    storage: S,
    read_bytes: u64,
    written_bytes: u64,
    discarded_bytes: u64,
    flushes: u64,
    failures: u64,
    waits_for_space: bool,
    bytes: Bucket,
    operations: Bucket,
    timer: Timer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlockState {
    /// The capacity that the guest was told.
    sectors: u64,
}

/// A request, taken apart.
struct Command {
    kind: u32,
    sector: u64,
    status: Buffers,
}

impl Command {
    /// Leaves only the data in `request`.
    fn parse(request: &mut Request) -> Option<Self> {
        let kind = u32::from_le_bytes(request.readable.take()?);
        let [_, _, _, _, sector @ ..] = request.readable.take::<12>()?;
        let status = request.writable.split_off(request.writable.len().checked_sub(1)?)?;
        Some(Self { kind, sector: u64::from_le_bytes(sector), status })
    }
}

impl<S: Storage> Block<S> {
    pub fn new(storage: S) -> Result<Self, Error> {
        Ok(Self {
            storage,
            read_bytes: 0,
            written_bytes: 0,
            discarded_bytes: 0,
            flushes: 0,
            failures: 0,
            waits_for_space: false,
            bytes: Bucket::default(),
            operations: Bucket::default(),
            timer: Timer::new()?,
        })
    }

    /// This must be followed by a kick.
    pub fn limit(&mut self, limits: &RateLimits) {
        self.bytes.set_rate(limits.disk_bytes_per_second.0);
        self.operations.set_rate(limits.disk_operations_per_second);
    }

    pub fn storage(&mut self) -> &mut S {
        &mut self.storage
    }

    fn sectors(&self) -> u64 {
        self.storage.size() / SECTOR_BYTES
    }

    /// Returns how many bytes of data it wrote to the request.
    fn execute(&mut self, command: &Command, request: &mut Request, features: u64) -> io::Result<usize> {
        let Request { readable, writable, .. } = request;
        match command.kind {
            VIRTIO_BLK_T_IN => {
                let offset = self.locate(command.sector, writable.len() as u64)?;
                writable.write_with(|buffers| self.storage.read(offset, buffers))?;
                self.read_bytes += writable.len() as u64;
                return Ok(writable.len());
            }
            VIRTIO_BLK_T_OUT => {
                let offset = self.locate(command.sector, readable.len() as u64)?;
                readable.read_with(|buffers| self.storage.write(offset, buffers))?;
                // A driver that cannot flush takes a completed write to be durable (5.2.6.2).
                if features & 1 << VIRTIO_BLK_F_FLUSH == 0 {
                    self.flush()?;
                }
                self.written_bytes += readable.len() as u64;
            }
            VIRTIO_BLK_T_FLUSH => self.flush()?,
            VIRTIO_BLK_T_DISCARD => self.discard(readable)?,
            VIRTIO_BLK_T_GET_ID => return Ok(writable.put(SERIAL_NUMBER)),
            _ => return Err(ErrorKind::Unsupported.into()),
        }
        Ok(0)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.storage.flush()?;
        self.flushes += 1;
        Ok(())
    }

    fn discard(&mut self, range: &mut Buffers) -> io::Result<()> {
        let (Some(sector), Some(sectors), Some(flags), true) =
            (range.take(), range.take(), range.take(), range.is_empty())
        else {
            return Err(ErrorKind::InvalidInput.into());
        };
        if u32::from_le_bytes(flags) != 0 {
            return Err(ErrorKind::Unsupported.into());
        }
        let length = u64::from(u32::from_le_bytes(sectors)) * SECTOR_BYTES;
        self.storage.discard(self.locate(u64::from_le_bytes(sector), length)?, length)?;
        self.discarded_bytes = self.discarded_bytes.wrapping_add(length);
        Ok(())
    }

    /// The offset of `sector`, if `length` bytes from there are whole sectors of the disk.
    fn locate(&self, sector: u64, length: u64) -> io::Result<u64> {
        let fits = sector.checked_add(length / SECTOR_BYTES).is_some_and(|end| end <= self.sectors());
        if length == 0 || !length.is_multiple_of(SECTOR_BYTES) || !fits {
            return Err(ErrorKind::InvalidInput.into());
        }
        Ok(sector * SECTOR_BYTES)
    }
}

impl<S: Storage> Device for Block<S> {
    type State = BlockState;

    const NAME: &'static str = "block";
    const ID: u32 = VIRTIO_ID_BLOCK;
    const FEATURES: u64 = 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_FLUSH
        | 1 << VIRTIO_BLK_F_TOPOLOGY
        | 1 << VIRTIO_BLK_F_DISCARD;
    const QUEUE_SIZES: &'static [u16] = &[QUEUE_SIZE];

    fn config(&self) -> Vec<u8> {
        type Config = virtio_blk_config;
        let mut config = vec![0; size_of::<Config>()];
        let mut set = |at: usize, bytes: &[u8]| config[at..at + bytes.len()].copy_from_slice(bytes);
        set(offset_of!(Config, capacity), &self.sectors().to_le_bytes());
        set(offset_of!(Config, seg_max), &MAX_SEGMENTS.to_le_bytes());
        set(offset_of!(Config, blk_size), &(SECTOR_BYTES as u32).to_le_bytes());
        set(offset_of!(Config, physical_block_exp), &[SECTORS_PER_BLOCK.ilog2() as u8]);
        set(offset_of!(Config, min_io_size), &SECTORS_PER_BLOCK.to_le_bytes());
        set(offset_of!(Config, max_discard_sectors), &MAX_DISCARD_SECTORS.to_le_bytes());
        set(offset_of!(Config, max_discard_seg), &1u32.to_le_bytes());
        set(offset_of!(Config, discard_sector_alignment), &u32::from(SECTORS_PER_BLOCK).to_le_bytes());
        config
    }

    fn timer_event(&self) -> Option<RawFd> {
        Some(self.timer.event())
    }

    fn process(&mut self, queues: &mut [Queue], features: u64) -> Turn {
        let queue = &mut queues[0];
        let mut moved = 0;
        let now = Instant::now();
        self.waits_for_space = false;
        while let Some(mut request) = queue.pop() {
            if let Some(wait) = self.bytes.wait(now).max(self.operations.wait(now)) {
                queue.put_back(request);
                self.timer.wake_after(wait);
                return Turn::Done;
            }
            let Some(mut command) = Command::parse(&mut request) else {
                queue.reject(request);
                continue;
            };
            // A flush is slow, so it gets a turn to itself: no finished request waits for it.
            let is_flush = command.kind == VIRTIO_BLK_T_FLUSH;
            if is_flush && moved > 0 {
                queue.put_back(request);
                return Turn::Again;
            }
            let length = (request.readable.len() + request.writable.len()) as u64;
            moved += length;
            let (status, written) = match self.execute(&command, &mut request, features) {
                Ok(written) => (VIRTIO_BLK_S_OK, written),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queue.put_back(request);
                    return Turn::Done;
                }
                // An error would make the guest's file system read-only for good.
                Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                    queue.put_back(request);
                    self.waits_for_space = true;
                    self.timer.set(SPACE_RETRY);
                    return Turn::Done;
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => (VIRTIO_BLK_S_UNSUPP, 0),
                Err(_) => (VIRTIO_BLK_S_IOERR, 0),
            };
            self.bytes.spend(length, now);
            self.operations.spend(1, now);
            self.failures += u64::from(status != VIRTIO_BLK_S_OK);
            command.status.put(&[status as u8]);
            queue.complete(request, written + 1);
            if is_flush || moved >= TURN_BYTES {
                return Turn::Again;
            }
        }
        Turn::Done
    }

    fn reset(&mut self) {
        self.waits_for_space = false;
    }

    fn save(&self) -> BlockState {
        BlockState { sectors: self.sectors() }
    }

    fn load(&mut self, state: &BlockState) -> Result<(), String> {
        if state.sectors != self.sectors() {
            return Err(format!(
                "the guest knows a disk of {} sectors, not {}",
                state.sectors,
                self.sectors()
            ));
        }
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("readBytes", self.read_bytes),
            ("writtenBytes", self.written_bytes),
            ("discardedBytes", self.discarded_bytes),
            ("flushes", self.flushes),
            ("failures", self.failures),
            ("waitsForSpace", self.waits_for_space.into()),
            ("throttled", self.timer.waits),
        ]
    }
}
