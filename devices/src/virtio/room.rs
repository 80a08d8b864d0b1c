//! Writable chains that are joined, for a message whose length is known only once it is written.
//!
//! What a message leaves is kept for the next, so that each chain is parsed once. To the driver and
//! in a saved state, those chains are still in the available ring.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::sync::Arc;

use virtio_queue::QueueT;

use super::queue::walk;
use super::{Buffers, Queue};
use crate::GuestRam;

pub(super) struct Room {
    /// The head and length of each chain. A malformed one has no length.
    chains: VecDeque<(u16, usize)>,
    buffers: Buffers,
}

impl Room {
    pub fn new(ram: Arc<GuestRam>) -> Self {
        Self { chains: VecDeque::new(), buffers: Buffers::new(ram) }
    }

    pub fn chain_count(&self) -> u16 {
        self.chains.len() as u16
    }
}

impl Queue {
    /// Joins chains until they hold `wanted` bytes or are all that the ring can have, and says
    /// whether they do. One of less than `least` bytes is malformed. After `false`, the device is sure
    /// of another turn if there is more. A queue that is used so is never popped.
    pub fn gather(&mut self, least: usize, wanted: usize) -> bool {
        while self.room.buffers.len() < wanted && self.room.chain_count() < self.ring.size() {
            let Some(chain) = self.take_chain() else { return false };
            let head = chain.head_index();
            let buffers = &mut self.room.buffers;
            let before = buffers.len();
            let walked = walk(chain, |descriptor| {
                descriptor.is_write_only().then_some(())?;
                buffers.push(descriptor.addr(), descriptor.len() as usize)
            });
            if walked.is_none() || buffers.len() - before < least {
                buffers.truncate(before);
                self.malformed += 1;
            }
            self.room.chains.push_back((head, buffers.len() - before));
            self.return_malformed();
        }
        true
    }

    /// Has `write` put a message in what was gathered, and gives back the chains that it reached.
    /// `write` returns the message's length, and can ask how many chains a length takes.
    pub fn fill_gathered(
        &mut self,
        write: impl FnOnce(&mut [IoSliceMut], &dyn Fn(usize) -> usize) -> Option<usize>,
    ) -> Option<usize> {
        let Room { chains, buffers } = &mut self.room;
        let chains_for = |length| reached(chains, length).filter(|(_, bytes)| *bytes > 0).count();
        let length = buffers.fill_with(|room| write(room, &chains_for))?;
        let count = reached(chains, length).count();
        let mut taken = 0;
        // The driver takes a message's chains to follow each other, so the malformed go first.
        let mut used: Vec<_> = chains.drain(..count).collect();
        used.sort_by_key(|(_, bytes)| *bytes > 0);
        for (head, bytes) in used {
            self.add_used(head, bytes.min(length - taken) as u32);
            taken += bytes;
        }
        self.room.buffers.skip(taken);
        self.completed += 1;
        self.publish_used();
        self.return_malformed();
        Some(length)
    }

    /// Those behind a good chain wait their turn, so that what is held is one run of the ring.
    fn return_malformed(&mut self) {
        while let Some(&(head, 0)) = self.room.chains.front() {
            self.room.chains.pop_front();
            self.give_back(head, 0);
        }
    }
}

/// The chains up to the one in which `length` bytes end.
fn reached(chains: &VecDeque<(u16, usize)>, mut length: usize) -> impl Iterator<Item = &(u16, usize)> {
    chains.iter().take_while(move |(_, bytes)| {
        let is_reached = length > 0;
        length = length.saturating_sub(*bytes);
        is_reached
    })
}
