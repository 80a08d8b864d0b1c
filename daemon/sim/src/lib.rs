//! A simulated hypervisor, for tests that need no guest.
//!
//! A [`Simulator`] is a [`ramet_machine::Hypervisor`] whose processes live in memory. Each [`Process`] answers the
//! VMM's API, keeps a real but tiny folder, and has an agent. A test decides what its guest does, and when it
//! crashes or stalls. [`fixtures`] records a snapshot to create VMs from, or a VM that exists already.
//!
//! Nothing here has a socket or a thread of its own, so it works on tokio's paused clock, together with
//! [`ramet_base::clock::simulate`]. A process belongs to no runtime either. Dropping an engine's runtime is
//! therefore like killing a daemon: the processes stay, and the next engine adopts them.

mod agent;
pub mod fixtures;
mod folder;
mod guest;
mod process;
mod routes;
mod simulator;
mod stream;

pub use process::Process;
pub use simulator::Simulator;
pub use stream::AgentStream;
