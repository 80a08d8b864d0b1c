//! Virtio 1.x: the MMIO transport, split queues, and what a device must provide.

mod buffers;
#[cfg(test)]
pub(crate) mod conformance;
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(test), allow(dead_code))]
pub(crate) mod fake;
mod mmio;
mod queue;
mod registers;
mod room;
mod state;

use std::fmt::Debug;
use std::os::fd::RawFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use buffers::Buffers;
pub use mmio::Mmio;
pub use queue::{Queue, Request};
pub use registers::{QUEUE_NOTIFY, Registers};
pub use state::MmioState;

/// One kind of virtio device, apart from its transport.
pub trait Device: Send + 'static {
    type State: Clone + Debug + PartialEq + Serialize + DeserializeOwned;

    /// For error messages.
    const NAME: &'static str;
    /// The device ID (virtio 1.2, section 5).
    const ID: u32;
    /// The feature bits of this kind of device. The transport adds its own.
    const FEATURES: u64;
    /// The largest size of each queue: powers of two.
    const QUEUE_SIZES: &'static [u16];

    /// The configuration space. The transport keeps a copy, so that a vCPU never waits for it.
    fn config(&self) -> Vec<u8>;

    /// A descriptor that gets `process` called each time it becomes readable (edge-triggered).
    /// A device with several gathers them in an epoll of its own.
    fn host_event(&self) -> Option<RawFd> {
        None
    }

    /// A second such descriptor, for the timer of a rate limit.
    fn timer_event(&self) -> Option<RawFd> {
        None
    }

    /// Does the work that is ready, on all queues. It is called only while the driver is ready, and
    /// once when it becomes so. `features` are those that the driver accepted.
    fn process(&mut self, queues: &mut [Queue], features: u64) -> Turn;

    /// Forgets all that belonged to the driver.
    fn reset(&mut self);

    fn save(&self) -> Self::State;

    /// Takes on a saved state, or says what is wrong with it. Only [`Mmio::restore`] calls this.
    fn load(&mut self, state: &Self::State) -> Result<(), String>;

    fn counters(&self) -> Vec<(&'static str, u64)>;
}

/// How a call of [`Device::process`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The device waits for an event.
    Done,
    /// The device stopped to keep the call short, and wants another.
    Again,
}
