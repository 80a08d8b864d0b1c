//! The half of a connection that runs from the peer to the guest. A loss is rare, so it is mended
//! by sending again all that is not acknowledged.

use rustix::io::Result;

use super::peer::Peer;
use crate::wire::Tcp;

/// What a SYN without the option means (RFC 9293, 3.7.1), and the least that Linux takes.
const DEFAULT_SEGMENT: u16 = 536;
const MIN_SEGMENT: u16 = 48;

pub struct Download {
    /// The oldest sequence number that the guest has not acknowledged.
    pub oldest: u32,
    /// From `oldest`: how much has been sent since the last rewind, and how much ever.
    pub in_flight: u32,
    pub ever_sent: u32,
    /// The sequence number of the FIN, once it has been sent.
    pub fin: Option<u32>,
    pub window: u32,
    pub window_scale: Option<u8>,
    pub max_segment: u16,
    duplicates: u8,
}

impl Download {
    /// `first` follows the sequence number of the NAT's SYN.
    pub fn new(syn: &Tcp, first: u32) -> Self {
        Self {
            oldest: first,
            in_flight: 0,
            ever_sent: 0,
            fin: None,
            window: syn.window.into(),
            window_scale: syn.window_scale,
            max_segment: syn.max_segment.unwrap_or(DEFAULT_SEGMENT).max(MIN_SEGMENT),
            duplicates: 0,
        }
    }

    pub fn next(&self) -> u32 {
        self.oldest.wrapping_add(self.in_flight)
    }

    /// What the guest expects next, unless it has lost something.
    pub fn highest(&self) -> u32 {
        self.oldest.wrapping_add(self.ever_sent)
    }

    pub fn has_sent_fin(&self) -> bool {
        self.fin == Some(self.next().wrapping_sub(1))
    }

    /// How much may be sent now. A sliver of the window waits for the acknowledgement that is due.
    pub fn allowance(&self, peer: &Peer) -> usize {
        let window = (self.window as usize).min(peer.max_in_flight());
        let free = window.saturating_sub(self.in_flight as usize);
        if free < (window / 4).min(self.max_segment.into()) { 0 } else { free }
    }

    pub fn sent(&mut self, count: usize) {
        self.in_flight += count as u32;
        self.ever_sent = self.ever_sent.max(self.in_flight);
    }

    /// Says whether the guest has acknowledged something new.
    pub fn acknowledge(&mut self, peer: &mut Peer, tcp: &Tcp, is_bare: bool) -> Result<bool> {
        let count = tcp.acknowledged.wrapping_sub(self.oldest);
        if count > self.ever_sent {
            return Ok(false);
        }
        let window = u32::from(tcp.window) << self.window_scale.unwrap_or(0);
        let is_same_window = std::mem::replace(&mut self.window, window) == window;
        if count == 0 {
            if is_bare && is_same_window && self.in_flight > 0 {
                self.duplicates = self.duplicates.saturating_add(1);
                if self.duplicates == 3 {
                    self.in_flight = 0;
                }
            }
            return Ok(false);
        }
        self.oldest = tcp.acknowledged;
        self.in_flight = self.in_flight.saturating_sub(count);
        self.ever_sent -= count;
        // What was sent twice brings duplicates too, which are no sign of a new loss.
        if self.duplicates < 3 || self.ever_sent == 0 {
            self.duplicates = 0;
        }
        let has_fin = self.fin == Some(self.oldest.wrapping_sub(1));
        peer.consume((count - u32::from(has_fin)) as usize).map(|()| true)
    }
}
