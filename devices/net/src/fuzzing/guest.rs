//! The guest's side: it makes frames, and checks each that it gets.

use std::collections::BTreeMap;
use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Instant;

use ramet_fuzz_kit::Input;
use ramet_protocol::net::{GATEWAY_ADDRESS, GUEST_ADDRESS, HOST_ADDRESS};

use super::servers::{NAMES, Servers};
use super::{data_length, stream_bytes};
use crate::dns::message::{A, AAAA, with_length};
use crate::fake::{DNS_SERVER, frame, udp};
use crate::frame::LINK_BYTES;
use crate::wire::{self, ACK, Ends, FIN, ICMP, IP_BYTES, Ip, RST, SYN, TCP, Tcp, UDP};
use crate::{Link, Nat, Offloads, is_traffic};

pub const LARGEST_ROOM: usize = 66_000;
/// Of each connection's first byte. The numbers soon wrap.
const FIRST_SEQUENCE: u32 = u32::MAX - 9;
/// Of a block for documentation, and refused by the policy.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

pub struct Guest {
    pub nat: Nat,
    pub now: Instant,
    pub offloads: Offloads,
    /// From then on, a server may get any bytes.
    pub has_spoiled: bool,
    service: SocketAddrV4,
    streams: BTreeMap<Ends, Stream>,
    last_port: u16,
    /// Zeros, between frames.
    room: Vec<u8>,
}

/// A connection that the NAT has accepted.
#[derive(Clone, Copy)]
struct Stream {
    sequence: u32,
    first_received: u32,
    acknowledged: u32,
}

fn new_nat(servers: &Servers) -> Nat {
    Nat::new(servers.config(true), Box::new(drop)).unwrap()
}

fn query(input: &mut Input) -> Vec<u8> {
    let name = input.pick(&NAMES);
    let kind = input.pick(&[A, A, AAAA, 16]);
    let mut query = [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &kind.to_be_bytes(), &[0, 1]].concat();
    if input.rarely() {
        query.extend(input.bytes());
        input.spoil(&mut query);
    }
    query
}

fn mend_checksum(frame: &mut [u8]) {
    let length = frame.get(LINK_BYTES).map_or(0, |first| usize::from(first & 15) * 4).max(IP_BYTES);
    if let Some(header) = frame.get_mut(LINK_BYTES..LINK_BYTES + length) {
        header[10..12].fill(0);
        let checksum = !wire::sum(&[header]);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
    }
}

impl Guest {
    pub fn new(servers: &Servers) -> Self {
        Self {
            nat: new_nat(servers),
            now: Instant::now(),
            offloads: Offloads::default(),
            has_spoiled: false,
            service: SocketAddrV4::new(HOST_ADDRESS, servers.port()),
            streams: BTreeMap::new(),
            last_port: 0,
            room: vec![0; LARGEST_ROOM],
        }
    }

    pub fn has_connected(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn restore(&mut self, servers: &Servers) {
        let state = self.nat.save();
        self.nat = new_nat(servers);
        self.nat.load(&state);
        assert_eq!(self.nat.save(), state);
    }

    pub fn connect(&mut self, input: &mut Input) {
        self.last_port += 1;
        let syn = Tcp {
            sequence: FIRST_SEQUENCE - 1,
            flags: SYN,
            max_segment: input.flag().then(|| input.number() as u16),
            window_scale: input.flag().then(|| input.byte()),
            ..Tcp::default()
        };
        let remote = self.remote(input);
        self.send(*remote.ip(), TCP, &syn.to_bytes(self.last_port, remote.port()), input);
    }

    pub fn send_segments(&mut self, input: &mut Input) {
        let index = input.below(self.streams.len().max(1));
        let Some((&ends, &stream)) = self.streams.iter().nth(index) else { return self.connect(input) };
        let mut tcp = Tcp {
            sequence: stream.sequence.wrapping_add(input.usually(0) as u32),
            acknowledged: stream.acknowledged.wrapping_add(input.usually(0) as u32),
            flags: if input.rarely() { input.pick(&[ACK | FIN, ACK | FIN, RST, FIN, 0]) } else { ACK },
            window: input.usually(u16::MAX.into()) as u16,
            ..Tcp::default()
        };
        let length = data_length(input);
        let query = with_length(&query(input));
        let count = if input.rarely() { input.below(128) } else { 1 };
        // The last is the only one to take choices, so that a burst uses up no input.
        for left in (0..count).rev() {
            let offset = tcp.sequence.wrapping_sub(FIRST_SEQUENCE).cast_signed().into();
            let data = match length {
                1..=100 if ends.remote == DNS_SERVER => &query,
                _ => stream_bytes(offset, length),
            };
            let segment = [&tcp.to_bytes(ends.port, ends.remote.port()), data].concat();
            match left {
                0 => self.send(*ends.remote.ip(), TCP, &segment, input),
                _ => self.send(*ends.remote.ip(), TCP, &segment, &mut Input::new(&[])),
            }
            tcp.sequence = tcp.sequence.wrapping_add(data.len() as u32);
        }
    }

    pub fn send_datagram(&mut self, input: &mut Input) {
        let remote = self.remote(input);
        let data =
            if remote == DNS_SERVER { query(input) } else { stream_bytes(0, data_length(input)).into() };
        self.send(*remote.ip(), UDP, &udp(remote.port(), &data), input);
    }

    pub fn send_other(&mut self, input: &mut Input) {
        let address = *self.remote(input).ip();
        match input.below(3) {
            0 => self.send(address, ICMP, &[&[8, 0, 0, 0, 0, 1, 0, 1], input.bytes()].concat(), input),
            1 => {
                self.has_spoiled = true;
                self.send(address, input.byte(), input.bytes(), input);
            }
            _ => {
                let link = [0; LINK_BYTES - 2];
                let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
                self.send_frame([&link[..], &start, &[0; 16], &address.octets()].concat(), input);
            }
        }
    }

    fn remote(&self, input: &mut Input) -> SocketAddrV4 {
        let refused = SocketAddrV4::new(input.pick(&[ELSEWHERE, GATEWAY_ADDRESS, Ipv4Addr::BROADCAST]), 1);
        input.pick(&[self.service, self.service, DNS_SERVER, DNS_SERVER, refused])
    }

    /// Rarely in two fragments.
    fn send(&mut self, destination: Ipv4Addr, protocol: u8, payload: &[u8], input: &mut Input) {
        if !input.rarely() {
            return self.send_frame(frame(destination, protocol, payload), input);
        }
        const MORE_FRAGMENTS: u16 = 0x2000;
        let blocks = input.below(payload.len() / 8 + 1);
        let (first, second) = payload.split_at(8 * blocks);
        for (piece, place) in [(first, MORE_FRAGMENTS), (second, blocks as u16)] {
            let mut frame = frame(destination, protocol, piece);
            frame[LINK_BYTES + 6..][..2].copy_from_slice(&place.to_be_bytes());
            mend_checksum(&mut frame);
            self.send_frame(frame, input);
        }
    }

    fn send_frame(&mut self, mut frame: Vec<u8>, input: &mut Input) {
        if input.rarely() {
            self.has_spoiled = true;
            let rest = frame.split_off(frame.len().min(100));
            input.spoil(&mut frame);
            frame.extend(rest);
            if !input.rarely() {
                mend_checksum(&mut frame);
            }
        }
        let (head, rest) = frame.split_at(input.below(256).min(frame.len()));
        assert_eq!(is_traffic(&[head, rest]), is_traffic(&[&frame[..]]));
        let _malformed = self.nat.send(&[IoSlice::new(head), IoSlice::new(rest)]);
    }

    /// Says whether there was a frame.
    pub fn receive(&mut self, room_bytes: usize) -> bool {
        while self.nat.poll(self.now, self.offloads) {}
        let mut room = std::mem::take(&mut self.room);
        let (head, rest) = room[..room_bytes].split_at_mut(70);
        let length = self.nat.receive(&mut [IoSliceMut::new(head), IoSliceMut::new(rest)]);
        if let Some(length) = length {
            assert!(length <= room_bytes && room[length..][..64] == [0; 64], "it wrote past its frame");
            self.check(&room[..length]);
            room[..length].fill(0);
        }
        self.room = room;
        length.is_some()
    }

    fn check(&mut self, frame: &[u8]) {
        if wire::u16_at(frame, LINK_BYTES - 2) == Some(wire::ETHER_ARP) {
            return assert_eq!(frame.len(), LINK_BYTES + 28);
        }
        let ip = Ip::parse(&frame[LINK_BYTES..]).unwrap();
        let payload = &frame[LINK_BYTES + IP_BYTES..];
        assert_eq!((ip.destination, ip.payload_bytes), (GUEST_ADDRESS, payload.len()));
        if !(ip.protocol == TCP && self.offloads.checksum) {
            let pseudo = wire::pseudo_header(ip.source, ip.protocol, payload.len());
            assert_eq!(wire::sum(&[if ip.protocol == ICMP { &[] } else { &pseudo }, payload]), 0xffff);
        }
        if ip.protocol == ICMP {
            return assert_eq!(ip.source, GATEWAY_ADDRESS);
        }
        let [from, port] = [0, 2].map(|at| wire::u16_at(payload, at).unwrap());
        let ends = Ends { port, remote: SocketAddrV4::new(ip.source, from) };
        let segment = (ip.protocol == TCP).then(|| Tcp::parse(payload).unwrap());
        if segment.is_some_and(|(tcp, _)| tcp.has(RST)) {
            return;
        }
        assert!([self.service, DNS_SERVER].contains(&ends.remote), "{} got past the policy", ends.remote);
        if let Some((tcp, header_bytes)) = segment {
            self.follow(ends, tcp, &payload[header_bytes..]);
        }
    }

    fn follow(&mut self, ends: Ends, tcp: Tcp, data: &[u8]) {
        if tcp.has(SYN) {
            let first = tcp.sequence.wrapping_add(1);
            self.streams.insert(ends, Stream { sequence: 0, first_received: first, acknowledged: first });
        }
        let stream = self.streams.get_mut(&ends).expect("a segment follows its SYN");
        stream.sequence = tcp.acknowledged;
        if ends.remote == self.service {
            let offset = tcp.sequence.wrapping_sub(stream.first_received);
            assert!(data == stream_bytes(offset.into(), data.len()), "the guest got other bytes at {offset}");
        }
        if tcp.sequence == stream.acknowledged {
            stream.acknowledged = tcp.sequence.wrapping_add(data.len() as u32 + u32::from(tcp.has(FIN)));
        }
    }
}
