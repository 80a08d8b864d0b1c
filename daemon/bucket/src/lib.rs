//! Snapshots, VMs and their leases in S3 storage. `docs/guides/buckets.md` gives the bytes.
//!
//! A [`Bucket`] holds a VM's *state* as a tree of objects that are named by their content: the
//! state names layers, a layer names segments, and a segment says which chunk has each of its
//! pages. A [`SnapshotEntry`] or a [`Lease`] is the root of such a tree, and is written last.
//!
//! Whatever is read is untrusted: each object has a limit, and is checked against its name.

mod bucket;
mod conditions;
mod entries;
mod envelope;
mod error;
mod lease;
mod location;
mod lock;
mod prune;
mod pull;
mod push;
mod role;
pub mod s3;
mod tasks;
#[cfg(test)]
mod tests;
mod tree;

pub use bucket::{Bucket, Counters};
pub use entries::SnapshotEntry;
pub use envelope::{Key, ObjectName};
pub use error::{Error, Result};
pub use lease::{Holder, Lease, Saved, Version};
pub use location::Location;
pub use object_store;
pub use prune::Pruned;
pub use push::{Push, Pushed};
pub use role::Role;

/// Runs work that takes the CPU or the disk on a thread that may block.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::local)?
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes);
    filled.map(|()| bytes).map_err(|_| Error::local("no random numbers"))
}
