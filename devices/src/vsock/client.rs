//! The host's end of a connection: a Unix socket that is never waited for.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use ramet_protocol::limits::{MAX_VSOCK_HANDSHAKE_BYTES, VSOCK_BULK_WINDOW_BYTES};
use rustix::io::{self, Errno};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{RecvFlags, SendFlags, recv, recvmsg, sendmsg};
use vmm_sys_util::epoll::EventSet;

pub struct Client {
    socket: UnixStream,
    /// What the socket had no room for. It has no allocation while it is empty, except in a bulk transfer.
    backlog: VecDeque<u8>,
    is_bulk: bool,
    /// A read may find something. Events are edge-triggered, so this holds until one does not.
    readable: bool,
    /// The client has sent all that it will, though some may still be in the socket.
    hung_up: bool,
    /// All of that has been read.
    ended: bool,
    /// The client accepts no more data.
    stopped_reading: bool,
}

pub enum Handshake {
    Incomplete,
    Port(u32),
    Invalid,
}

impl Client {
    pub fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            backlog: VecDeque::new(),
            is_bulk: false,
            readable: true,
            hung_up: false,
            ended: false,
            stopped_reading: false,
        }
    }

    pub fn has_input(&self) -> bool {
        self.readable && !self.ended
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn has_stopped_reading(&self) -> bool {
        self.stopped_reading
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn prepare_for_bulk(&mut self) {
        self.is_bulk = true;
        self.backlog.reserve_exact((VSOCK_BULK_WINDOW_BYTES as usize).saturating_sub(self.backlog.len()));
        // Linux doubles the size. If it grants less, more goes through the backlog.
        let _ = set_socket_send_buffer_size(&self.socket, VSOCK_BULK_WINDOW_BYTES as usize / 2);
    }

    pub fn notice(&mut self, events: EventSet) {
        let closed = events.intersects(EventSet::HANG_UP | EventSet::ERROR);
        self.hung_up |= closed || events.contains(EventSet::READ_HANG_UP);
        self.readable |= self.hung_up || events.contains(EventSet::IN);
        if closed {
            self.stop_sending();
        } else if events.contains(EventSet::OUT) {
            self.send_backlog();
        }
    }

    /// Takes the `CONNECT` line once it is whole, and leaves what follows it in the socket.
    pub fn handshake(&mut self) -> Handshake {
        let mut bytes = [0; MAX_VSOCK_HANDSHAKE_BYTES];
        let peeked = recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT | RecvFlags::PEEK);
        let length = peeked.map_or(0, |(length, _)| length);
        let Some(end) = bytes[..length].iter().position(|&byte| byte == b'\n') else {
            return if self.hung_up || length == bytes.len() {
                Handshake::Invalid
            } else {
                Handshake::Incomplete
            };
        };
        let line = &mut bytes[..=end];
        let port = recv(&self.socket, &mut *line, RecvFlags::DONTWAIT)
            .ok()
            .and_then(|_| str::from_utf8(line).ok()?.strip_prefix("CONNECT ")?.trim_end().parse().ok());
        port.map_or(Handshake::Invalid, Handshake::Port)
    }

    /// Returns how many bytes it read, or `None` if the socket is empty or has ended.
    pub fn receive(&mut self, buffers: &mut [IoSliceMut]) -> Option<usize> {
        match recvmsg(&self.socket, buffers, &mut Default::default(), RecvFlags::DONTWAIT) {
            Ok(message) if message.bytes > 0 => return Some(message.bytes),
            Err(Errno::AGAIN) => self.readable = false,
            _ => self.ended = true,
        }
        None
    }

    /// Sends what the socket takes, and keeps the rest.
    pub fn send(&mut self, mut buffers: &mut [IoSlice]) {
        if self.backlog.is_empty() && !self.stopped_reading {
            match self.try_send(buffers) {
                Ok(sent) => IoSlice::advance_slices(&mut buffers, sent),
                Err(_) => self.stop_sending(),
            }
        }
        if !self.stopped_reading {
            buffers.iter().for_each(|buffer| self.backlog.extend(&**buffer));
        }
    }

    pub fn shut_down(&self, how: Shutdown) {
        // On a Unix socket this cannot fail, even when it is repeated.
        let _ = self.socket.shutdown(how);
    }

    fn send_backlog(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        let (front, back) = self.backlog.as_slices();
        match self.try_send(&[IoSlice::new(front), IoSlice::new(back)]) {
            Ok(sent) if sent == self.backlog.len() && !self.is_bulk => self.backlog = VecDeque::new(),
            Ok(sent) => _ = self.backlog.drain(..sent),
            Err(_) => self.stop_sending(),
        }
    }

    fn try_send(&self, buffers: &[IoSlice]) -> io::Result<usize> {
        match sendmsg(
            &self.socket,
            buffers,
            &mut Default::default(),
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        ) {
            Err(Errno::AGAIN) => Ok(0),
            result => result,
        }
    }

    fn stop_sending(&mut self) {
        self.stopped_reading = true;
        self.backlog = VecDeque::new();
    }
}

impl Drop for Client {
    /// Closing a socket with unread input would give the client `ECONNRESET` in place of the end of
    /// the stream. After the shutdown no more input can come, so the loop is short.
    fn drop(&mut self) {
        self.shut_down(Shutdown::Both);
        let mut unread = [0; 16 << 10];
        while matches!(recv(&self.socket, &mut unread, RecvFlags::DONTWAIT), Ok((1.., _))) {}
    }
}
