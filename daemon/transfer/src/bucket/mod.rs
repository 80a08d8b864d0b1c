//! The daemon's side of a bucket: its credentials, its health, leases, and sending and fetching state.

mod buckets;
mod connect;
mod contents;
pub mod lease;
mod queue;
#[cfg(feature = "samples")]
mod sample;
mod state;
mod status;
mod vms;

pub use buckets::Buckets;
pub use contents::describe_entry;
pub use queue::ReplicaQueue;
pub use state::Offer;
pub use vms::{News, PortableVm};
