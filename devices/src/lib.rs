//! The devices of a VM. They know nothing of KVM, start no thread and open no path.
//!
//! # The pause contract
//!
//! All work happens synchronously inside `MutEventSubscriber::process`, on an event loop's thread.
//! The VMM pauses a device by stopping the vCPUs and holding that thread between two calls.
//!
//! - No request is in flight between calls: each is either in the available ring or complete.
//! - A call does a bounded amount of work. If more remains, the device signals its own event.
//! - Only `process` writes to guest RAM, and it marks each page in the dirty bitmap after the write.
//!   A reader that clears the bitmap and then copies pages therefore misses nothing.
//! - `save` changes nothing, so the VM can go on afterwards.
//! - A restored device writes no RAM and raises no interrupt until its event loop runs.
//!
//! Nothing that a guest does panics a device. What makes no sense is dropped and counted.

pub mod balloon;
pub mod block;
pub mod entropy;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod net;
pub mod serial;
mod throttle;
pub mod virtio;
pub mod vsock;

use std::io;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// The guest's memory, with a bitmap of the pages that devices have written.
pub type GuestRam = vm_memory::GuestMemoryMmap<vm_memory::bitmap::AtomicBitmap>;

/// Each call is one edge on a device's interrupt line. A device makes one call at a time.
pub type Irq = Box<dyn Fn() + Send + Sync>;

/// Why a device could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    Host { action: &'static str, cause: io::Error },
    #[error("cannot restore the {device} device: {reason}")]
    BadState { device: &'static str, reason: String },
}

impl Error {
    fn host(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Host { action, cause }
    }
}

fn new_event() -> Result<EventFd, Error> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::host("create a device's event"))
}

fn signal(event: &EventFd) {
    // A write fails only if the counter is full, and then the event is signalled already.
    let _ = event.write(1);
}

fn clear(event: &EventFd) {
    // A read fails only if the event is clear already.
    let _ = event.read();
}
