//! One VMM process and its guest.
//!
//! [`Machines`] starts or finds a [`Vmm`], which is the daemon's handle on one process. A [`guest::Guest`] has the
//! typed calls of that guest's agent. Neither decides anything about a VM: that is the engine's job.
//!
//! There are two seams. Every process is reached through a [`Hypervisor`], which a test replaces with a simulated
//! one. Every guest is reached through a [`Connector`], so a guest need not be on this host.

pub mod activity;
pub mod audience;
mod calls;
pub mod cgroup;
mod connector;
pub mod conversations;
mod frames;
pub mod guest;
mod hypervisor;
mod kvm;
mod machines;
pub mod meter;
mod presence;
mod vmm;

pub use calls::CallConnection;
pub use connector::{Connection, Connector};
pub use hypervisor::{Hypervisor, VmmProcess};
pub use kvm::{Kvm, Vsock};
pub use machines::Machines;
pub use presence::{Gone, Presence};
pub use vmm::{Greeting, Vmm, network, recorded_end, remove_sockets, vanished};
