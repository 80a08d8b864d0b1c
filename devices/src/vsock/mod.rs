//! The virtio socket device (virtio 1.2, 5.10), for streams that the host opens.
//!
//! A client connects to the listener and sends `CONNECT <port>\n`, which data may follow at once. It
//! reads `OK <number>\n` if the guest accepts, and the end of the stream if not. Clients wait while
//! the driver is not ready, and while [`MAX_VSOCK_CONNECTIONS`] are open. A connection that the guest
//! opens is refused. Connections are not saved: a restored guest is told that they are gone.

mod batch;
mod client;
mod connection;
pub(crate) mod packet;
mod reset;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use ramet_protocol::limits::{MAX_VSOCK_BULK_CONNECTIONS, MAX_VSOCK_CONNECTIONS};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vm_memory::GuestAddress;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::Error;
use crate::virtio::{Device, Queue, Turn};
use batch::Batch;
use connection::Connection;
use packet::{GUEST_CID, HOST_CID, Header, STREAM, op};
use reset::TransportReset;

/// Lower ports are privileged, and the one above means "any".
const HOST_PORTS: RangeInclusive<u32> = 1024..=u32::MAX - 1;
/// The listener's tag in the epoll. A client's tag is its host port.
const LISTENER: u64 = 0;
/// How many socket events, and how many new clients, one turn takes.
const BATCH: usize = 64;
/// Refusals beyond this are dropped. To stop reading the guest's packets instead could deadlock:
/// Linux stops reading ours while too many of its own replies wait.
const MAX_REFUSALS: usize = 2 * MAX_VSOCK_CONNECTIONS;

pub struct Vsock {
    listener: UnixListener,
    /// Whether the listener may hold clients. All events of `epoll` are edge-triggered.
    clients_wait: bool,
    epoll: Epoll,
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    /// The connections that have a packet for the guest. Each sends one batch and goes to the back.
    send_queue: VecDeque<u32>,
    /// The answers to packets that belong to no connection.
    refusals: VecDeque<Header>,
    /// Each connection that has the bulk window holds a clone.
    bulk_permits: Arc<()>,
    next_port: u32,
    transport_reset: TransportReset,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    accepted: u64,
    bytes_to_guest: u64,
    bytes_from_guest: u64,
    stray_packets: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockState {
    /// The guest remembers an old connection until its program closes it, so ports are not reused.
    next_port: u32,
    /// The buffer of a transport reset that the guest had been sent, and had not yet handed back.
    unacknowledged_reset: Option<u64>,
}

impl Vsock {
    pub fn new(listener: UnixListener) -> Result<Self, Error> {
        listener.set_nonblocking(true).map_err(Error::host("make the vsock listener non-blocking"))?;
        let epoll = Epoll::new().map_err(Error::host("create the vsock device's epoll"))?;
        let event = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, LISTENER);
        epoll
            .ctl(ControlOperation::Add, listener.as_raw_fd(), event)
            .map_err(Error::host("watch the vsock listener"))?;
        Ok(Self {
            listener,
            clients_wait: false,
            epoll,
            connections: BTreeMap::new(),
            send_queue: VecDeque::new(),
            refusals: VecDeque::new(),
            bulk_permits: Arc::default(),
            next_port: *HOST_PORTS.start(),
            transport_reset: TransportReset::Settled,
            counters: Counters::default(),
        })
    }

    fn poll_sockets(&mut self) -> Turn {
        let mut events = [EpollEvent::default(); BATCH];
        let Ok(count) = self.epoll.wait(0, &mut events) else { return Turn::Again };
        for event in &events[..count] {
            let port = event.data() as u32;
            if event.data() == LISTENER {
                self.clients_wait = true;
            } else if let Some(connection) = self.connections.get_mut(&port) {
                connection.on_client_event(event.event_set());
                self.review(port);
            }
        }
        if count == BATCH { Turn::Again } else { Turn::Done }
    }

    fn accept_clients(&mut self) -> Turn {
        for _ in 0..BATCH {
            if !self.clients_wait || self.connections.len() >= MAX_VSOCK_CONNECTIONS {
                return Turn::Done;
            }
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) => {
                    // When out of descriptors, try again in a later turn, which may have freed one.
                    self.clients_wait = error.kind() != ErrorKind::WouldBlock;
                    return Turn::Done;
                }
            };
            let port = self.take_port();
            // A new socket is writable, so its first event comes at once.
            let events = EventSet::IN | EventSet::OUT | EventSet::READ_HANG_UP | EventSet::EDGE_TRIGGERED;
            let event = EpollEvent::new(events, port.into());
            if self.epoll.ctl(ControlOperation::Add, socket.as_raw_fd(), event).is_ok() {
                self.connections.insert(port, Connection::new(socket, port));
                self.counters.accepted += 1;
            }
        }
        Turn::Again
    }

    fn take_port(&mut self) -> u32 {
        loop {
            let port = self.next_port;
            self.next_port = if port == *HOST_PORTS.end() { *HOST_PORTS.start() } else { port + 1 };
            if !self.connections.contains_key(&port) {
                return port;
            }
        }
    }

    fn take_packets(&mut self, queue: &mut Queue) {
        while let Some(mut request) = queue.pop() {
            let Some(header) = Header::take(&mut request.readable).filter(|it| it.src_cid == GUEST_CID)
            else {
                queue.reject(request);
                continue;
            };
            match self.connections.get_mut(&header.dst_port) {
                Some(connection)
                    if header.dst_cid == HOST_CID && header.kind == STREAM && connection.owns(&header) =>
                {
                    connection.on_packet(&header, &request.readable);
                    if connection.wants_bulk_window()
                        && Arc::strong_count(&self.bulk_permits) <= MAX_VSOCK_BULK_CONNECTIONS
                    {
                        connection.widen(self.bulk_permits.clone());
                    }
                    self.counters.bytes_from_guest += u64::from(header.len);
                    self.review(header.dst_port);
                }
                _ if header.op == op::RST => {}
                _ => self.refuse(&header),
            }
            queue.complete(request, 0);
        }
    }

    fn refuse(&mut self, header: &Header) {
        self.counters.stray_packets += 1;
        let refusal = header.refusal();
        if self.refusals.len() < MAX_REFUSALS && self.refusals.back() != Some(&refusal) {
            self.refusals.push_back(refusal);
        }
    }

    fn give_packets(&mut self, queue: &mut Queue) {
        while !(self.refusals.is_empty() && self.send_queue.is_empty())
            && let Some(mut batch) = Batch::start(queue)
        {
            let mut packet = self.refusals.pop_front();
            while packet.is_none()
                && let Some(port) = self.send_queue.pop_front()
            {
                if let Some(connection) = self.connections.get_mut(&port) {
                    connection.is_queued = false;
                    batch.grow(queue, connection.read_size());
                    packet = connection.next_packet(&batch.room);
                    self.review(port);
                }
            }
            self.counters.bytes_to_guest += packet.map_or(0, |header| u64::from(header.len));
            batch.finish(queue, packet);
        }
    }

    /// Ends a connection, or queues it for the guest's buffers, if its state now calls for that.
    fn review(&mut self, port: u32) {
        let Some(connection) = self.connections.get_mut(&port) else { return };
        if connection.is_finished() {
            if connection.is_queued {
                self.send_queue.retain(|&other| other != port);
            }
            // Closing the socket takes it out of the epoll.
            self.connections.remove(&port);
        } else if !connection.is_queued && connection.has_packet() {
            connection.is_queued = true;
            self.send_queue.push_back(port);
        }
    }
}

impl Device for Vsock {
    type State = VsockState;

    const NAME: &'static str = "vsock";
    const ID: u32 = VIRTIO_ID_VSOCK;
    const FEATURES: u64 = 0;
    const QUEUE_SIZES: &'static [u16] = &[256, 256, 16];

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().into()
    }

    fn host_event(&self) -> Option<RawFd> {
        Some(self.epoll.as_raw_fd())
    }

    fn process(&mut self, queues: &mut [Queue], _: u64) -> Turn {
        let [to_guest, from_guest, events] = queues else { unreachable!("there are three queue sizes") };
        self.transport_reset.advance(events);
        let polled = self.poll_sockets();
        self.take_packets(from_guest);
        if self.transport_reset == TransportReset::Settled {
            self.give_packets(to_guest);
        }
        // Accept last, so that new clients can use the slots that this turn has freed.
        let accepted = self.accept_clients();
        if polled == Turn::Again { polled } else { accepted }
    }

    fn reset(&mut self) {
        self.connections.retain(|_, connection| {
            connection.on_device_reset();
            !connection.is_finished()
        });
        self.send_queue.retain(|port| self.connections.contains_key(port));
        self.refusals.clear();
        self.transport_reset = TransportReset::Settled;
    }

    fn save(&self) -> VsockState {
        let unacknowledged_reset = match self.transport_reset {
            TransportReset::Sent(buffer) => Some(buffer.0),
            TransportReset::Settled | TransportReset::Due => None,
        };
        VsockState { next_port: self.next_port, unacknowledged_reset }
    }

    fn load(&mut self, state: &VsockState) -> Result<(), String> {
        if !HOST_PORTS.contains(&state.next_port) {
            return Err(format!("{} is not a host port", state.next_port));
        }
        self.next_port = state.next_port;
        // No connection is made while a reset is under way, so that reset serves for this restore too.
        self.transport_reset = match state.unacknowledged_reset {
            Some(buffer) => TransportReset::Sent(GuestAddress(buffer)),
            None => TransportReset::Due,
        };
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("openConnections", self.connections.len() as u64),
            ("acceptedConnections", self.counters.accepted),
            ("bytesToGuest", self.counters.bytes_to_guest),
            ("bytesFromGuest", self.counters.bytes_from_guest),
            ("strayPackets", self.counters.stray_packets),
        ]
    }
}
