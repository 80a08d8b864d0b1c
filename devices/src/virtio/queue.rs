//! A split virtqueue that hands out only well-formed requests, and only so many in a turn.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_queue::desc::split::Descriptor;
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::room::Room;
use super::{Buffers, Turn};
use crate::GuestRam;

/// An indirect table could hold 65,535 descriptors, but no chain may be longer than its queue
/// (virtio 1.2, 2.7.5.3.1). This is above every queue's size, and within `IOV_MAX`.
const MAX_DESCRIPTORS: usize = 512;
/// Both rings have flags and then an index before their entries (virtio 1.2, 2.7.6 and 2.7.8).
const INDEX_AT: u64 = 2;
const ENTRIES_AT: u64 = 4;

pub(super) type Chain = DescriptorChain<Arc<GuestRam>>;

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
    /// How many chains this turn has given back.
    used_in_turn: u16,
    pub(super) room: Room,
    pub(super) completed: u64,
    pub(crate) malformed: u64,
}

impl Queue {
    pub(super) fn new(ring: virtio_queue::Queue, ram: Arc<GuestRam>) -> Self {
        Self {
            ring,
            room: Room::new(ram.clone()),
            ram,
            budget: 0,
            used_in_turn: 0,
            completed: 0,
            malformed: 0,
        }
    }

    /// Takes the next request. After `None`, the device is sure of another turn if there is more.
    pub fn pop(&mut self) -> Option<Request> {
        loop {
            let chain = self.take_chain()?;
            let head = chain.head_index();
            match self.parse(chain) {
                Some(request) => return Some(request),
                None => {
                    self.malformed += 1;
                    self.give_back(head, 0);
                }
            }
        }
    }

    /// Takes the next request if it is well-formed and `accept` agrees. It skips no chain, so a run of
    /// these can be put back, last first.
    pub fn pop_if(&mut self, accept: impl FnOnce(&Request) -> bool) -> Option<Request> {
        let chain = self.take_chain()?;
        let request = self.parse(chain).filter(accept);
        if request.is_none() {
            self.ring.go_to_previous_position();
        }
        request
    }

    /// Returns the request that was taken last to the available ring.
    pub fn put_back(&mut self, _request: Request) {
        self.ring.go_to_previous_position();
    }

    /// Gives a request back to the driver, with `written` bytes in its writable part.
    pub fn complete(&mut self, request: Request, written: usize) {
        self.completed += 1;
        // virtio-queue ends a chain before its lengths overflow 32 bits.
        self.give_back(request.head, written as u32);
    }

    /// Gives back, unanswered, a request that makes no sense to the device.
    pub fn reject(&mut self, request: Request) {
        self.malformed += 1;
        self.give_back(request.head, 0);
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

    pub(super) fn disable(&mut self) {
        self.ring.set_next_avail(self.next_available());
        self.room = Room::new(self.ram.clone());
        self.ring.set_ready(false);
    }

    pub(super) fn reset(&mut self) {
        self.disable();
        self.ring.reset();
    }

    /// The position of the first chain that has not been used.
    pub(super) fn next_available(&self) -> u16 {
        self.ring.next_avail().wrapping_sub(self.room.chain_count())
    }

    pub(super) fn begin_turn(&mut self) {
        self.budget = self.ring.max_size();
        self.used_in_turn = 0;
    }

    pub(super) fn turn(&self) -> Turn {
        if self.budget == 0 { Turn::Again } else { Turn::Done }
    }

    /// Whether the driver wants an interrupt for what this turn completed (virtio 1.2, 2.7.7).
    pub(super) fn needs_interrupt(&self) -> bool {
        if self.used_in_turn == 0 || !self.ring.event_idx_enabled() {
            return self.used_in_turn > 0;
        }
        fence(Ordering::SeqCst);
        let used_event = GuestAddress(self.ring.avail_ring() + ENTRIES_AT + 2 * u64::from(self.ring.size()));
        let is_passed =
            |event: u16| self.ring.next_used().wrapping_sub(event).wrapping_sub(1) < self.used_in_turn;
        self.ram.load(used_event, Ordering::Relaxed).map_or(true, is_passed)
    }

    pub(super) fn take_chain(&mut self) -> Option<Chain> {
        let budget = self.budget.checked_sub(1)?;
        self.next_chain().inspect(|_| self.budget = budget)
    }

    fn next_chain(&mut self) -> Option<Chain> {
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

    fn parse(&self, chain: Chain) -> Option<Request> {
        let mut request = Request {
            head: chain.head_index(),
            readable: Buffers::new(self.ram.clone()),
            writable: Buffers::new(self.ram.clone()),
        };
        walk(chain, |descriptor| {
            let part = match descriptor.is_write_only() {
                true => &mut request.writable,
                false if request.writable.is_empty() => &mut request.readable,
                false => return None,
            };
            part.push(descriptor.addr(), descriptor.len() as usize)
        })?;
        Some(request)
    }

    pub(super) fn give_back(&mut self, head: u16, written: u32) {
        self.add_used(head, written);
        self.publish_used();
    }

    /// Written here because virtio-queue's `add_used` publishes each chain at once, and the chains of one
    /// frame must appear together.
    pub(super) fn add_used(&mut self, head: u16, written: u32) {
        let next = self.ring.next_used();
        let size = self.ring.size();
        let entry = GuestAddress(self.ring.used_ring() + ENTRIES_AT + 8 * u64::from(next % size));
        // A head outside the table names nothing to give back.
        if head < size && self.ram.write_obj([u32::from(head), written], entry).is_ok() {
            self.ring.set_next_used(next.wrapping_add(1));
            self.used_in_turn += 1;
        }
    }

    pub(super) fn publish_used(&self) {
        let index = GuestAddress(self.ring.used_ring() + INDEX_AT);
        // `enable` saw that the ring lies in RAM.
        let _ = self.ram.store(self.ring.next_used(), index, Ordering::Release);
    }
}

/// Visits each descriptor, and fails unless the chain comes to a proper end.
pub(super) fn walk(chain: Chain, mut visit: impl FnMut(&Descriptor) -> Option<()>) -> Option<()> {
    for descriptor in chain.take(MAX_DESCRIPTORS) {
        visit(&descriptor)?;
        if !descriptor.has_next() {
            return Some(());
        }
    }
    // The iterator stops without an error at a loop or a bad link.
    None
}
