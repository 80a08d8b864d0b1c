//! The host's side of a VM's network. A [`Link`] is a [`Nat`] or a [`Tap`]; neither starts a thread
//! or blocks.
//!
//! The NAT has a TCP of its own, as a general stack such as smoltcp keeps two buffers for each
//! socket, looks at every socket for each packet, and cannot use segmentation offload. This one
//! faces only the guest, over a link that seldom loses a frame. It leaves congestion to the host's
//! kernel, and moves data straight between the guest's buffers and the host's sockets.

pub mod dns;
#[cfg(any(test, feature = "fuzzing"))]
mod fake;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod nat;
mod policy;
mod tap;
mod tcp;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use frame::is_traffic;
pub use nat::{Config, Nat};
pub use tap::Tap;

/// Carries frames: each a virtio-net header (virtio 1.2, 5.1.6) and then an Ethernet frame.
pub trait Link: Send {
    /// The MTU that the guest is told.
    fn mtu(&self) -> u16;

    /// Has an edge whenever [`Link::poll`] should be called.
    fn event(&self) -> BorrowedFd<'_>;

    /// Begins a turn by handling the host's events. Returns whether some are left for another turn.
    fn poll(&mut self, now: Instant, offloads: Offloads) -> bool;

    /// Takes a frame from the guest.
    fn send(&mut self, frame: &[IoSlice]) -> Result<(), Malformed>;

    /// False if [`Link::receive`] is sure to have nothing.
    fn may_have_frames(&self) -> bool;

    /// Puts a frame for the guest in `room`, and returns its length. It writes nothing beyond that,
    /// and leaves the header's number of buffers to the device.
    fn receive(&mut self, room: &mut [IoSliceMut]) -> Option<usize>;

    // A link that knows nothing of the guest's flows has no use for the rest.

    fn configure(&mut self, _config: Config) {}

    /// The guest has reset its device.
    fn reset(&mut self) {}

    fn save(&self) -> LinkState {
        LinkState::default()
    }

    fn load(&mut self, _state: &LinkState) {}

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

/// The work that the guest does not need done on the frames that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub checksum: bool,
    /// Whether the guest takes oversized segments of TCP over IPv4. It needs `checksum`.
    pub segmentation: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinkState {
    /// One for each connection that the guest believes it has.
    resets: Vec<Reset>,
    /// What the guest has resolved, oldest first.
    answers: Vec<(Ipv4Addr, String)>,
}

impl LinkState {
    /// Drops the saved DNS answers. A forged one could tie a name that the policy allows to any address.
    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }
}

/// The two ends of a flow, as the guest sees them. For a ping, `port` is its identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ends {
    port: u16,
    remote: SocketAddrV4,
}

/// A TCP reset that the guest is owed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reset {
    ends: Ends,
    sequence: u32,
    acknowledged: u32,
}
