//! The virtio balloon (virtio 1.2, 5.5), for free page reporting alone: it is never inflated.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestAddress;

use crate::virtio::{Device, Queue, Turn};

const F_REPORTING: u64 = 1 << 5;
const PAGE_BYTES: u64 = 4096;
/// Linux numbers only the queues that it uses, so this one follows inflate and deflate.
const REPORTING_QUEUE: usize = 2;

pub struct Balloon {
    release: Box<dyn FnMut(GuestAddress, u64) + Send>,
    released_bytes: u64,
}

/// Empty by design: a reported page is the guest's again as soon as its request is complete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonState {}

impl Balloon {
    /// `release` gets the start and length of whole pages of RAM whose content the guest no longer
    /// needs. The guest leaves them alone until it returns. The device neither writes nor marks them.
    pub fn new(release: Box<dyn FnMut(GuestAddress, u64) + Send>) -> Self {
        Self { release, released_bytes: 0 }
    }
}

impl Device for Balloon {
    type State = BalloonState;

    const NAME: &'static str = "balloon";
    const ID: u32 = VIRTIO_ID_BALLOON;
    const FEATURES: u64 = F_REPORTING;
    // Linux needs room for a report of 32 ranges, without indirect descriptors.
    const QUEUE_SIZES: &'static [u16] = &[16, 16, 32];

    fn config(&self) -> Vec<u8> {
        // The target and actual sizes, and two fields of features that are not offered.
        vec![0; 16]
    }

    fn process(&mut self, queues: &mut [Queue], _: u64) -> Turn {
        for queue in &mut queues[..REPORTING_QUEUE] {
            while let Some(request) = queue.pop() {
                queue.complete(request, 0);
            }
        }
        let queue = &mut queues[REPORTING_QUEUE];
        let Some(request) = queue.pop() else { return Turn::Done };
        let ranges = || request.writable.ranges().iter().map(|&(start, length)| (start, length as u64));
        let whole_pages = ranges().all(|(start, length)| (start.0 | length).is_multiple_of(PAGE_BYTES));
        if whole_pages && request.readable.is_empty() {
            ranges().for_each(|(start, length)| (self.release)(start, length));
            self.released_bytes += request.writable.len() as u64;
            queue.complete(request, 0);
        } else {
            queue.reject(request);
        }
        // One report can cover 128 MiB, which is work enough for a turn.
        Turn::Again
    }

    fn reset(&mut self) {}

    fn save(&self) -> BalloonState {
        BalloonState {}
    }

    fn load(&mut self, _: &BalloonState) -> Result<(), String> {
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![("releasedBytes", self.released_bytes)]
    }
}
