//! UDP and ping. Each flow has a connected socket, so only its peer can answer.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::flows::Key;
use crate::wire::{MAX_PACKET_BYTES, Packet, UDP, Unreachable};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// QUIC acknowledges a request long before it answers it.
const QUIC_PORT: u16 = 443;

pub struct Datagrams {
    socket: OwnedFd,
    key: Key,
    /// Of the guest's last datagram, for an ICMP error to quote.
    header: [u8; 8],
    /// The guest sent the last datagram.
    is_unanswered: bool,
    pub readable: bool,
    pub deadline: Instant,
}

impl Datagrams {
    pub fn new(socket: OwnedFd, key: Key, now: Instant) -> Self {
        Self {
            socket,
            key,
            header: [0; 8],
            is_unanswered: false,
            readable: false,
            deadline: now + IDLE_TIMEOUT,
        }
    }

    /// `payload` starts with `header`. Returns an error for the guest, if there is one.
    pub fn send(&mut self, header: [u8; 8], payload: &[u8], now: Instant) -> Option<Packet> {
        self.header = header;
        self.deadline = now + IDLE_TIMEOUT;
        self.is_unanswered = true;
        // A ping socket takes the ICMP header too, and puts an identifier of its own in it.
        let data = if self.key.0 == UDP { &payload[header.len()..] } else { payload };
        send(&self.socket, data, SendFlags::empty()).err().and_then(|error| self.report(error))
    }

    pub fn receive(&mut self, now: Instant) -> Option<Packet> {
        let mut data = Vec::with_capacity(MAX_PACKET_BYTES);
        let (protocol, ends) = self.key;
        if let Err(error) = recv(&self.socket, spare_capacity(&mut data), RecvFlags::empty()) {
            self.readable = error != Errno::AGAIN;
            return self.report(error);
        }
        self.deadline = now + IDLE_TIMEOUT;
        self.is_unanswered = false;
        Some(match protocol {
            UDP => Packet::udp(ends, &data),
            _ => Packet::echo_reply(*ends.remote.ip(), ends.port, data.get(6..)?),
        })
    }

    pub fn awaits_answer(&self) -> bool {
        self.key.0 == UDP && (self.is_unanswered || self.key.1.remote.port() == QUIC_PORT)
    }

    fn report(&self, error: Errno) -> Option<Packet> {
        let why = match error {
            // A full socket loses datagrams, as a full link would.
            Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE => return None,
            Errno::CONNREFUSED => Unreachable::Port,
            _ => Unreachable::Host,
        };
        Some(Packet::unreachable(why, *self.key.1.remote.ip(), self.key.0, self.header))
    }
}
