//! One stream between a host client and a guest port: its phases, credit and shutdown.

use std::io::IoSlice;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ramet_protocol::limits::{MAX_VSOCK_BACKLOG_BYTES, VSOCK_BULK_THRESHOLD_BYTES, VSOCK_BULK_WINDOW_BYTES};
use vmm_sys_util::epoll::EventSet;

use super::client::{Client, Handshake};
use super::packet::{GUEST_CID, HOST_CID, Header, STREAM, op, shut};
use crate::virtio::Buffers;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The client has yet to name a port.
    Handshake,
    /// The guest is owed a `REQUEST`.
    RequestDue,
    /// The `REQUEST` has been sent, and the guest has yet to answer it.
    AwaitingResponse,
    Open,
    /// The guest is owed an `RST`.
    Resetting,
    /// The guest is done with it. It lasts until the client has its backlog.
    Closed,
}

pub struct Connection {
    client: Client,
    phase: Phase,
    host_port: u32,
    guest_port: u32,
    /// Whether it is queued for the guest's receive buffers.
    pub is_queued: bool,
    /// The length of the last read that found data.
    last_read: u32,
    bulk_permit: Option<Arc<()>>,

    // Credit (virtio 1.2, 5.10.6.3). The counts are of payload bytes, and wrap.
    guest_buffer: u32,
    guest_consumed: u32,
    sent: u32,
    received: u32,
    /// What `forwarded` was in the last packet to the guest.
    reported: u32,
    credit_is_due: bool,

    /// The `shut` flags that the guest has sent, that its client has seen, and that it was sent.
    guest_shut: u32,
    relayed_shut: u32,
    host_shut: u32,
}

impl Connection {
    pub fn new(socket: UnixStream, host_port: u32) -> Self {
        Self {
            client: Client::new(socket),
            phase: Phase::Handshake,
            host_port,
            guest_port: 0,
            is_queued: false,
            last_read: 0,
            bulk_permit: None,
            guest_buffer: 0,
            guest_consumed: 0,
            sent: 0,
            received: 0,
            reported: 0,
            credit_is_due: false,
            guest_shut: 0,
            relayed_shut: 0,
            host_shut: 0,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.client.backlog() == 0
    }

    /// Whether the guest has been told of this connection.
    fn is_known_to_guest(&self) -> bool {
        !matches!(self.phase, Phase::Handshake | Phase::RequestDue)
    }

    /// Whether a packet to this connection's host port is meant for it.
    pub fn owns(&self, header: &Header) -> bool {
        self.is_known_to_guest() && self.phase != Phase::Closed && header.src_port == self.guest_port
    }

    pub fn on_client_event(&mut self, events: EventSet) {
        self.client.notice(events);
        if self.phase == Phase::Handshake {
            match self.client.handshake() {
                Handshake::Incomplete => {}
                Handshake::Port(port) => (self.guest_port, self.phase) = (port, Phase::RequestDue),
                Handshake::Invalid => self.phase = Phase::Closed,
            }
        }
        self.relay_shutdown();
    }

    /// A driver starts with a reset, which must not turn away the clients that wait for it.
    pub fn on_device_reset(&mut self) {
        if self.is_known_to_guest() {
            self.phase = Phase::Closed;
            self.relay_shutdown();
        }
    }

    pub fn on_packet(&mut self, header: &Header, payload: &Buffers) {
        self.guest_buffer = header.buf_alloc;
        self.guest_consumed = header.fwd_cnt;
        match (self.phase, header.op) {
            (_, op::RST) => self.phase = Phase::Closed,
            (Phase::AwaitingResponse, op::RESPONSE) => {
                // The socket is empty, so this never enters the backlog, where it would count as credit.
                self.client.send(&mut [IoSlice::new(format!("OK {}\n", self.host_port).as_bytes())]);
                self.phase = Phase::Open;
            }
            (Phase::Open, op::RW) if self.may_receive(payload.len()) => {
                payload.read_with(|buffers| self.client.send(buffers));
                self.received = self.received.wrapping_add(header.len);
            }
            (Phase::Open, op::CREDIT_UPDATE) => {}
            (Phase::Open, op::CREDIT_REQUEST) => self.credit_is_due = true,
            (Phase::Open, op::SHUTDOWN) => {
                self.guest_shut |= header.flags & shut::BOTH;
                if self.guest_shut == shut::BOTH {
                    self.phase = Phase::Resetting;
                }
            }
            _ => self.phase = Phase::Resetting,
        }
        self.relay_shutdown();
    }

    pub fn wants_bulk_window(&self) -> bool {
        self.bulk_permit.is_none() && self.received >= VSOCK_BULK_THRESHOLD_BYTES
    }

    /// Gives the guest the bulk window for good: credit cannot be taken back.
    pub fn widen(&mut self, permit: Arc<()>) {
        self.bulk_permit = Some(permit);
        self.client.prepare_for_bulk();
        // Updates now come less often, so a guest that knew only the old window would wait for ever.
        self.credit_is_due = true;
    }

    /// How much room `next_packet` is likely to fill. Gathering buffers costs time, so this follows the traffic.
    pub fn read_size(&self) -> usize {
        if self.may_send() { self.last_read.saturating_mul(4).min(self.credit()) as usize } else { 0 }
    }

    /// Whether `next_packet` is worth one of the guest's buffers.
    pub fn has_packet(&self) -> bool {
        match self.phase {
            Phase::RequestDue | Phase::Resetting => true,
            Phase::Open => self.may_send() || self.due_shut() != self.host_shut || self.owes_credit(),
            Phase::Handshake | Phase::AwaitingResponse | Phase::Closed => false,
        }
    }

    /// The next packet for the guest, with its payload read straight into `room`, which is not empty.
    pub fn next_packet(&mut self, room: &Buffers) -> Option<Header> {
        let mut header = Header {
            src_cid: HOST_CID,
            dst_cid: GUEST_CID,
            src_port: self.host_port,
            dst_port: self.guest_port,
            kind: STREAM,
            buf_alloc: self.window(),
            fwd_cnt: self.forwarded(),
            ..Header::default()
        };
        if self.phase == Phase::Open && self.may_send() {
            let mut room = room.clone();
            room.truncate(self.credit() as usize);
            if let Some(length) = room.fill_with(|buffers| self.client.receive(buffers)) {
                header.len = length as u32;
                self.last_read = header.len;
                self.sent = self.sent.wrapping_add(header.len);
            }
        }
        (header.op, self.phase) = match self.phase {
            Phase::RequestDue => (op::REQUEST, Phase::AwaitingResponse),
            Phase::Resetting => (op::RST, Phase::Closed),
            Phase::Open if header.len > 0 => (op::RW, Phase::Open),
            Phase::Open if self.due_shut() != self.host_shut => {
                self.host_shut = self.due_shut();
                header.flags = self.host_shut;
                (op::SHUTDOWN, if self.host_shut == shut::BOTH { Phase::Closed } else { Phase::Open })
            }
            Phase::Open if self.owes_credit() => (op::CREDIT_UPDATE, Phase::Open),
            _ => return None,
        };
        self.reported = header.fwd_cnt;
        self.credit_is_due = false;
        Some(header)
    }

    /// How much the guest may send beyond what the client's socket has taken.
    fn window(&self) -> u32 {
        if self.bulk_permit.is_some() { VSOCK_BULK_WINDOW_BYTES } else { MAX_VSOCK_BACKLOG_BYTES }
    }

    fn credit(&self) -> u32 {
        self.guest_buffer.saturating_sub(self.sent.wrapping_sub(self.guest_consumed))
    }

    fn may_send(&self) -> bool {
        self.client.has_input() && self.guest_shut & shut::RECEIVE == 0 && self.credit() > 0
    }

    fn may_receive(&self, length: usize) -> bool {
        self.guest_shut & shut::SEND == 0 && self.client.backlog() + length <= self.window() as usize
    }

    fn forwarded(&self) -> u32 {
        self.received.wrapping_sub(self.client.backlog() as u32)
    }

    fn owes_credit(&self) -> bool {
        // Linux also keeps what it has in flight within its own buffer's size.
        let window = self.guest_buffer.min(self.window());
        self.credit_is_due || self.forwarded().wrapping_sub(self.reported) > window / 4
    }

    /// The `shut` flags that the guest should have been sent by now.
    fn due_shut(&self) -> u32 {
        let ended = self.client.has_ended();
        let stopped_reading = self.client.has_stopped_reading();
        let to_guest_is_over = ended || self.relayed_shut & shut::RECEIVE != 0;
        let to_client_is_over = stopped_reading || self.relayed_shut & shut::SEND != 0;
        match (ended, stopped_reading) {
            _ if to_guest_is_over && to_client_is_over => shut::BOTH,
            (true, _) => shut::SEND,
            (_, true) => shut::RECEIVE,
            _ => 0,
        }
    }

    /// Passes the guest's shutdown on to the client, behind the data that came before it.
    fn relay_shutdown(&mut self) {
        let over = matches!(self.phase, Phase::Resetting | Phase::Closed);
        let mut due = if over { shut::BOTH } else { self.guest_shut };
        if self.client.backlog() > 0 {
            due &= !shut::SEND;
        }
        match due & !self.relayed_shut {
            shut::RECEIVE => self.client.shut_down(Shutdown::Read),
            shut::SEND => self.client.shut_down(Shutdown::Write),
            shut::BOTH => self.client.shut_down(Shutdown::Both),
            _ => {}
        }
        self.relayed_shut |= due;
    }
}
