//! Snapshots and VMs in a bucket: push and pull, replication, and taking a VM over from another host.

pub mod replicate;
pub mod snapshots;
pub mod take_over;
#[cfg(test)]
mod tests;
pub mod vms;
pub mod watch;
