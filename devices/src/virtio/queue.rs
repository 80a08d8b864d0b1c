//! A split virtqueue that hands out only well-formed requests, and only so many in a turn.

use std::sync::Arc;

use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::GuestAddress;

use super::{Buffers, Turn};
use crate::GuestRam;

/// An indirect table could hold 65,535 descriptors, but no chain may be longer than its queue
/// (virtio 1.2, 2.7.5.3.1). This is above every queue's size, and within `IOV_MAX`.
const MAX_DESCRIPTORS: usize = 512;

/// One descriptor chain. It goes back to its queue before [`super::Device::process`] returns.
pub struct Request {
    head: u16,
    /// What the driver sends.
    pub readable: Buffers,
    /// Room for the device's answer.
    pub writable: Buffers,
}

pub struct Queue {
    pub(super) ring: virtio_queue::Queue,
    ram: Arc<GuestRam>,
    /// How many more chains this turn may take, so that a busy driver cannot hold off a pause.
    budget: u16,
    used_in_turn: bool,
    pub(super) completed: u64,
    pub(crate) malformed: u64,
}

impl Queue {
    pub(super) fn new(ring: virtio_queue::Queue, ram: Arc<GuestRam>) -> Self {
        Self { ring, ram, budget: 0, used_in_turn: false, completed: 0, malformed: 0 }
    }

    /// Takes the next request. After `None`, the device is sure of another turn if there is more.
    pub fn pop(&mut self) -> Option<Request> {
        while self.budget > 0 {
            let chain = self.next_chain()?;
            self.budget -= 1;
            let head = chain.head_index();
            match self.parse(chain) {
                Some(request) => return Some(request),
                None => {
                    self.malformed += 1;
                    self.add_used(head, 0);
                }
            }
        }
        None
    }

    /// Returns the request that was taken last to the available ring.
    pub fn put_back(&mut self, _request: Request) {
        self.ring.go_to_previous_position();
    }

    /// Gives a request back to the driver, with `written` bytes in its writable part.
    pub fn complete(&mut self, request: Request, written: usize) {
        self.completed += 1;
        // virtio-queue ends a chain before its lengths overflow 32 bits.
        self.add_used(request.head, written as u32);
    }

    /// Gives back, unanswered, a request that makes no sense to the device.
    pub fn reject(&mut self, request: Request) {
        self.malformed += 1;
        self.add_used(request.head, 0);
    }

    /// Whether an available chain starts at `address`. If none does, the driver has been asked to
    /// kick for its next chain, which with `EVENT_IDX` it otherwise does only for an empty ring.
    pub fn offers(&mut self, address: GuestAddress) -> bool {
        let position = self.ring.next_avail();
        let found = (0..=self.ring.size())
            .map_while(|_| self.next_chain())
            .any(|mut chain| chain.next().is_some_and(|first| first.addr() == address));
        self.ring.set_next_avail(position);
        found
    }

    /// Lets the queue be used, if its rings lie in RAM.
    pub(super) fn enable(&mut self) -> bool {
        self.ring.set_ready(true);
        let valid = self.ring.is_valid(&*self.ram);
        self.ring.set_ready(valid);
        valid
    }

    pub(super) fn begin_turn(&mut self) {
        self.budget = self.ring.max_size();
        self.used_in_turn = false;
    }

    pub(super) fn turn(&self) -> Turn {
        if self.budget == 0 { Turn::Again } else { Turn::Done }
    }

    /// Whether the driver wants an interrupt for what this turn completed.
    pub(super) fn needs_interrupt(&mut self) -> bool {
        self.used_in_turn && self.ring.needs_notification(&*self.ram).unwrap_or(true)
    }

    fn next_chain(&mut self) -> Option<DescriptorChain<Arc<GuestRam>>> {
        if !self.ring.ready() {
            return None;
        }
        // The driver may add a chain before it sees the request for a kick, so look once more.
        for _ in 0..2 {
            let Ok(mut available) = self.ring.iter(self.ram.clone()) else {
                self.malformed += 1;
                return None;
            };
            if let Some(chain) = available.next() {
                return Some(chain);
            }
            if !self.ring.enable_notification(&*self.ram).ok()? {
                break;
            }
        }
        None
    }

    fn parse(&self, chain: DescriptorChain<Arc<GuestRam>>) -> Option<Request> {
        let mut request = Request {
            head: chain.head_index(),
            readable: Buffers::new(self.ram.clone()),
            writable: Buffers::new(self.ram.clone()),
        };
        for descriptor in chain.take(MAX_DESCRIPTORS) {
            let part = match descriptor.is_write_only() {
                true => &mut request.writable,
                false if request.writable.is_empty() => &mut request.readable,
                false => return None,
            };
            part.push(descriptor.addr(), descriptor.len() as usize)?;
            if !descriptor.has_next() {
                return Some(request);
            }
        }
        // The iterator ends without a word at a loop or a bad link.
        None
    }

    fn add_used(&mut self, head: u16, written: u32) {
        // This fails only for a head outside the table, which names nothing to give back.
        self.used_in_turn |= self.ring.add_used(&*self.ram, head, written).is_ok();
    }
}
