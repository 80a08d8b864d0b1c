//! Recording the pages that a resumed guest touches, and reading them ahead at its next resume.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ramet_snapshot::memory::{Kind, PageMap};
use ramet_snapshot::{Context, Layer, Runs, SavedMemory, Stack};
use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::vm::Vm;
use super::warn;
use crate::x86::boot::KERNEL_IMAGE;

/// Reading over a gap of this size (32 KiB) costs less than a second request.
const GAP_PAGES: u64 = 8;
const REQUEST_PAGES: u64 = 256;
/// Linux truncates read-ahead advice to the device's largest request, which may be this small.
const LEAST_REQUEST_PAGES: u64 = 32;
/// A page that the guest needs now waits behind no more than this (4 MiB).
const MAX_PAGES_IN_FLIGHT: u64 = 1024;
/// Longer than the kernel's image.
const LONG_RUN_PAGES: u64 = 8192;
/// 128 MiB.
const MAX_GUESSED_PAGES: u64 = 32_768;
const SAMPLES: usize = 8;

impl Vm {
    /// Does nothing unless the VM was restored, and this is the first call since.
    pub fn record_working_set(&mut self) {
        if self.schedule.working_set.take().is_some() {
            match self.touched().doing("record the working set") {
                Ok(pages) => self.working_set = pages,
                Err(error) => warn(error),
            }
        }
    }

    /// Looks only where the stack has data, so that the cost does not grow with the memory's size.
    fn touched(&self) -> io::Result<Runs> {
        let data = data_of(&self.memory).bridged(GAP_PAGES);
        PageMap::of(self.runner.pid())?.find(Kind::Touched, self.memory_address, &data)
    }
}

fn data_of(stack: &Stack) -> Runs {
    stack.pieces(stack.all()).filter(|(_, layer)| layer.is_some()).map(|(pages, _)| pages).collect()
}

/// Guesses the working set of a guest that has never been resumed: all of its memory, if that is small.
pub fn guess(saved: &SavedMemory) -> Option<Runs> {
    saved
        .working_set
        .is_empty()
        .then(|| data_of(&saved.stack))
        .filter(|data| data.count() <= MAX_GUESSED_PAGES)
}

/// Starts reading the working set into the page cache, unless it seems to be there.
pub fn read_ahead(saved: &SavedMemory) {
    let mut reads: Vec<(Arc<Layer>, Runs)> =
        saved.stack.layers().iter().map(|layer| (layer.clone(), Runs::default())).collect();
    // Until a resume has recorded a working set, read the kernel's image.
    let guess = saved.working_set.is_empty().then_some(KERNEL_IMAGE);
    for (piece, layer) in saved
        .working_set
        .iter()
        .chain(guess)
        .flat_map(|run| saved.stack.indexed_pieces(run.intersect(saved.stack.all())))
    {
        if let Some(index) = layer {
            reads[index].1.push(piece);
        }
    }
    reads.retain(|(layer, runs)| !seems_cached(layer, runs));
    if reads.is_empty() {
        return;
    }
    super::spawn("read-ahead", move || read_in(&reads)).unwrap_or_else(warn);
}

fn read_in(reads: &[(Arc<Layer>, Runs)]) {
    // The newest layers and the short runs first: they hold what the kernel and the agent need at once.
    let mut runs = Vec::new();
    for (layer, wanted) in reads.iter().rev() {
        runs.extend(wanted.bridged(GAP_PAGES).iter().map(|run| (layer.file(), run)));
    }
    runs.sort_by_key(|(_, run)| run.count() > LONG_RUN_PAGES);

    let mut in_flight = VecDeque::new();
    let mut pages_in_flight = 0;
    for (file, run) in runs {
        for request in run.split(REQUEST_PAGES) {
            for part in [request].into_iter().chain(request.split(LEAST_REQUEST_PAGES)) {
                let _ = fadvise(file, part.offset(), NonZeroU64::new(part.bytes()), Advice::WillNeed);
            }
            in_flight.push_back((file, request));
            pages_in_flight += request.count();
            while pages_in_flight > MAX_PAGES_IN_FLIGHT
                && let Some((file, oldest)) = in_flight.pop_front()
            {
                let _ = file.read_at(&mut [0], oldest.offset());
                pages_in_flight -= oldest.count();
            }
        }
    }
}

fn seems_cached(layer: &Layer, runs: &Runs) -> bool {
    let mut samples = runs.iter().step_by(runs.iter().count().div_ceil(SAMPLES).max(1));
    samples.all(|run| {
        preadv2(layer.file(), &mut [IoSliceMut::new(&mut [0])], run.offset(), ReadWriteFlags::NOWAIT)
            != Err(Errno::AGAIN)
    })
}
