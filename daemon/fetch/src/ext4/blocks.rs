//! The image's file, and which of its blocks are in use.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use super::{BLOCK, GROUP_BLOCKS, groups};

const CHUNK_BYTES: u64 = 1 << 20;

/// A run of a file's blocks. It lies within one group, and so is never too long for the format.
#[derive(Clone, Copy)]
pub struct Extent {
    pub logical: u32,
    pub start: u32,
    pub count: u32,
}

/// Hands blocks out in order, and never twice, so a new block is all zeros.
pub struct Blocks {
    pub(super) file: File,
    /// A bit for each block.
    pub(super) used: Vec<u8>,
    pub(super) next: u32,
    buffer: Vec<u8>,
}

impl Blocks {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::create_new(path)?, used: Vec::new(), next: 0, buffer: Vec::new() })
    }

    /// Stores all that `content` gives, with holes for its blocks of zeros.
    pub fn store(&mut self, mut content: impl Read) -> io::Result<Vec<Extent>> {
        let mut extents = Vec::new();
        let mut logical = 0;
        let mut buffer = std::mem::take(&mut self.buffer);
        loop {
            buffer.clear();
            if (&mut content).take(CHUNK_BYTES).read_to_end(&mut buffer)? == 0 {
                self.buffer = buffer;
                return Ok(extents);
            }
            buffer.resize(buffer.len().next_multiple_of(BLOCK), 0);
            let holes: Vec<bool> = buffer.chunks(BLOCK).map(|block| block == [0; BLOCK]).collect();
            let mut rest = &buffer[..];
            for run in holes.chunk_by(|a, b| a == b) {
                let mut bytes;
                (bytes, rest) = rest.split_at(run.len() * BLOCK);
                if !run[0] {
                    for extent in self.allocate(logical, run.len() as u32) {
                        let part;
                        (part, bytes) = bytes.split_at(extent.count as usize * BLOCK);
                        self.write(extent.start, part)?;
                        append(&mut extents, extent);
                    }
                }
                logical += run.len() as u32;
            }
        }
    }

    /// Allocates `wanted` blocks, in as many extents as that takes.
    pub(super) fn allocate(&mut self, mut logical: u32, mut wanted: u32) -> Vec<Extent> {
        let mut extents = Vec::new();
        while wanted > 0 {
            let count = wanted.min(self.room());
            extents.push(Extent { logical, start: self.allocate_run(count), count });
            logical += count;
            wanted -= count;
        }
        extents
    }

    /// Allocates `count` contiguous blocks, which must fit in one group.
    pub(super) fn allocate_run(&mut self, count: u32) -> u32 {
        while self.room() < count {
            self.next = (self.next + 1).next_multiple_of(GROUP_BLOCKS);
        }
        self.next += count;
        self.mark(self.next - count..self.next, true);
        self.next - count
    }

    /// Steps over the head of a group, and says how much of the group is left.
    fn room(&mut self) -> u32 {
        let group = self.next / GROUP_BLOCKS;
        self.next = self.next.max(groups::head(group).end);
        (group + 1) * GROUP_BLOCKS - self.next
    }

    pub(super) fn free(&mut self, extent: &Extent) {
        self.mark(extent.start..extent.start + extent.count, false);
        // Where the host cannot do this, the image only takes more room.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file, flags, offset(extent.start), offset(extent.count));
    }

    pub(super) fn mark(&mut self, blocks: Range<u32>, is_used: bool) {
        self.used.resize(self.used.len().max(blocks.end.div_ceil(8) as usize), 0);
        for block in blocks {
            let byte = &mut self.used[block as usize / 8];
            *byte = *byte & !(1 << (block % 8)) | u8::from(is_used) << (block % 8);
        }
    }

    pub(super) fn write(&self, block: u32, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset(block))
    }

    /// Writes at most a block, to a new one.
    pub(super) fn add(&mut self, bytes: &[u8]) -> io::Result<u32> {
        let block = self.allocate_run(1);
        self.write(block, bytes).map(|()| block)
    }

    pub(super) fn data_ranges(&self) -> io::Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        let mut end = 0;
        loop {
            let start = match seek(&self.file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(ranges),
                start => start?,
            };
            end = seek(&self.file, SeekFrom::Hole(start))?;
            ranges.push(start..end);
        }
    }
}

pub(super) fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

fn append(extents: &mut Vec<Extent>, next: Extent) {
    match extents.last_mut() {
        Some(last)
            if (last.logical + last.count, last.start + last.count) == (next.logical, next.start)
                && last.start / GROUP_BLOCKS == next.start / GROUP_BLOCKS =>
        {
            last.count += next.count;
        }
        _ => extents.push(next),
    }
}
