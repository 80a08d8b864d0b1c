//! What the NAT itself has to tell the guest. If the guest takes nothing, the newest is dropped.

use std::collections::VecDeque;

use ramet_protocol::limits::MAX_FLOWS;

use crate::frame::Room;
use crate::state::Reset;
use crate::wire::{ACK, Packet, RST, Tcp};

const MAX_PACKET_BYTES: usize = 1 << 20;
/// Every flow at once, with room to spare.
const MAX_RESETS: usize = 2 * MAX_FLOWS;

#[derive(Default)]
pub struct Outbox {
    pub resets: VecDeque<Reset>,
    packets: VecDeque<Packet>,
    packet_bytes: usize,
    pub lost: u64,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.resets.is_empty() && self.packets.is_empty()
    }

    pub fn reset(&mut self, reset: Reset) {
        if self.resets.len() < MAX_RESETS {
            self.resets.push_back(reset);
        } else {
            self.lost += 1;
        }
    }

    pub fn push(&mut self, packet: Packet) {
        if self.packet_bytes < MAX_PACKET_BYTES {
            self.packet_bytes += packet.bytes();
            self.packets.push_back(packet);
        } else {
            self.lost += 1;
        }
    }

    pub fn deliver(&mut self, room: &mut Room) -> Option<usize> {
        while let Some(packet) = self.packets.pop_front() {
            self.packet_bytes -= packet.bytes();
            match room.put(&packet) {
                Some(length) => return Some(length),
                None => self.lost += 1,
            }
        }
        let Reset { ends, sequence, acknowledged } = self.resets.pop_front()?;
        Some(room.put_tcp(ends, Tcp { sequence, acknowledged, flags: RST | ACK, ..Tcp::default() }, 0, 0))
    }
}
