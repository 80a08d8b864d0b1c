//! Reassembly of the guest's packets. The MTU makes fragments rare, and the link keeps their order.

use std::collections::VecDeque;

use crate::Malformed;
use crate::wire::{IP_BYTES, Ip, MAX_PACKET_BYTES};

const MAX_PACKETS: usize = 16;

#[derive(Default)]
pub struct Fragments(VecDeque<(Ip, Vec<u8>)>);

impl Fragments {
    /// Returns the packet's whole payload, if this is its last piece.
    pub fn add(&mut self, ip: &Ip, piece: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let identity = |ip: &Ip| (ip.destination, ip.protocol, ip.id);
        let found = self.0.iter().position(|(first, _)| identity(first) == identity(ip));
        let earlier = found.and_then(|index| self.0.remove(index)).filter(|_| ip.fragment_offset > 0);
        let mut payload = earlier.map(|(_, payload)| payload).unwrap_or_default();
        if payload.len() != ip.fragment_offset || IP_BYTES + payload.len() + piece.len() > MAX_PACKET_BYTES {
            return Err(Malformed);
        }
        payload.extend(piece);
        if !ip.more_fragments {
            return Ok(Some(payload));
        }
        self.0.truncate(MAX_PACKETS - 1);
        self.0.push_front((*ip, payload));
        Ok(None)
    }
}
