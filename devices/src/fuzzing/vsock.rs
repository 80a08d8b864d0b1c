//! Packets for the vsock device, and the clients at its listener.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use ramet_fuzz_kit::Input;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use super::{LARGE, MAX_STEPS, Subject};
use crate::virtio::fake::{Driver, Part, WRITE};
use crate::vsock::Vsock;
use crate::vsock::packet::{GUEST_CID, HEADER_BYTES, HOST_CID, Header, STREAM, op};

const FIRST_HOST_PORT: u32 = 1024;

pub struct Clients {
    listener: SocketAddr,
    streams: Vec<UnixStream>,
}

impl Subject for Vsock {
    type Host = Clients;
    const QUEUE: usize = 1;

    fn make() -> (Self, Clients) {
        // The kernel picks an unused abstract name.
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
        rustix::net::listen(&socket, MAX_STEPS as i32).unwrap();
        let listener = UnixListener::from(socket);
        let clients = Clients { listener: listener.local_addr().unwrap(), streams: Vec::new() };
        (Self::new(listener).unwrap(), clients)
    }

    fn request(driver: &mut Driver<Self>, queue: usize, input: &mut Input) -> Vec<Part> {
        match queue {
            0 => return vec![driver.room(HEADER_BYTES + input.pick(&[1024, 1, 0]))],
            Self::QUEUE => {}
            // Always the same buffer, as one that comes back acknowledges a reset.
            _ => return vec![(LARGE, 4, WRITE)],
        }
        let operations =
            [op::RESPONSE, op::RW, op::SHUTDOWN, op::CREDIT_UPDATE, op::CREDIT_REQUEST, op::RST, op::REQUEST];
        let operation = input.pick(&operations);
        let length = input.pick(&[0, 9, 64 << 10, 200 << 10]);
        let mut header = Header {
            src_cid: GUEST_CID,
            dst_cid: HOST_CID,
            src_port: 52,
            dst_port: FIRST_HOST_PORT + input.pick(&[0, 0, 1, 2]),
            len: length,
            kind: STREAM,
            op: operation,
            flags: input.byte().into(),
            buf_alloc: input.usually(256 << 10) as u32,
            fwd_cnt: input.usually(0) as u32,
        }
        .encode()
        .to_vec();
        if input.rarely() {
            input.spoil(&mut header);
        }
        vec![driver.data(&header), (LARGE, length, 0)]
    }

    fn act(Clients { listener, streams }: &mut Clients, input: &mut Input) {
        if streams.is_empty() || input.rarely() {
            let mut stream = UnixStream::connect_addr(listener).unwrap();
            stream.set_nonblocking(true).unwrap();
            stream.write_all(if input.rarely() { input.bytes() } else { b"CONNECT 52\n" }).unwrap();
            return streams.push(stream);
        }
        let index = input.below(streams.len());
        // The device may have closed it.
        let _ = match input.below(8) {
            0 | 1 => streams[index].write_all(input.bytes()),
            2 => streams[index].write_all(&[1; 5000]),
            3..6 => streams[index].read(&mut vec![0; 120 << 10]).map(drop),
            6 => streams[index].shutdown(input.pick(&[Shutdown::Read, Shutdown::Write])),
            _ => streams.remove(index).shutdown(Shutdown::Both),
        };
    }
}
