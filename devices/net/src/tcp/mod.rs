//! One TCP connection of the guest, joined to one of the host.
//!
//! The NAT has a TCP of its own because a general stack, such as smoltcp, copies data through two buffers
//! that it keeps for each socket, and searches all sockets for each packet. This one faces only the guest,
//! over a link that seldom loses a frame. It leaves congestion control to the host's kernel, and moves data
//! straight between the guest's buffers and the host's sockets, in segments of up to 64 KiB.

mod download;
mod peer;
mod upload;

use std::io::{IoSlice, IoSliceMut};
use std::time::{Duration, Instant};

use ramet_protocol::exchange::Exchange;
use ramet_protocol::limits::MAX_ANSWER_WAIT;
use rustix::event::epoll::EventFlags;
use rustix::io::Result;

use crate::dns::session::Session;
use crate::frame::{self, Room};
use crate::nat;
use crate::state::Reset;
use crate::wire::{ACK, Ends, FIN, IP_BYTES, PSH, RST, SYN, TCP_BYTES, Tcp};
use download::Download;
pub use peer::Peer;
use upload::{Upload, WINDOW_SCALE};

/// It doubles each time. A guest that is merely slow is far likelier than a loss.
const RETRANSMIT_AFTER: Duration = Duration::from_secs(1);
/// A guest says nothing when it forgets a connection that it has closed, so it is asked this often.
const PROBE_AFTER: Duration = Duration::from_secs(30);
const MAX_UNANSWERED: u32 = 10;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The guest's SYN is answered only once the peer has accepted.
    Connecting,
    Accepting {
        syn_due: bool,
    },
    Open,
    /// The guest has finished and forgotten the connection, but the peer has yet to get all of it.
    Draining,
    /// The guest is owed a reset.
    Failed,
    Over,
}

pub struct Connection {
    ends: Ends,
    peer: Peer,
    stage: Stage,
    first_sequence: u32,
    upload: Upload,
    download: Download,
    /// The peer may have more than was sent.
    readable: bool,
    /// The peer has sent its FIN.
    peer_ended: bool,
    /// The peer's socket has failed. What came before that still goes to the guest.
    broken: bool,
    probe_due: bool,
    /// When the current wait for the guest began, and how many waits before it timed out.
    since: Instant,
    unanswered: u32,
    /// Follows requests and answers. It sees each byte once, however often that is retransmitted.
    exchange: Exchange,
    last_data: Instant,
}

impl Connection {
    pub fn new(ends: Ends, syn: &Tcp, peer: Peer, own_sequence: u32, now: Instant) -> Self {
        Self {
            ends,
            stage: if matches!(peer, Peer::Dns(_)) {
                Stage::Accepting { syn_due: true }
            } else {
                Stage::Connecting
            },
            peer,
            first_sequence: syn.sequence,
            upload: Upload::new(syn),
            download: Download::new(syn, own_sequence),
            readable: false,
            peer_ended: false,
            broken: false,
            probe_due: false,
            since: now,
            unanswered: 0,
            exchange: Exchange::default(),
            last_data: now,
        }
    }

    /// Whether the guest is using these ports for a new connection.
    pub fn is_replaced_by(&self, tcp: &Tcp) -> bool {
        tcp.has(SYN) && tcp.sequence != self.first_sequence
    }

    pub fn on_guest(&mut self, tcp: &Tcp, data: &[IoSlice], may_hold: bool, now: Instant) {
        if tcp.has(RST) {
            self.stage = if self.upload.ended && !self.broken { Stage::Draining } else { Stage::Over };
            return;
        }
        if let Stage::Accepting { syn_due } = &mut self.stage {
            *syn_due |= tcp.has(SYN);
            if tcp.has(ACK) && tcp.acknowledged == self.download.oldest {
                self.stage = Stage::Open;
            }
        }
        if self.stage != Stage::Open || !tcp.has(ACK) {
            return;
        }
        let in_flight = self.download.in_flight;
        let progress = self.download.acknowledge(&mut self.peer, tcp, data.is_empty() && !tcp.has(FIN));
        self.readable |= progress == Ok(false) && self.download.in_flight < in_flight;
        self.readable |= progress == Ok(true) && self.peer.rereads();
        if progress == Ok(true) || self.download.ever_sent == 0 || self.download.window == 0 {
            self.since = now;
            self.unanswered = 0;
        }
        if progress.is_err() {
            self.stage = Stage::Failed;
        } else if self.broken || self.take_data(tcp, data, may_hold, now).is_err() {
            self.break_off();
            // A guest that writes and does not read would never get to the reset.
            if !data.is_empty() && self.download.window == 0 {
                self.stage = Stage::Failed;
            }
        }
    }

    fn take_data(&mut self, tcp: &Tcp, data: &[IoSlice], may_hold: bool, now: Instant) -> Result<()> {
        let new = self.upload.take(&mut self.peer, tcp, data, may_hold)?;
        for piece in frame::slices(data, new) {
            self.exchange.client_sent(&piece);
            self.last_data = now;
        }
        Ok(())
    }

    /// Whether the guest has sent a request, and the peer may yet send some of its answer.
    pub fn awaits_answer(&self, now: Instant) -> bool {
        let can_answer = self.stage == Stage::Open && !self.broken && !self.peer_ended;
        can_answer && self.exchange.may_await_answer() && now < self.last_data + MAX_ANSWER_WAIT
    }

    pub fn on_peer(&mut self, events: EventFlags, now: Instant) {
        if self.stage == Stage::Connecting {
            // A peer may accept, write and reset before the NAT looks.
            let failed = events.contains(EventFlags::ERR)
                && self.peer.peek(0, &mut [IoSliceMut::new(&mut [0])]) != Ok(1);
            self.stage = if failed { Stage::Failed } else { Stage::Accepting { syn_due: true } };
        }
        if events.contains(EventFlags::ERR) {
            self.break_off();
        }
        self.readable |= events.contains(EventFlags::IN);
        self.peer_ended |= events.contains(EventFlags::RDHUP) && !self.broken;
        if events.contains(EventFlags::OUT) && !self.broken {
            match self.upload.flush(&mut self.peer) {
                Ok(true) if self.stage == Stage::Draining => (self.since, self.unanswered) = (now, 0),
                Ok(_) => {}
                Err(_) => self.break_off(),
            }
        }
    }

    fn break_off(&mut self) {
        self.broken = true;
        self.readable = true;
    }

    pub fn dns_session(&mut self) -> Option<&mut Session> {
        match &mut self.peer {
            Peer::Dns(session) => Some(session),
            Peer::Socket { .. } => None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let backed_off = (RETRANSMIT_AFTER * (1 << self.unanswered)).min(PROBE_AFTER);
        let is_waiting = self.upload.ended || self.download.window == 0;
        match self.stage {
            Stage::Accepting { .. } => Some(self.since + backed_off),
            Stage::Open if self.download.ever_sent > 0 => Some(self.since + backed_off),
            Stage::Open if is_waiting => Some(self.since + PROBE_AFTER),
            Stage::Draining => Some(self.since + PROBE_AFTER),
            _ => None,
        }
    }

    pub fn on_deadline(&mut self, now: Instant) {
        self.since = now;
        self.unanswered += 1;
        match &mut self.stage {
            _ if self.unanswered > MAX_UNANSWERED => self.stage = Stage::Failed,
            Stage::Accepting { syn_due } => *syn_due = true,
            _ => {
                self.probe_due = self.download.ever_sent == 0 || self.download.window == 0;
                self.download.in_flight = 0;
                self.readable = true;
            }
        }
    }

    pub fn may_have_frames(&self) -> bool {
        match self.stage {
            Stage::Accepting { syn_due } => syn_due,
            Stage::Open => self.probe_due || self.upload.acknowledgements_due > 0 || self.may_download(),
            _ => false,
        }
    }

    fn may_download(&self) -> bool {
        self.readable && !self.download.has_sent_fin() && self.download.allowance(&self.peer) > 0
    }

    /// Puts the next segment in `room`, if there is one after all, and returns the frame's length.
    pub fn transmit(&mut self, room: &mut Room, now: Instant) -> Option<usize> {
        let scale = self.download.window_scale.map(|_| WINDOW_SCALE);
        let window = |scale: u8| u16::try_from(self.upload.window() >> scale).unwrap_or(u16::MAX);
        let mut tcp = Tcp {
            sequence: self.download.highest(),
            acknowledged: self.upload.expected,
            flags: ACK,
            window: window(scale.unwrap_or(0)),
            ..Tcp::default()
        };
        let mut data_bytes = 0;
        if let Stage::Accepting { .. } = self.stage {
            let max_segment = Some(nat::MTU - (IP_BYTES + TCP_BYTES) as u16);
            let sequence = self.download.oldest.wrapping_sub(1);
            tcp = Tcp {
                sequence,
                flags: SYN | ACK,
                window: window(0),
                max_segment,
                window_scale: scale,
                ..tcp
            };
            self.stage = Stage::Accepting { syn_due: false };
            self.since = now;
        } else if let Some((count, flag)) = self.may_download().then(|| self.fetch(room, now)).flatten() {
            if self.download.ever_sent == 0 {
                self.since = now;
            }
            tcp.sequence = self.download.next();
            tcp.flags = ACK | flag;
            data_bytes = count;
            self.download.sent(count + usize::from(flag == FIN));
        } else if std::mem::take(&mut self.probe_due) {
            tcp.sequence = self.download.oldest.wrapping_sub(1);
        } else if self.upload.acknowledgements_due == 0 {
            return None;
        }
        self.upload.acknowledgements_due = self.upload.acknowledgements_due.saturating_sub(1);
        Some(room.put_tcp(self.ends, tcp, data_bytes, self.download.max_segment))
    }

    /// Fills `room` with data, or finds the stream's end. Returns the length and the flag for that.
    fn fetch(&mut self, room: &mut Room, now: Instant) -> Option<(usize, u8)> {
        let mut place = room.tcp_data(self.download.allowance(&self.peer), self.download.max_segment);
        let peeked = self.peer.peek(self.download.in_flight as usize, &mut place);
        if let Ok(count @ 1..) = peeked {
            let repeated = self.download.ever_sent.saturating_sub(self.download.in_flight) as usize;
            for piece in frame::slices(&place, repeated.min(count)..count) {
                self.exchange.server_sent(&piece);
                self.last_data = now;
            }
            return Some((count, PSH));
        }
        self.readable = false;
        self.broken = self.broken || peeked.is_err();
        if self.peer_ended {
            if self.peer.rereads() && self.download.in_flight > 0 {
                return None;
            }
            self.download.fin = Some(self.download.next());
            return Some((0, FIN));
        }
        if self.broken {
            self.stage = Stage::Failed;
        }
        None
    }

    /// Whether nothing is left to do but, perhaps, to send [`Connection::last_words`].
    pub fn is_over(&self) -> bool {
        match self.stage {
            Stage::Open if self.download.has_sent_fin() => self.broken || self.is_closed(),
            // Neither side reads, so the guest would wait for ever to write.
            Stage::Open => self.broken && self.download.window == 0 && self.upload.is_held_back(),
            Stage::Draining => self.broken || self.upload.delivered,
            stage => matches!(stage, Stage::Failed | Stage::Over),
        }
    }

    fn is_closed(&self) -> bool {
        let is_settled = self.download.ever_sent == 0 && self.upload.acknowledgements_due == 0;
        self.download.has_sent_fin() && self.upload.delivered && is_settled
    }

    pub fn is_connecting(&self) -> bool {
        self.stage == Stage::Connecting
    }

    /// The reset that ends the connection for the guest, unless it has ended there.
    ///
    /// If the guest has lost data, the sequence number is ahead of what it expects. It then answers
    /// with a challenge (RFC 5961, 3.2), and that gets the exact reset, as any stray segment does.
    pub fn last_words(&self) -> Option<Reset> {
        let has_ended = matches!(self.stage, Stage::Draining | Stage::Over) || self.is_closed();
        let reset =
            Reset { ends: self.ends, sequence: self.download.highest(), acknowledged: self.upload.expected };
        (!has_ended).then_some(reset)
    }

    pub fn held_bytes(&self) -> usize {
        self.upload.held_bytes()
            + match &self.peer {
                Peer::Dns(session) => session.output.capacity(),
                Peer::Socket { .. } => 0,
            }
    }
}
