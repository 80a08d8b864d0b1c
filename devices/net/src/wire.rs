//! The headers of ARP (RFC 826), IPv4 (RFC 791), ICMP (RFC 792), UDP (RFC 768) and TCP (RFC 9293).

use std::net::{Ipv4Addr, SocketAddrV4};

use ramet_protocol::net::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, HOST_ADDRESS};

use serde::{Deserialize, Serialize};

pub const ETHER_IPV4: u16 = 0x0800;
pub const ETHER_ARP: u16 = 0x0806;
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
/// Without options.
pub const IP_BYTES: usize = 20;
pub const TCP_BYTES: usize = 20;
pub const MAX_PACKET_BYTES: usize = u16::MAX as usize;

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const PSH: u8 = 8;
pub const ACK: u8 = 16;

pub const ECHO_REPLY: u8 = 0;
pub const ECHO_REQUEST: u8 = 8;

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

/// The ones' complement sum of RFC 1071, over parts of which only the last may have an odd length.
pub fn sum(parts: &[&[u8]]) -> u16 {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let mut total: u64 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

/// What TCP's and UDP's checksums cover of a packet to the guest, besides themselves.
pub fn pseudo_header(source: Ipv4Addr, protocol: u8, length: usize) -> [u8; 12] {
    let [a, b, c, d] = source.octets();
    let [e, f, g, h] = GUEST_ADDRESS.octets();
    [a, b, c, d, e, f, g, h, 0, protocol, (length >> 8) as u8, length as u8]
}

#[derive(Clone, Copy)]
pub struct Ip {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub protocol: u8,
    pub id: u16,
    pub fragment_offset: usize,
    pub more_fragments: bool,
    pub header_bytes: usize,
    pub payload_bytes: usize,
}

impl Ip {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let version = packet.first()? >> 4;
        let header_bytes = usize::from(packet.first()? & 15) * 4;
        let header = packet.get(..header_bytes)?;
        let fragment = u16_at(header, 6)?;
        let ip = Self {
            source: array::<4>(header, 12)?.into(),
            destination: array::<4>(header, 16)?.into(),
            protocol: header[9],
            id: u16_at(header, 4)?,
            fragment_offset: usize::from(fragment & 0x1fff) * 8,
            more_fragments: fragment & 0x2000 != 0,
            header_bytes,
            payload_bytes: usize::from(u16_at(header, 2)?).checked_sub(header_bytes)?,
        };
        (version == 4 && sum(&[header]) == 0xffff).then_some(ip)
    }
}

/// It allows fragmenting, for a guest that forwards the packet to a container.
pub fn ip_header(
    from: Ipv4Addr,
    to: Ipv4Addr,
    protocol: u8,
    id: u16,
    payload_bytes: usize,
) -> [u8; IP_BYTES] {
    let mut header = [0; IP_BYTES];
    (header[0], header[8], header[9]) = (0x45, 64, protocol);
    header[2..4].copy_from_slice(&((IP_BYTES + payload_bytes) as u16).to_be_bytes());
    header[4..6].copy_from_slice(&id.to_be_bytes());
    header[12..16].copy_from_slice(&from.octets());
    header[16..].copy_from_slice(&to.octets());
    let checksum = !sum(&[&header]);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    header
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp {
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub window: u16,
    pub max_segment: Option<u16>,
    pub window_scale: Option<u8>,
}

impl Tcp {
    /// Also returns the header's length.
    pub fn parse(segment: &[u8]) -> Option<(Self, usize)> {
        let length = usize::from(segment.get(12)? >> 4) * 4;
        let mut options = segment.get(TCP_BYTES..length)?;
        let mut tcp = Self {
            sequence: u32::from_be_bytes(array(segment, 4)?),
            acknowledged: u32::from_be_bytes(array(segment, 8)?),
            flags: segment[13],
            window: u16_at(segment, 14)?,
            ..Self::default()
        };
        loop {
            options = match *options {
                [] | [0, ..] => return Some((tcp, length)),
                [1, ..] => &options[1..],
                [kind, length @ 2..=255, ..] => {
                    let (option, rest) = options.split_at_checked(length.into())?;
                    match (kind, &option[2..]) {
                        (2, &[high, low]) => tcp.max_segment = Some(u16::from_be_bytes([high, low])),
                        (3, &[scale]) => tcp.window_scale = Some(scale.min(14)),
                        _ => {}
                    }
                    rest
                }
                _ => return None,
            };
        }
    }

    /// With a checksum of zero.
    pub fn to_bytes(self, source_port: u16, destination_port: u16) -> Vec<u8> {
        let mut header = Vec::with_capacity(TCP_BYTES + 8);
        header.extend([source_port, destination_port].map(u16::to_be_bytes).as_flattened());
        header.extend([self.sequence, self.acknowledged].map(u32::to_be_bytes).as_flattened());
        header.extend([self.flags.into(), self.window, 0, 0].map(u16::to_be_bytes).as_flattened());
        header.extend(self.max_segment.iter().flat_map(|size| [2, 4, (size >> 8) as u8, *size as u8]));
        header.extend(self.window_scale.iter().flat_map(|scale| [1, 3, 3, *scale]));
        header[12] = (header.len() as u8 / 4) << 4;
        header
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// The two ends of a flow, as the guest sees them. For a ping, `port` is its identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ends {
    pub port: u16,
    pub remote: SocketAddrV4,
}

/// The ends of a TCP segment or UDP datagram from the guest.
pub fn ends(ip: &Ip, payload: &[u8]) -> Option<Ends> {
    Some(Ends { port: u16_at(payload, 0)?, remote: SocketAddrV4::new(ip.destination, u16_at(payload, 2)?) })
}

/// Something other than TCP for the guest, with its checksum in place.
pub enum Packet {
    Arp(Vec<u8>),
    Ip { source: Ipv4Addr, protocol: u8, payload: Vec<u8> },
}

/// The codes of ICMP's "destination unreachable".
#[derive(Clone, Copy)]
pub enum Unreachable {
    Host = 1,
    Protocol = 2,
    Port = 3,
    Prohibited = 13,
}

impl Packet {
    /// The answer to a request for one of the NAT's own addresses.
    pub fn arp_reply(request: &[u8; 28]) -> Option<Self> {
        const ETHERNET_AND_IPV4: [u8; 6] = [0, 1, 8, 0, 6, 4];
        let target = Ipv4Addr::from(array::<4>(request, 24)?);
        let is_request = request[..6] == ETHERNET_AND_IPV4 && request[6..8] == [0, 1];
        (is_request && [GATEWAY_ADDRESS, HOST_ADDRESS].contains(&target)).then(|| {
            Self::Arp([&request[..6], &[0, 2], &GATEWAY_MAC, &target.octets(), &request[8..18]].concat())
        })
    }

    pub fn udp(ends: Ends, data: &[u8]) -> Self {
        let source = *ends.remote.ip();
        let length = 8 + data.len();
        let header = [ends.remote.port(), ends.port, length as u16, 0].map(u16::to_be_bytes);
        let mut payload = [header.as_flattened(), data].concat();
        let checksum = !sum(&[&pseudo_header(source, UDP, length), &payload]);
        // Zero would mean that there is no checksum.
        payload[6..8].copy_from_slice(&if checksum == 0 { [0xff; 2] } else { checksum.to_be_bytes() });
        Self::Ip { source, protocol: UDP, payload }
    }

    /// `rest` is what follows the identifier.
    pub fn echo_reply(source: Ipv4Addr, identifier: u16, rest: &[u8]) -> Self {
        Self::icmp(source, [&[ECHO_REPLY, 0, 0, 0], &identifier.to_be_bytes()[..], rest].concat())
    }

    /// `start` is the first 8 bytes of the payload that did not get there.
    pub fn unreachable(why: Unreachable, destination: Ipv4Addr, protocol: u8, start: [u8; 8]) -> Self {
        let quoted = ip_header(GUEST_ADDRESS, destination, protocol, 0, start.len());
        Self::icmp(GATEWAY_ADDRESS, [&[3, why as u8, 0, 0, 0, 0, 0, 0], &quoted[..], &start].concat())
    }

    fn icmp(source: Ipv4Addr, mut payload: Vec<u8>) -> Self {
        let checksum = !sum(&[&payload]);
        payload[2..4].copy_from_slice(&checksum.to_be_bytes());
        Self::Ip { source, protocol: ICMP, payload }
    }

    pub fn bytes(&self) -> usize {
        let (Self::Arp(payload) | Self::Ip { payload, .. }) = self;
        payload.len()
    }
}
