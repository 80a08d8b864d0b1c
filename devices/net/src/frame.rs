//! Frames that lie in pieces in the guest's memory. The guest can change them at any time, so
//! whatever is interpreted is copied out first.

use std::io::{IoSlice, IoSliceMut};
use std::net::Ipv4Addr;
use std::ops::{Deref, Range};

use ramet_protocol::net::{GATEWAY_MAC, GUEST_ADDRESS};

use crate::wire::{
    self, ETHER_ARP, ETHER_IPV4, Ends, IP_BYTES, Ip, MAX_PACKET_BYTES, Packet, TCP, TCP_BYTES, Tcp,
};

pub const VIRTIO_BYTES: usize = 12;
/// The virtio and Ethernet headers.
pub const LINK_BYTES: usize = VIRTIO_BYTES + 14;
/// The longest headers, up to and with TCP's.
pub const HEAD_BYTES: usize = LINK_BYTES + 60 + 60;
const TCP_DATA_START: usize = LINK_BYTES + IP_BYTES + TCP_BYTES;

pub fn length(pieces: &[impl Deref<Target = [u8]>]) -> usize {
    pieces.iter().map(|piece| piece.len()).sum()
}

/// The part of a piece of `length` bytes that lies in `range`, which then counts from the next piece.
fn advance(range: &mut Range<usize>, length: usize) -> Range<usize> {
    let part = range.start.min(length)..range.end.min(length);
    *range = range.start - part.start..range.end - part.end;
    part
}

/// As much of `range` as there is.
pub fn slices(pieces: &[impl Deref<Target = [u8]>], mut range: Range<usize>) -> Vec<IoSlice<'_>> {
    let parts = pieces.iter().map(|piece| &piece[advance(&mut range, piece.len())]);
    parts.filter(|part| !part.is_empty()).map(IoSlice::new).collect()
}

fn slices_mut<'a>(pieces: &'a mut [IoSliceMut], mut range: Range<usize>) -> Vec<IoSliceMut<'a>> {
    let parts = pieces.iter_mut().map(|piece| {
        let part = advance(&mut range, piece.len());
        &mut piece[part]
    });
    parts.filter(|part| !part.is_empty()).map(IoSliceMut::new).collect()
}

pub fn copy(pieces: &[impl Deref<Target = [u8]>], mut range: Range<usize>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(range.len());
    pieces.iter().for_each(|piece| bytes.extend_from_slice(&piece[advance(&mut range, piece.len())]));
    bytes
}

/// Writes as much of `bytes` as fits, and says how much that was.
pub fn fill(pieces: &mut [IoSliceMut], bytes: &[u8]) -> usize {
    let mut done = 0;
    for piece in pieces {
        let count = piece.len().min(bytes.len() - done);
        piece[..count].copy_from_slice(&bytes[done..done + count]);
        done += count;
    }
    done
}

/// Whether a frame shows that the VM is in use: unicast IPv4, other than TCP that opens no
/// connection and carries no data. So a connection that is merely kept alive does not count.
pub fn is_traffic(frame: &[impl Deref<Target = [u8]>]) -> bool {
    let head = copy(frame, 0..HEAD_BYTES);
    let judge = || {
        let is_unicast = head.get(VIRTIO_BYTES)? & 1 == 0;
        (is_unicast && wire::u16_at(&head, LINK_BYTES - 2)? == ETHER_IPV4).then_some(())?;
        let ip = Ip::parse(&head[LINK_BYTES..])?;
        if ip.protocol != TCP {
            return Some(true);
        }
        let (tcp, length) = Tcp::parse(&head[LINK_BYTES + ip.header_bytes..])?;
        Some(tcp.has(wire::SYN) || ip.payload_bytes > length)
    };
    judge().unwrap_or(false)
}

/// The work that the guest does not need done on the frames that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub checksum: bool,
    /// Whether the guest takes oversized segments of TCP over IPv4. It needs `checksum`.
    pub segmentation: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// The guest's buffer for one frame.
pub struct Room<'a, 'b> {
    pub pieces: &'a mut [IoSliceMut<'b>],
    pub offloads: Offloads,
    pub guest_mac: [u8; 6],
    pub ip_id: u16,
}

impl Room<'_, '_> {
    /// Whether any TCP segment, with some data, can be put here.
    pub fn is_usable(&self) -> bool {
        length(self.pieces) >= HEAD_BYTES
    }

    /// Nothing is written if the packet does not fit.
    pub fn put(&mut self, packet: &Packet) -> Option<usize> {
        let frame = match packet {
            Packet::Arp(payload) => [&self.link_header(ETHER_ARP)[..], payload].concat(),
            Packet::Ip { source, protocol, payload } => {
                let ip = self.ip_header(*source, *protocol, payload.len());
                [&self.link_header(ETHER_IPV4)[..], &ip, payload].concat()
            }
        };
        (frame.len() <= length(self.pieces)).then(|| fill(self.pieces, &frame))
    }

    /// The place of up to `limit` bytes of data, for a segment without options.
    pub fn tcp_data(&mut self, limit: usize, max_segment: u16) -> Vec<IoSliceMut<'_>> {
        let most = MAX_PACKET_BYTES - IP_BYTES - TCP_BYTES;
        let most = if self.offloads.segmentation { most } else { most.min(max_segment.into()) };
        slices_mut(self.pieces, TCP_DATA_START..TCP_DATA_START + limit.min(most))
    }

    /// Puts the headers before `data_bytes` that are in [`Room::tcp_data`], and returns the frame's length.
    pub fn put_tcp(&mut self, ends: Ends, tcp: Tcp, data_bytes: usize, max_segment: u16) -> usize {
        const NEEDS_CHECKSUM: u8 = 1;
        const SEGMENT_TCPV4: u8 = 1;
        let source = *ends.remote.ip();
        let mut link = self.link_header(ETHER_IPV4);
        let mut tcp = tcp.to_bytes(ends.remote.port(), ends.port);
        let pseudo = wire::pseudo_header(source, TCP, tcp.len() + data_bytes);
        let mut set =
            |at: usize, value: usize| link[at..at + 2].copy_from_slice(&(value as u16).to_le_bytes());
        let checksum = if self.offloads.checksum {
            let start = LINK_BYTES - VIRTIO_BYTES + IP_BYTES;
            set(6, start);
            set(8, 16);
            if data_bytes > max_segment.into() {
                set(2, start + TCP_BYTES);
                set(4, max_segment.into());
                link[1] = SEGMENT_TCPV4;
            }
            link[0] = NEEDS_CHECKSUM;
            wire::sum(&[&pseudo])
        } else {
            !wire::sum(&[&pseudo, &tcp, &copy(self.pieces, TCP_DATA_START..TCP_DATA_START + data_bytes)])
        };
        tcp[16..18].copy_from_slice(&checksum.to_be_bytes());
        let ip = self.ip_header(source, TCP, tcp.len() + data_bytes);
        fill(self.pieces, &[&link[..], &ip, &tcp].concat()) + data_bytes
    }

    fn ip_header(&self, source: Ipv4Addr, protocol: u8, payload_bytes: usize) -> [u8; IP_BYTES] {
        wire::ip_header(source, GUEST_ADDRESS, protocol, self.ip_id, payload_bytes)
    }

    fn link_header(&self, ether_type: u16) -> [u8; LINK_BYTES] {
        let mut header = [0; LINK_BYTES];
        header[12..18].copy_from_slice(&self.guest_mac);
        header[18..24].copy_from_slice(&GATEWAY_MAC);
        header[24..].copy_from_slice(&ether_type.to_be_bytes());
        header
    }
}
