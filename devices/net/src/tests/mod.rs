//! The NAT with a scripted guest on one side, and real sockets on the other.

mod awaiting;
mod datagrams;
mod dns;
mod garbage;
mod policy;
mod tcp;

use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use ramet_protocol::net::{Base, GATEWAY_ADDRESS, GUEST_ADDRESS, HOST_NAME, Refusal};
use ramet_tests::world::encode_name;
use rustix::event::{PollFd, PollFlags, poll};

use crate::fake::*;
use crate::frame::LINK_BYTES;
use crate::wire::{self, ACK, Ends, Ip, RST, SYN, TCP, Tcp, UDP};
use crate::{Config, Link, Nat, Offloads};

fn query(name: &str, kind: u16) -> Vec<u8> {
    [&[0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &encode_name(name), &kind.to_be_bytes(), &[0, 1]]
        .concat()
}

struct Guest {
    nat: Nat,
    refusals: Receiver<Refusal>,
    /// How far the NAT's clock is ahead.
    skew: Duration,
    last_port: u16,
}

/// The guest's end of a connection.
#[derive(Clone, Copy)]
struct Stream {
    ends: Ends,
    sequence: u32,
    acknowledged: u32,
    window: u16,
}

impl Guest {
    fn new(config: Config) -> Self {
        let (report, refusals) = channel();
        let nat = Nat::new(config, Box::new(move |refusal| drop(report.send(refusal)))).unwrap();
        Self { nat, refusals, skew: Duration::ZERO, last_port: 1024 }
    }

    fn on_loopback() -> Self {
        Self::new(config(Base::None, &[HOST_NAME], &[]))
    }

    fn fork(&self, config: Config) -> Self {
        let mut child = Self { last_port: self.last_port, ..Self::new(config) };
        child.nat.load(&self.nat.save());
        child
    }

    fn counter(&self, name: &str) -> u64 {
        self.nat.counters().into_iter().find(|counter| counter.0 == name).unwrap().1
    }

    fn send(&mut self, destination: Ipv4Addr, protocol: u8, payload: &[u8]) {
        let frame = frame(destination, protocol, payload);
        let (head, rest) = frame.split_at(31);
        self.nat.send(&[IoSlice::new(head), IoSlice::new(rest)]).unwrap();
    }

    /// The next packet, whose checksums must be right, if there is one now.
    fn try_next(&mut self) -> Option<(Ip, Vec<u8>)> {
        while self.nat.poll(Instant::now() + self.skew, Offloads::default()) {}
        let mut frame = vec![0; 66_000];
        let (head, rest) = frame.split_at_mut(70);
        let length = self.nat.receive(&mut [IoSliceMut::new(head), IoSliceMut::new(rest)])?;
        let ip = Ip::parse(&frame[LINK_BYTES..]).unwrap();
        let payload = &frame[LINK_BYTES + 20..length];
        let pseudo = wire::pseudo_header(ip.source, ip.protocol, payload.len());
        assert_eq!(wire::sum(&[if ip.protocol == wire::ICMP { &[] } else { &pseudo }, payload]), 0xffff);
        assert_eq!(ip.payload_bytes, payload.len());
        Some((ip, payload.to_vec()))
    }

    #[track_caller]
    fn next(&mut self) -> (Ip, Vec<u8>) {
        loop {
            if let Some(packet) = self.try_next() {
                return packet;
            }
            let event = &mut [PollFd::from_borrowed_fd(self.nat.event(), PollFlags::IN)];
            assert_eq!(poll(event, Duration::from_secs(20).try_into().ok().as_ref()), Ok(1), "nothing comes");
        }
    }

    #[track_caller]
    fn next_segment(&mut self) -> (Tcp, Vec<u8>) {
        let (ip, payload) = self.next();
        assert_eq!(ip.protocol, TCP);
        let (tcp, length) = Tcp::parse(&payload).unwrap();
        (tcp, payload[length..].to_vec())
    }

    /// `None` if the connection is refused.
    #[track_caller]
    fn connect(&mut self, address: Ipv4Addr, port: u16) -> Option<Stream> {
        self.last_port += 1;
        let ends = Ends { port: self.last_port, remote: SocketAddrV4::new(address, port) };
        // The sequence numbers soon wrap.
        let syn = Tcp {
            sequence: u32::MAX - 9,
            flags: SYN,
            max_segment: Some(30_000),
            window_scale: Some(2),
            ..Tcp::default()
        };
        self.send(address, TCP, &syn.to_bytes(ends.port, port));
        let (reply, _) = self.next_segment();
        assert_eq!(reply.acknowledged, syn.sequence + 1);
        let sequence = reply.acknowledged;
        let acknowledged = reply.sequence.wrapping_add(1);
        let mut stream =
            (!reply.has(RST)).then_some(Stream { ends, sequence, acknowledged, window: u16::MAX })?;
        self.write(&mut stream, 0, &[]);
        Some(stream)
    }

    fn write(&mut self, stream: &mut Stream, flags: u8, data: &[u8]) {
        let Stream { ends, sequence, acknowledged, window } = *stream;
        let tcp = Tcp { sequence, acknowledged, flags: ACK | flags, window, ..Tcp::default() };
        self.send(*ends.remote.ip(), TCP, &[&tcp.to_bytes(ends.port, ends.remote.port())[..], data].concat());
        stream.sequence = sequence.wrapping_add(data.len() as u32 + u32::from(tcp.has(wire::FIN)));
    }

    /// Returns the data, and the flag that ended it.
    #[track_caller]
    fn read_to_end(&mut self, stream: &mut Stream) -> (Vec<u8>, u8) {
        let mut all = Vec::new();
        loop {
            let (tcp, data) = self.next_segment();
            if tcp.sequence == stream.acknowledged {
                stream.acknowledged =
                    tcp.sequence.wrapping_add(data.len() as u32 + u32::from(tcp.has(wire::FIN)));
                all.extend(data);
                if !tcp.has(RST) {
                    self.write(stream, 0, &[]);
                }
                if tcp.has(wire::FIN | RST) {
                    return (all, tcp.flags & !ACK);
                }
            }
        }
    }

    #[track_caller]
    fn ask(&mut self, query: &[u8]) -> Vec<u8> {
        self.send(GATEWAY_ADDRESS, UDP, &udp(DNS_SERVER.port(), query));
        self.next().1.split_off(8)
    }

    #[track_caller]
    fn resolve(&mut self, name: &str) -> Option<Ipv4Addr> {
        let reply = self.ask(&query(name, 1));
        (reply[7] > 0).then(|| Ipv4Addr::from(*reply.last_chunk::<4>().unwrap()))
    }
}
