//! The NAT: each flow of the guest becomes a socket of this process.

mod datagram;
mod flows;
mod fragments;
mod outbound;
mod outbox;
mod poller;
mod refusals;
mod resolve;

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ramet_protocol::limits::MAX_NAT_BACKLOG_BYTES;
use ramet_protocol::net::{Egress, GUEST_MAC, Refusal};
use serde::{Deserialize, Serialize};

use crate::frame::Room;
use crate::policy::{Answers, Policy};
use crate::{Link, LinkState, Malformed, Offloads};
pub(crate) use flows::FlowId;
use flows::{Flow, Flows};
use fragments::Fragments;
use outbound::DNS_SERVER;
use outbox::Outbox;
use poller::EVENTS_PER_TURN;
pub(crate) use poller::Poller;
use refusals::Refusals;

/// As large as IPv4 allows, since a frame costs much the same whatever its size.
pub(crate) const MTU: u16 = 65_520;

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub egress: Egress,
    /// Where `host.ramet.internal` leads.
    pub host: Ipv4Addr,
    /// The resolvers, in the order in which they are tried.
    pub servers: Vec<SocketAddr>,
    /// Names that need no resolver.
    pub hosts: BTreeMap<String, Ipv4Addr>,
}

pub struct Nat {
    policy: Policy,
    servers: Vec<SocketAddr>,
    hosts: BTreeMap<String, Ipv4Addr>,
    flows: Flows,
    poller: Poller,
    outbox: Outbox,
    fragments: Fragments,
    refusals: Refusals,
    guest_mac: [u8; 6],
    offloads: Offloads,
    ip_id: u16,
    /// When this turn began.
    now: Instant,
}

impl Nat {
    /// `report` must not block.
    pub fn new(config: Config, report: Box<dyn FnMut(Refusal) + Send>) -> io::Result<Self> {
        let Config { egress, host, servers, hosts } = config;
        let now = Instant::now();
        Ok(Self {
            policy: Policy { egress, host, answers: Answers::default() },
            servers,
            hosts,
            flows: Flows::default(),
            poller: Poller::new()?,
            outbox: Outbox::default(),
            fragments: Fragments::default(),
            refusals: Refusals::new(report, now),
            guest_mac: GUEST_MAC,
            offloads: Offloads::default(),
            ip_id: 0,
            now,
        })
    }

    fn may_hold_more(&self) -> bool {
        self.flows.held_bytes() < MAX_NAT_BACKLOG_BYTES
    }

    /// Follows up whatever has just happened to a flow.
    fn settle(&mut self, id: FlowId) {
        match self.flows.get(id) {
            Some(Flow::Tcp(connection)) if connection.is_over() => self.end(id),
            _ => self.flows.index(id),
        }
        self.arm_timer();
    }

    fn arm_timer(&mut self) {
        if let Some(alarm) = self.flows.next_alarm() {
            self.poller.wake_by(alarm, self.now);
        }
    }

    fn end(&mut self, id: FlowId) {
        if let Some(Flow::Tcp(connection)) = self.flows.remove(id) {
            connection.last_words().inspect(|reset| self.outbox.reset(*reset));
        }
    }

    fn on_alarm(&mut self, id: FlowId) {
        let now = self.now;
        match self.flows.get(id).filter(|flow| flow.deadline().is_some_and(|deadline| deadline <= now)) {
            Some(Flow::Tcp(connection)) => connection.on_deadline(now),
            Some(Flow::Datagrams(_)) => self.end(id),
            Some(Flow::Query(_)) => self.advance_query(id),
            None => {}
        }
        self.settle(id);
    }

    fn next_frame(&mut self, room: &mut Room) -> Option<usize> {
        loop {
            if let Some(length) = self.outbox.deliver(room) {
                return Some(length);
            }
            let id = self.flows.next_ready()?;
            let mut length = None;
            match self.flows.get(id)? {
                Flow::Tcp(connection) => length = connection.transmit(room, self.now),
                Flow::Datagrams(datagrams) => {
                    datagrams.receive(self.now).into_iter().for_each(|packet| self.outbox.push(packet))
                }
                Flow::Query(_) => {}
            }
            self.settle(id);
            if length.is_some() {
                return length;
            }
        }
    }
}

impl Link for Nat {
    fn mtu(&self) -> u16 {
        MTU
    }

    fn event(&self) -> BorrowedFd<'_> {
        self.poller.event()
    }

    fn poll(&mut self, now: Instant, offloads: Offloads) -> bool {
        self.now = now;
        self.offloads = offloads;
        let events = self.poller.events(now);
        for &(id, flags) in &events {
            match self.flows.get(id) {
                Some(Flow::Tcp(connection)) => connection.on_peer(flags, now),
                Some(Flow::Datagrams(datagrams)) => datagrams.readable = true,
                Some(Flow::Query(_)) => self.advance_query(id),
                None => {}
            }
            self.settle(id);
        }
        for _ in 0..EVENTS_PER_TURN {
            let Some(id) = self.flows.pop_alarm(now) else { break };
            self.on_alarm(id);
        }
        self.arm_timer();
        events.len() == EVENTS_PER_TURN
    }

    fn send(&mut self, frame: &[IoSlice]) -> Result<(), Malformed> {
        self.take_frame(frame).ok_or(Malformed)
    }

    fn may_have_frames(&self) -> bool {
        !self.outbox.is_empty() || self.flows.any_ready()
    }

    fn receive(&mut self, pieces: &mut [IoSliceMut]) -> Option<usize> {
        self.ip_id = self.ip_id.wrapping_add(1);
        let mut room = Room { pieces, offloads: self.offloads, guest_mac: self.guest_mac, ip_id: self.ip_id };
        room.is_usable().then(|| self.next_frame(&mut room))?
    }

    /// Ends the flows that the new policy forbids.
    fn configure(&mut self, config: Config) {
        Config {
            egress: self.policy.egress,
            host: self.policy.host,
            servers: self.servers,
            hosts: self.hosts,
        } = config;
        let judge = |(id, key, _): (FlowId, Option<flows::Key>, &Flow)| {
            let key = key.filter(|key| key.1.remote != DNS_SERVER)?;
            Some((id, key, self.route(key).err()?))
        };
        for (id, key, reason) in self.flows.all().filter_map(judge).collect::<Vec<_>>() {
            self.refuse(key, reason);
            self.end(id);
        }
    }

    fn reset(&mut self) {
        self.flows.all().map(|(id, ..)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.end(id));
    }

    /// A guest whose SYN is unanswered sends it again, and so gets a connection of its own.
    fn save(&self) -> LinkState {
        let open = self.flows.all().filter_map(|(_, _, flow)| match flow {
            Flow::Tcp(connection) if !connection.is_connecting() => connection.last_words(),
            _ => None,
        });
        let resets = open.chain(self.outbox.resets.iter().copied()).collect();
        LinkState { resets, answers: self.policy.answers.oldest_first() }
    }

    fn load(&mut self, state: &LinkState) {
        state.resets.iter().for_each(|reset| self.outbox.reset(*reset));
        state.answers.iter().for_each(|(address, name)| self.policy.answers.remember(*address, name));
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        // A silent guest has no turns, which would leave the clock behind.
        let now = self.now.max(Instant::now());
        vec![
            ("flows", self.flows.count() as u64),
            ("awaiting", self.flows.all().filter(|(.., flow)| flow.awaits_answer(now)).count() as u64),
            ("refused", self.refusals.count),
            ("backlogBytes", self.flows.held_bytes() as u64),
            ("undelivered", self.outbox.lost),
        ]
    }
}
