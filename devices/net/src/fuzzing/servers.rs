//! The host's side: a service and a resolver on loopback, which act only when they are told to.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::LazyLock;

use ramet_fuzz_kit::Input;
use ramet_protocol::net::{Base, HOST_NAME};

use super::{data_length, stream_bytes};
use crate::Config;
use crate::dns::message::{first_in_stream, with_length};
use crate::fake::config;

/// As they are in a message: two that are relayed, two that the NAT knows, and one that it refuses.
pub const NAMES: [&[u8]; 5] = [
    b"\x01a\x04test\0",
    b"\x01B\x04test\0",
    b"\x04host\x05ramet\x08internal\0",
    b"\x02db\x04test\0",
    b"\x01x\0",
];

/// They outlast a run, as new ones for each would use up the ports.
static SERVICE: LazyLock<Port> = LazyLock::new(Port::bind);
static RESOLVER: LazyLock<Port> = LazyLock::new(Port::bind);

/// One number for both protocols, as a rule covers both.
struct Port {
    tcp: TcpListener,
    udp: UdpSocket,
}

impl Port {
    fn bind() -> Self {
        let both = |_| {
            let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            Some(Self { udp: UdpSocket::bind(tcp.local_addr().unwrap()).ok()?, tcp })
        };
        let port = (0..100).find_map(both).unwrap();
        port.tcp.set_nonblocking(true).and(port.udp.set_nonblocking(true)).unwrap();
        port
    }

    fn accept(&self) -> Option<TcpStream> {
        let (stream, _) = self.tcp.accept().ok()?;
        stream.set_nonblocking(true).and(stream.set_nodelay(true)).unwrap();
        Some(stream)
    }
}

struct Accepted {
    stream: TcpStream,
    read: i64,
    written: i64,
}

pub struct Servers(Vec<Accepted>);

impl Servers {
    /// Drops what an earlier run left.
    pub fn new() -> Self {
        for port in [&SERVICE, &RESOLVER] {
            while port.accept().is_some() || port.udp.recv(&mut [0]).is_ok() {}
        }
        Self(Vec::new())
    }

    pub fn port(&self) -> u16 {
        SERVICE.tcp.local_addr().unwrap().port()
    }

    /// Names are allowed only on a port that is denied: they resolve, and no answer opens an address.
    pub fn config(&self, is_open: bool) -> Config {
        let service = format!("127.0.0.1:{}", self.port());
        let host = format!("{HOST_NAME}:1");
        let allow: Vec<_> = ["*.test:1", &host].into_iter().chain(is_open.then_some(&*service)).collect();
        Config {
            servers: vec![RESOLVER.tcp.local_addr().unwrap(); 2],
            hosts: [("db.test".to_owned(), Ipv4Addr::LOCALHOST)].into(),
            ..config(Base::None, &allow, &[":1"])
        }
    }

    /// `is_exact` says that the guest has sent nothing but [`stream_bytes`].
    pub fn serve_stream(&mut self, input: &mut Input, is_exact: bool) {
        let new = std::iter::from_fn(|| SERVICE.accept());
        self.0.extend(new.map(|stream| Accepted { stream, read: 0, written: 0 }));
        let index = input.below(self.0.len().max(1));
        let Some(Accepted { stream, read, written }) = self.0.get_mut(index) else { return };
        match input.below(8) {
            0..4 => *written += stream.write(stream_bytes(*written, data_length(input))).unwrap_or(0) as i64,
            4 | 5 => {
                let mut bytes = vec![0; 64 << 10];
                while let Ok(count @ 1..) = stream.read(&mut bytes) {
                    let is_right = bytes[..count] == *stream_bytes(*read, count);
                    assert!(is_right || !is_exact, "the server got other bytes after {read}");
                    *read += count as i64;
                }
            }
            6 => drop(stream.shutdown(Shutdown::Write)),
            _ => drop(self.0.remove(index)),
        }
    }

    pub fn echo(&self, input: &mut Input) {
        if let Ok((_, client)) = SERVICE.udp.recv_from(&mut [0]) {
            SERVICE.udp.send_to(stream_bytes(0, data_length(input)), client).unwrap();
        }
    }

    pub fn resolve(&self, input: &mut Input) {
        let mut bytes = [0; 512];
        if let Ok((length, client)) = RESOLVER.udp.recv_from(&mut bytes) {
            RESOLVER.udp.send_to(&answer(&bytes[..length], input), client).unwrap();
        } else if let Some(mut stream) = RESOLVER.accept()
            && let Ok(length) = stream.read(&mut bytes)
            && let Some(query) = first_in_stream(&bytes[..length])
        {
            // The NAT may have given up.
            let _ = stream.write_all(&with_length(&answer(query, input)));
        }
    }
}

/// Addresses and aliases, for the name that was asked or another.
fn answer(query: &[u8], input: &mut Input) -> Vec<u8> {
    let mut reply = query.to_vec();
    let count = input.below(4);
    (reply[2], reply[3], reply[7]) = (0x81, input.usually(0) as u8, count as u8);
    for _ in 0..count {
        let owner = if input.flag() { input.pick(&NAMES) } else { &[0xc0, 12] };
        let address = [input.pick(&[203, 127, 10]), 0, 113, input.byte()];
        let (kind, data) = if input.flag() { (5, input.pick(&NAMES)) } else { (1, &address[..]) };
        reply.extend([owner, &[0, kind, 0, 1, 0, 0, 0, 1, 0, data.len() as u8], data].concat());
    }
    if input.flag() {
        input.spoil(&mut reply);
    }
    reply
}
