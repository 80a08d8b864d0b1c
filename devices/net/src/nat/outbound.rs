//! What becomes of a frame from the guest. TCP's and UDP's checksums are not checked: the guest may
//! leave them out, and the link cannot spoil a frame.

use std::io::IoSlice;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

use ramet_protocol::limits::MAX_FLOWS;
use ramet_protocol::net::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use rustix::io::Errno;
use rustix::net::{SocketType, ipproto};
use rustix::rand::{GetRandomFlags, getrandom};

use super::datagram::Datagrams;
use super::flows::{Flow, Key};
use super::{FlowId, Nat};
use crate::dns;
use crate::dns::query::Asker;
use crate::frame::{self, HEAD_BYTES, LINK_BYTES, VIRTIO_BYTES};
use crate::state::Reset;
use crate::tcp::{Connection, Peer};
use crate::wire::{
    self, ACK, Ends, FIN, ICMP, Ip, Packet, RST, SYN, TCP, Tcp, UDP, Unreachable, array, u16_at,
};

pub const DNS_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, dns::PORT);

impl Nat {
    /// `None` if the frame is malformed.
    pub(super) fn take_frame(&mut self, pieces: &[IoSlice]) -> Option<()> {
        let head = frame::copy(pieces, 0..HEAD_BYTES);
        match u16_at(&head, LINK_BYTES - 2)? {
            wire::ETHER_IPV4 => {}
            wire::ETHER_ARP => {
                self.guest_mac = array(&head, VIRTIO_BYTES + 6)?;
                Packet::arp_reply(&array(&head, LINK_BYTES)?)
                    .into_iter()
                    .for_each(|reply| self.outbox.push(reply));
                return Some(());
            }
            _ => return Some(()),
        }
        let ip = Ip::parse(&head[LINK_BYTES..]).filter(|ip| ip.source == GUEST_ADDRESS)?;
        let start = LINK_BYTES + ip.header_bytes;
        let payload = frame::slices(pieces, start..start + ip.payload_bytes);
        (frame::length(&payload) == ip.payload_bytes).then_some(())?;
        if ip.fragment_offset == 0 && !ip.more_fragments {
            return self.take_payload(&ip, &payload);
        }
        match self.fragments.add(&ip, &frame::copy(&payload, 0..ip.payload_bytes)).ok()? {
            Some(whole) => self.take_payload(&ip, &[IoSlice::new(&whole)]),
            None => Some(()),
        }
    }

    fn take_payload(&mut self, ip: &Ip, pieces: &[IoSlice]) -> Option<()> {
        let length = frame::length(pieces);
        if ip.protocol == TCP {
            let head = frame::copy(pieces, 0..HEAD_BYTES);
            let (tcp, header_bytes) = Tcp::parse(&head)?;
            self.take_segment(wire::ends(ip, &head)?, &tcp, &frame::slices(pieces, header_bytes..length));
            return Some(());
        }
        let payload = frame::copy(pieces, 0..length);
        let header = array::<8>(&payload, 0)?;
        match ip.protocol {
            UDP => {
                let ends = wire::ends(ip, &header)?;
                let payload = payload.get(..u16_at(&header, 4)?.into())?;
                let data = payload.get(header.len()..)?;
                if ends.remote != DNS_SERVER {
                    self.take_datagram((UDP, ends), header, payload);
                } else if let Some(reply) = self.resolve(data, Asker::Udp(ends)).ok()? {
                    self.outbox.push(Packet::udp(ends, &reply));
                }
            }
            ICMP if header[..2] != [wire::ECHO_REQUEST, 0] => {}
            ICMP if ip.destination == GATEWAY_ADDRESS => {
                self.outbox.push(Packet::echo_reply(GATEWAY_ADDRESS, u16_at(&header, 4)?, &payload[6..]))
            }
            ICMP => {
                let ends = Ends { port: u16_at(&header, 4)?, remote: SocketAddrV4::new(ip.destination, 0) };
                self.take_datagram((ICMP, ends), header, &payload);
            }
            other => {
                self.outbox.push(Packet::unreachable(Unreachable::Protocol, ip.destination, other, header))
            }
        }
        Some(())
    }

    fn take_segment(&mut self, ends: Ends, tcp: &Tcp, data: &[IoSlice]) {
        let may_hold = self.may_hold_more();
        if let Some(id) = self.flows.find((TCP, ends))
            && let Some(Flow::Tcp(connection)) = self.flows.get(id)
        {
            if !connection.is_replaced_by(tcp) {
                connection.on_guest(tcp, data, may_hold, self.now);
                self.serve_session(id, None);
                return self.settle(id);
            }
            self.flows.remove(id);
        }
        let is_taken =
            tcp.has(RST) || tcp.flags & (SYN | ACK) == SYN && self.open_connection(ends, tcp).is_some();
        if !is_taken {
            let length = frame::length(data) as u32 + u32::from(tcp.has(SYN)) + u32::from(tcp.has(FIN));
            let sequence = if tcp.has(ACK) { tcp.acknowledged } else { 0 };
            self.outbox.reset(Reset { ends, sequence, acknowledged: tcp.sequence.wrapping_add(length) });
        }
    }

    fn open_connection(&mut self, ends: Ends, syn: &Tcp) -> Option<()> {
        let id = self.flows.new_id();
        let key = (TCP, ends);
        let peer = if ends.remote == DNS_SERVER {
            self.check_room().map_err(|reason| self.refuse(key, reason)).ok()?;
            Peer::Dns(Default::default())
        } else {
            Peer::socket(self.open_socket(id, key).ok()?).ok()?
        };
        let mut sequence = [0; 4];
        getrandom(&mut sequence, GetRandomFlags::empty()).ok()?;
        let connection = Connection::new(ends, syn, peer, u32::from_ne_bytes(sequence), self.now);
        self.flows.insert(id, Some(key), Flow::Tcp(connection));
        self.settle(id);
        Some(())
    }

    fn take_datagram(&mut self, key: Key, header: [u8; 8], payload: &[u8]) {
        let found = self.flows.find(key).map(Ok).unwrap_or_else(|| {
            let id = self.flows.new_id();
            let datagrams = Datagrams::new(self.open_socket(id, key)?, key, self.now);
            self.flows.insert(id, Some(key), Flow::Datagrams(datagrams));
            Ok(id)
        });
        let destination = *key.1.remote.ip();
        match found {
            Ok(id) => {
                if let Some(Flow::Datagrams(datagrams)) = self.flows.get(id) {
                    datagrams
                        .send(header, payload, self.now)
                        .into_iter()
                        .for_each(|error| self.outbox.push(error));
                }
                self.settle(id);
            }
            // These get no error (RFC 1122, 3.2.2).
            Err(_) if destination.is_multicast() || destination.is_broadcast() => {}
            Err(why) => self.outbox.push(Packet::unreachable(why, destination, key.0, header)),
        }
    }

    /// Every socket for the guest is made here, and so passes the policy.
    fn open_socket(&mut self, id: FlowId, key: Key) -> Result<OwnedFd, Unreachable> {
        let (kind, protocol) = match key.0 {
            TCP => (SocketType::STREAM, None),
            UDP => (SocketType::DGRAM, None),
            _ => (SocketType::DGRAM, Some(ipproto::ICMP)),
        };
        let reason = match self.check_room().and_then(|()| self.route(key)) {
            Err(reason) => reason,
            Ok(to) => match self.poller.connect(id, kind, protocol, to.into()) {
                Ok(socket) => return Ok(socket),
                Err(Errno::ACCESS) if key.0 == ICMP => {
                    "the host allows no ping; see net.ipv4.ping_group_range".into()
                }
                Err(Errno::MFILE | Errno::NFILE) => "too many open files on the host; see ulimit -n".into(),
                Err(_) => return Err(Unreachable::Host),
            },
        };
        self.refuse(key, reason);
        Err(Unreachable::Prohibited)
    }

    pub(super) fn route(&self, (protocol, Ends { remote, .. }): Key) -> Result<SocketAddrV4, String> {
        let address = self.policy.route(*remote.ip(), (protocol != ICMP).then_some(remote.port()))?;
        Ok(SocketAddrV4::new(address, remote.port()))
    }

    pub(super) fn check_room(&self) -> Result<(), String> {
        if self.flows.count() < MAX_FLOWS {
            Ok(())
        } else {
            Err(format!("the VM has its limit of {MAX_FLOWS} flows"))
        }
    }

    pub(super) fn refuse(&mut self, (protocol, Ends { remote, .. }): Key, reason: String) {
        let (protocol, destination) = match protocol {
            TCP => ("tcp", remote.to_string()),
            UDP => ("udp", remote.to_string()),
            _ => ("icmp", remote.ip().to_string()),
        };
        let name = self.policy.answers.names(*remote.ip()).next();
        self.refusals.add(protocol, destination, name, reason, self.now);
    }
}
