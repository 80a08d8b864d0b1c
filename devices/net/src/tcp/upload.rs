//! The half of a connection that runs from the guest to its peer.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use rustix::io::Result;

use super::peer::Peer;
use crate::frame;
use crate::wire::{FIN, Tcp};

/// The most that waits here for a peer that does not read.
const WINDOW_BYTES: usize = 1 << 20;
pub const WINDOW_SCALE: u8 = 5;

#[derive(Default)]
pub struct Upload {
    /// The guest's next sequence number.
    pub expected: u32,
    pub acknowledgements_due: u8,
    /// The guest's FIN has come.
    pub ended: bool,
    /// The guest's FIN has been passed on to the peer.
    pub delivered: bool,
    /// What the guest was allowed to send, but the peer's socket has not taken.
    backlog: VecDeque<u8>,
    /// Data was dropped for lack of memory, so the guest is stopped until the socket takes more.
    starved: bool,
}

impl Upload {
    pub fn new(syn: &Tcp) -> Self {
        Self { expected: syn.sequence.wrapping_add(1), ..Self::default() }
    }

    pub fn window(&self) -> usize {
        if self.starved { 0 } else { WINDOW_BYTES - self.backlog.len() }
    }

    pub fn is_held_back(&self) -> bool {
        self.window() < WINDOW_BYTES
    }

    pub fn held_bytes(&self) -> usize {
        self.backlog.capacity()
    }

    /// `may_hold` says whether there is memory for more backlog. Returns the part of `data` that is
    /// new, and was taken.
    pub fn take(
        &mut self,
        peer: &mut Peer,
        tcp: &Tcp,
        data: &[IoSlice],
        may_hold: bool,
    ) -> Result<Range<usize>> {
        let length = frame::length(data);
        let seen = self.expected.wrapping_sub(tcp.sequence).cast_signed();
        // With neither data nor FIN, only a probe asks for an answer.
        if length > 0 || tcp.has(FIN) || seen > 0 {
            self.acknowledgements_due = self.acknowledgements_due.max(1);
        }
        let Some(mut done) = usize::try_from(seen).ok().filter(|seen| *seen <= length && !self.ended) else {
            return Ok(0..0);
        };
        let start = done;
        if done < length && self.backlog.is_empty() {
            done += peer.write(&frame::slices(data, done..length))?;
        }
        if done < length {
            let room = if may_hold { WINDOW_BYTES - self.backlog.len() } else { 0 };
            let end = length.min(done + room);
            frame::slices(data, done..end).iter().for_each(|piece| self.backlog.extend(&**piece));
            done = end;
            self.starved = !may_hold;
        }
        self.expected = tcp.sequence.wrapping_add(done as u32);
        if done == length && tcp.has(FIN) {
            self.expected = self.expected.wrapping_add(1);
            self.ended = true;
        }
        self.end_if_drained(peer).map(|()| start..done)
    }

    /// The peer may take more. Says whether it did.
    pub fn flush(&mut self, peer: &mut Peer) -> Result<bool> {
        let before = self.backlog.len();
        if before > 0 {
            let (front, back) = self.backlog.as_slices();
            let written = peer.write(&[IoSlice::new(front), IoSlice::new(back)])?;
            self.backlog.drain(..written);
            self.acknowledgements_due = self.acknowledgements_due.max((written > 0).into());
        }
        if self.backlog.is_empty() {
            self.backlog = VecDeque::new();
            if std::mem::take(&mut self.starved) {
                // One opens the window, and three more make the guest send again at once (RFC 5681, 3.2).
                self.acknowledgements_due = 4;
            }
        }
        self.end_if_drained(peer)?;
        Ok(self.backlog.len() < before)
    }

    fn end_if_drained(&mut self, peer: &mut Peer) -> Result<()> {
        if self.ended && self.backlog.is_empty() && !std::mem::replace(&mut self.delivered, true) {
            peer.end_writing()?;
        }
        Ok(())
    }
}
