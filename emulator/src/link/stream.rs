//! One forwarded connection, as one end of the link sees it.
//!
//! Its two directions end apart from each other, so that a half-close gets through, and so does the
//! reply of a server that closes before it has read the whole request.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use ramet_protocol::limits::FORWARD_WINDOW_BYTES;
use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{SendFlags, Shutdown, getpeername, send, shutdown};

use super::frame::{Frame, MAX_PAYLOAD_BYTES, StreamId};
use super::{Link, lock};

pub struct Stream {
    id: StreamId,
    passes_resets: bool,
    socket: OnceLock<OwnedFd>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// What the peer sent and the socket has yet to take.
    inbox: Vec<u8>,
    /// How much was sent to the peer and not yet credited.
    in_flight: usize,
    peer_finished: bool,
    peer_refuses: bool,
    peer_was_reset: bool,
}

impl Stream {
    pub fn new(id: StreamId, passes_resets: bool) -> Self {
        Self { id, passes_resets, socket: OnceLock::new(), state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn on_data(&self, bytes: &[u8]) -> io::Result<()> {
        self.change(|state| {
            if state.inbox.len() + bytes.len() > FORWARD_WINDOW_BYTES {
                return Err(io::Error::other("a stream overran its window"));
            }
            state.inbox.extend_from_slice(bytes);
            Ok(())
        })
    }

    pub fn on_credit(&self, count: u32) {
        self.change(|state| state.in_flight = state.in_flight.saturating_sub(count as usize));
    }

    pub fn on_finish(&self) {
        self.change(|state| state.peer_finished = true);
    }

    pub fn on_refuse(&self) {
        self.change(|state| state.peer_refuses = true);
        // Wakes the thread that reads the socket.
        if let Some(socket) = self.socket.get() {
            let _ = shutdown(socket, Shutdown::Read);
        }
    }

    pub fn on_reset(&self) {
        self.change(|state| (state.peer_was_reset, state.peer_finished) = (true, true));
        self.on_refuse();
    }

    /// Copies between the socket and the link until both directions have ended.
    pub fn carry(&self, link: &Link, socket: OwnedFd) {
        let socket = self.socket.get_or_init(|| socket).as_fd();
        thread::scope(|scope| {
            let delivery = thread::Builder::new().spawn_scoped(scope, || {
                if self.deliver(link, socket).is_err() {
                    let _ = link.send(&Frame::Refuse(self.id));
                }
                if lock(&self.state).peer_was_reset {
                    // Closing it is then a reset.
                    let _ = set_socket_linger(socket, Some(Duration::ZERO));
                } else {
                    let _ = shutdown(socket, Shutdown::Write);
                }
            });
            if delivery.is_ok() && self.collect(link, socket).is_ok() {
                let _ = link.send(&Frame::Finish(self.id));
            } else {
                self.abandon(link);
            }
        });
    }

    /// Ends both directions, on both sides.
    pub fn abandon(&self, link: &Link) {
        self.on_finish();
        if self.passes_resets {
            let _ = link.send(&Frame::Reset(self.id));
            return;
        }
        let _ = link.send(&Frame::Finish(self.id));
        let _ = link.send(&Frame::Refuse(self.id));
    }

    /// From the socket to the link.
    fn collect(&self, link: &Link, socket: BorrowedFd) -> io::Result<()> {
        loop {
            let has_room = |state: &State| state.in_flight + MAX_PAYLOAD_BYTES <= FORWARD_WINDOW_BYTES;
            if self.wait_until(|state| state.peer_refuses || has_room(state)).peer_refuses {
                return Ok(());
            }
            let mut bytes = Vec::with_capacity(MAX_PAYLOAD_BYTES);
            if retry_on_intr(|| rustix::io::read(socket, spare_capacity(&mut bytes)))? == 0 {
                // A reset is reported only once, and a write may have had it. It leaves the socket with no peer.
                if self.passes_resets && !lock(&self.state).peer_finished {
                    getpeername(socket)?;
                }
                return Ok(());
            }
            lock(&self.state).in_flight += bytes.len();
            link.send(&Frame::Data(self.id, bytes))?;
        }
    }

    /// From the link to the socket.
    fn deliver(&self, link: &Link, socket: BorrowedFd) -> io::Result<()> {
        let mut owed = 0;
        loop {
            let bytes =
                mem::take(&mut self.wait_until(|state| state.peer_finished || !state.inbox.is_empty()).inbox);
            if bytes.is_empty() {
                return Ok(());
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                rest = &rest[retry_on_intr(|| send(socket, rest, SendFlags::NOSIGNAL))?..];
            }
            // Each frame costs the emulated host an interrupt, so credit goes back in bulk.
            owed += bytes.len();
            if owed >= FORWARD_WINDOW_BYTES / 4 {
                link.send(&Frame::Credit(self.id, mem::take(&mut owed) as u32))?;
            }
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.changed.wait_while(lock(&self.state), |state| !ready(state));
        state.unwrap_or_else(PoisonError::into_inner)
    }
}
