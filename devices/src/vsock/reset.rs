//! Telling a restored guest that its connections are gone (virtio 1.2, 5.10.6.7).
//!
//! Linux resets every connected socket when it gets to the event, in a work item that is not ordered
//! with the one for packets. A connection made before then would be reset too, so packets are held
//! until the driver hands the event's buffer back, which it does after it has acted.

use vm_memory::GuestAddress;

use crate::virtio::Queue;

const EVENT_TRANSPORT_RESET: [u8; 4] = 0u32.to_le_bytes();

#[derive(Clone, Copy, PartialEq)]
pub enum TransportReset {
    Settled,
    /// The event waits for a buffer.
    Due,
    /// The event is in the buffer at this address.
    Sent(GuestAddress),
}

impl TransportReset {
    pub fn advance(&mut self, events: &mut Queue) {
        while *self == Self::Due
            && let Some(mut request) = events.pop()
        {
            if request.writable.len() < EVENT_TRANSPORT_RESET.len() {
                events.reject(request);
                continue;
            }
            *self = Self::Sent(request.writable.ranges()[0].0);
            let written = request.writable.put(&EVENT_TRANSPORT_RESET);
            events.complete(request, written);
        }
        if let Self::Sent(buffer) = *self
            && events.offers(buffer)
        {
            *self = Self::Settled;
        }
    }
}
