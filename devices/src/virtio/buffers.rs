//! A request's guest memory, as one run of bytes.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::slice;
use std::sync::Arc;

use vm_memory::bitmap::{Bitmap, RefSlice};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::GuestRam;

type RamSlice<'a> = VolatileSlice<'a, RefSlice<'a, vm_memory::bitmap::AtomicBitmap>>;

/// Enough for a network frame in single pages, without growing.
const USUAL_RANGES: usize = 20;

/// Ranges of guest RAM, each checked to exist. How the driver cut them up carries no meaning
/// (virtio 1.2, 2.7.4), so a device takes bytes off either end.
#[derive(Clone)]
pub struct Buffers {
    ram: Arc<GuestRam>,
    ranges: Vec<(GuestAddress, usize)>,
    length: usize,
}

impl Buffers {
    pub(super) fn new(ram: Arc<GuestRam>) -> Self {
        Self { ram, ranges: Vec::new(), length: 0 }
    }

    /// Appends a range, unless part of it is not RAM.
    pub(super) fn push(&mut self, address: GuestAddress, length: usize) -> Option<()> {
        if length > 0 {
            self.ram.check_range(address, length).then_some(())?;
            if self.ranges.is_empty() {
                self.ranges.reserve(USUAL_RANGES);
            }
            self.ranges.push((address, length));
            self.length += length;
        }
        Some(())
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn ranges(&self) -> &[(GuestAddress, usize)] {
        &self.ranges
    }

    /// Keeps at most the first `length` bytes.
    pub fn truncate(&mut self, length: usize) {
        while self.length > length
            && let Some((address, last)) = self.ranges.pop()
        {
            let cut = last.min(self.length - length);
            self.length -= cut;
            if cut < last {
                self.ranges.push((address, last - cut));
            }
        }
    }

    /// Adds the ranges of `other` at the end.
    pub fn append(&mut self, other: &Self) {
        self.ranges.extend(&other.ranges);
        self.length += other.length;
    }

    /// Forgets at most the first `count` bytes.
    pub(super) fn skip(&mut self, mut count: usize) {
        self.length = self.length.saturating_sub(count);
        self.ranges.retain_mut(|(address, length)| {
            let cut = count.min(*length);
            (address.0, *length, count) = (address.0 + cut as u64, *length - cut, count - cut);
            *length > 0
        });
    }

    /// Keeps the first `at` bytes and returns the rest, if there are as many.
    pub fn split_off(&mut self, at: usize) -> Option<Self> {
        let mut rest = Self::new(self.ram.clone());
        rest.length = self.length.checked_sub(at)?;
        let mut skip = at;
        for &(address, length) in &self.ranges {
            if skip < length {
                rest.ranges.push((GuestAddress(address.0 + skip as u64), length - skip));
            }
            skip = skip.saturating_sub(length);
        }
        self.truncate(at);
        Some(rest)
    }

    /// Removes the first `N` bytes and returns a copy, which the guest can no longer change.
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let rest = self.split_off(N)?;
        let mut bytes = [0; N];
        let mut done = 0;
        for slice in self.slices() {
            done += slice.copy_to(&mut bytes[done..]);
        }
        *self = rest;
        Some(bytes)
    }

    /// Writes as much of `bytes` as fits, at the start, and says how much that was.
    pub fn put(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        for slice in self.slices() {
            // This marks the pages, after it has copied.
            slice.copy_from(rest);
            rest = &rest[slice.len().min(rest.len())..];
        }
        bytes.len() - rest.len()
    }

    /// Lends the memory as the source of a vectored write.
    pub fn read_with<R>(&self, read: impl FnOnce(&mut [IoSlice]) -> R) -> R {
        let lend = |slice: RamSlice| {
            // SAFETY: the range lies in a mapping that `self.ram` keeps alive, and the borrow ends
            // with `read`. A guest that breaks the protocol can change the bytes meanwhile. They are
            // payload, which is copied and never interpreted, so that spoils only its own data.
            IoSlice::new(unsafe { slice::from_raw_parts(slice.ptr_guard().as_ptr(), slice.len()) })
        };
        read(&mut self.all_slices().into_iter().map(lend).collect::<Vec<_>>())
    }

    /// Lends the memory as the target of a vectored read. Afterwards all of it is marked dirty,
    /// since a read that fails may still have written a part.
    pub fn write_with<R>(&mut self, write: impl FnOnce(&mut [IoSliceMut]) -> R) -> R {
        let length = self.length;
        self.lend_mut(|buffers| (write(buffers), length))
    }

    /// The same, for a `write` that says how much of the start it has changed, if any.
    pub fn fill_with(&mut self, write: impl FnOnce(&mut [IoSliceMut]) -> Option<usize>) -> Option<usize> {
        self.lend_mut(|buffers| write(buffers).map_or((None, 0), |written| (Some(written), written)))
    }

    /// `write` also returns how much to mark.
    fn lend_mut<R>(&mut self, write: impl FnOnce(&mut [IoSliceMut]) -> (R, usize)) -> R {
        let lend = |slice: &RamSlice| {
            // SAFETY: as in `read_with`. The same holds for ranges that the guest made overlap.
            IoSliceMut::new(unsafe { slice::from_raw_parts_mut(slice.ptr_guard_mut().as_ptr(), slice.len()) })
        };
        let slices = self.all_slices();
        let (result, mut unmarked) = write(&mut slices.iter().map(lend).collect::<Vec<_>>());
        for slice in &slices {
            let count = slice.len().min(unmarked);
            if count > 0 {
                slice.bitmap().mark_dirty(0, count);
                unmarked -= count;
            }
        }
        result
    }

    fn all_slices(&self) -> Vec<RamSlice<'_>> {
        let mut slices = Vec::with_capacity(self.ranges.len());
        self.slices().for_each(|slice| slices.push(slice));
        slices
    }

    fn slices(&self) -> impl Iterator<Item = RamSlice<'_>> {
        // `push` checked each range, so `flatten` drops no error.
        self.ranges.iter().flat_map(|&(address, length)| self.ram.get_slices(address, length).flatten())
    }
}
