//! A fake guest for the vsock device, and its tests.

mod restore;
mod streams;

use std::io::{Read, Write};
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use super::packet::HEADER_BYTES;
use super::*;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part, WRITE};

type Guest = Driver<Vsock>;

const RX: usize = 0;
const TX: usize = 1;
const EVENT: usize = 2;
const PORT: u32 = 52;
const RX_BUFFER_BYTES: usize = HEADER_BYTES + 4096;
const GUEST_BUFFER_BYTES: u32 = 256 << 10;

impl Subject for Vsock {
    const QUEUE: usize = TX;

    fn make() -> Self {
        // The kernel picks an unused abstract name.
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
        rustix::net::listen(&socket, 128).unwrap();
        Self::new(socket.into()).unwrap()
    }

    fn request(guest: &mut Guest) -> Vec<Part> {
        vec![guest.data(&packet(1, op::RST).encode())]
    }
}

suite!(Vsock);

/// A packet from the guest.
fn packet(host_port: u32, op: u16) -> Header {
    Header {
        src_cid: GUEST_CID,
        dst_cid: HOST_CID,
        src_port: PORT,
        dst_port: host_port,
        kind: STREAM,
        op,
        buf_alloc: GUEST_BUFFER_BYTES,
        ..Header::default()
    }
}

fn guest() -> Guest {
    let mut guest = Driver::started(Vsock::make());
    guest.fill(RX, 32, RX_BUFFER_BYTES);
    guest
}

fn text(length: usize) -> Vec<u8> {
    (0..length).map(|n| (n % 251) as u8).collect()
}

/// What a client can read now, and whether the stream then ends.
fn read(client: &mut UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let result = client.read_to_end(&mut bytes);
    assert!(result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock), "{result:?}");
    (bytes, result.is_ok())
}

impl Guest {
    fn fill(&mut self, queue: usize, count: usize, length: usize) {
        for _ in 0..count {
            let room = self.room(length);
            self.add(queue, &[room]);
        }
    }

    fn dial(&self, greeting: &[u8]) -> UnixStream {
        let address: SocketAddr = self.mmio.with(|vsock| vsock.listener.local_addr().unwrap());
        let mut client = UnixStream::connect_addr(&address).unwrap();
        client.set_nonblocking(true).unwrap();
        client.write_all(greeting).unwrap();
        client
    }

    /// An open connection, and its host port.
    fn connect(&mut self) -> (UnixStream, u32) {
        let mut client = self.dial(b"CONNECT 52\n");
        let port = self.expect(op::REQUEST).src_port;
        self.send(packet(port, op::RESPONSE), b"");
        assert_eq!(read(&mut client), (format!("OK {port}\n").into(), false));
        (client, port)
    }

    fn send(&mut self, header: Header, payload: &[u8]) {
        let header = Header { len: payload.len() as u32, ..header };
        let parts = [self.data(&header.encode()), self.data(payload)];
        self.add(TX, &parts);
        self.run();
        assert!(self.take_used(TX).is_some());
    }

    /// All packets, until the device has no more. Each buffer is handed back, as Linux does.
    fn receive(&mut self) -> Vec<(Header, Vec<u8>)> {
        let mut packets = Vec::new();
        loop {
            let before = packets.len();
            self.run();
            while let Some((address, length)) = self.take_used(RX) {
                let bytes = self.peek(address, length as usize);
                let header = Header::decode(&bytes).unwrap();
                assert_eq!(HEADER_BYTES + header.len as usize, bytes.len());
                packets.push((header, bytes[HEADER_BYTES..].to_vec()));
                self.add(RX, &[(address, RX_BUFFER_BYTES as u32, WRITE)]);
            }
            if packets.len() == before {
                return packets;
            }
        }
    }

    fn receive_data(&mut self) -> Vec<u8> {
        self.receive().into_iter().flat_map(|packet| packet.1).collect()
    }

    /// The one packet that the device has for the guest.
    #[track_caller]
    fn expect(&mut self, op: u16) -> Header {
        let packets = self.receive();
        assert_eq!(packets.iter().map(|packet| packet.0.op).collect::<Vec<_>>(), [op]);
        packets[0].0
    }
}
