//! The host's side of a VM's network. A [`Link`] is a [`Nat`] or a [`Tap`]; neither starts a thread
//! or blocks.

pub mod dns;
#[cfg(any(test, feature = "fuzzing"))]
mod fake;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod nat;
mod policy;
mod state;
mod tap;
mod tcp;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::time::Instant;

pub use frame::{Malformed, Offloads, is_traffic};
pub use nat::{Config, Nat};
pub use state::LinkState;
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
