//! Several of the guest's receive buffers, filled by one read.
//!
//! Linux offers buffers of under 4 KiB, and each takes one packet with its own header.

use super::packet::{HEADER_BYTES, Header};
use crate::virtio::{Buffers, Queue, Request};

/// The largest payload that Linux takes.
const MAX_PAYLOAD_BYTES: usize = 64 << 10;
/// Half of the queue. With the first buffer's ranges, this stays within `IOV_MAX`.
const MAX_BUFFERS: usize = 128;

pub struct Batch {
    /// Each with only its header's place left, and the size of its part of `room`.
    requests: Vec<(Request, usize)>,
    /// The places for the payloads, joined. It is never empty.
    pub room: Buffers,
}

impl Batch {
    /// Starts with the next buffer that has room for a payload.
    pub fn start(queue: &mut Queue) -> Option<Self> {
        loop {
            let mut request = queue.pop()?;
            match split_payload(&mut request) {
                Some(room) => return Some(Self { requests: vec![(request, room.len())], room }),
                None => queue.reject(request),
            }
        }
    }

    /// Adds buffers until there is room for `wanted` bytes, as far as the guest has offered any.
    pub fn grow(&mut self, queue: &mut Queue, wanted: usize) {
        let is_plain =
            |next: &Request| next.writable.ranges().len() <= 2 && next.writable.len() > HEADER_BYTES;
        while self.room.len() < wanted
            && self.requests.len() < MAX_BUFFERS
            && let Some(mut request) = queue.pop_if(is_plain)
            && let Some(room) = split_payload(&mut request)
        {
            self.room.append(&room);
            self.requests.push((request, room.len()));
        }
    }

    /// Sends `packet`, whose payload is at the start of `room`, as one packet for each buffer that the
    /// payload reaches. The other buffers go back to the queue.
    pub fn finish(self, queue: &mut Queue, packet: Option<Header>) {
        let mut requests = self.requests.into_iter();
        if let Some(header) = packet {
            let mut left = header.len as usize;
            for (mut request, room) in requests.by_ref() {
                let length = left.min(room);
                request.writable.put(&Header { len: length as u32, ..header }.encode());
                queue.complete(request, HEADER_BYTES + length);
                left -= length;
                if left == 0 {
                    break;
                }
            }
        }
        requests.rev().for_each(|(request, _)| queue.put_back(request));
    }
}

fn split_payload(request: &mut Request) -> Option<Buffers> {
    let mut room = request.writable.split_off(HEADER_BYTES).filter(|room| !room.is_empty())?;
    room.truncate(MAX_PAYLOAD_BYTES);
    Some(room)
}
