//! One query on its way to the host's resolvers, which are tried in turn. Each try has a socket of
//! its own, and so a port that a forger must guess.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, SocketType, recv, send};

use super::message::{Code, Question, first_in_stream, with_length};
use crate::nat::{FlowId, Poller};
use crate::wire::{Ends, MAX_PACKET_BYTES};

/// How long to wait for one server. It is shorter than a guest's own timeout, so that the guest still hears
/// from the next server.
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
const LAST_SERVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Who sent a query. It is forwarded over the same transport that it came by.
#[derive(Clone, Copy)]
pub enum Asker {
    Udp(Ends),
    Tcp(FlowId),
}

pub struct Query {
    pub question: Question,
    pub asker: Asker,
    pub deadline: Instant,
    /// The servers still to try, in reverse order.
    servers: Vec<SocketAddr>,
    socket: Option<OwnedFd>,
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Query {
    pub fn new(question: Question, asker: Asker, servers: &[SocketAddr], now: Instant) -> Self {
        let servers = servers.iter().rev().copied().collect();
        Self {
            question,
            asker,
            deadline: now,
            servers,
            socket: None,
            unsent: Vec::new(),
            received: Vec::new(),
        }
    }

    /// Does what can be done now, and returns the reply for the guest once there is one.
    pub fn advance(&mut self, id: FlowId, poller: &Poller, now: Instant) -> Option<Vec<u8>> {
        loop {
            let is_failure = |reply: &[u8]| Code::ServerFailure.is_in(reply) || Code::Refused.is_in(reply);
            match self.exchange() {
                Ok(reply) if self.servers.is_empty() || !is_failure(&reply) => return Some(reply),
                Err(Errno::AGAIN) if now < self.deadline => return None,
                _ => {}
            }
            let Some(server) = self.servers.pop() else {
                return Some(self.question.reply(Code::ServerFailure, None));
            };
            let (kind, message) = match self.asker {
                Asker::Udp(_) => (SocketType::DGRAM, self.question.message.clone()),
                Asker::Tcp(_) => (SocketType::STREAM, with_length(&self.question.message)),
            };
            self.socket = poller.connect(id, kind, None, server).ok();
            self.unsent = message;
            self.received = Vec::new();
            self.deadline = now + if self.servers.is_empty() { LAST_SERVER_TIMEOUT } else { SERVER_TIMEOUT };
        }
    }

    fn exchange(&mut self) -> Result<Vec<u8>> {
        let socket = self.socket.as_ref().ok_or(Errno::NOTCONN)?;
        while !self.unsent.is_empty() {
            let sent = send(socket, &self.unsent, SendFlags::NOSIGNAL)?;
            self.unsent.drain(..sent);
        }
        loop {
            let mut piece = Vec::with_capacity(MAX_PACKET_BYTES);
            recv(socket, spare_capacity(&mut piece), RecvFlags::empty())?;
            let reply = match self.asker {
                Asker::Udp(_) => Some(&piece[..]),
                Asker::Tcp(_) if piece.is_empty() => return Err(Errno::PIPE),
                Asker::Tcp(_) => {
                    self.received.extend(&piece);
                    first_in_stream(&self.received)
                }
            };
            if let Some(reply) = reply {
                return self.question.is_answered_by(reply).then(|| reply.to_vec()).ok_or(Errno::BADMSG);
            }
        }
    }
}
