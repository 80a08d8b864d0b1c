//! The limits of buckets.

pub const MAX_BUCKET_URL_BYTES: usize = 512;
/// Of a snapshot's entry or a VM's lease, which hold its settings.
pub const MAX_BUCKET_ENTRY_BYTES: usize = 4 << 20;
pub const MIN_BUCKET_KEY_BYTES: usize = 32;
pub const MAX_BUCKET_KEY_BYTES: u64 = 4096;
/// How long a start waits for a lease that it must have.
pub const LEASE_SECONDS: u64 = 10;
/// How long a start waits to learn whether a lease that it holds was taken by force.
pub const LEASE_CHECK_MILLIS: u64 = 300;
/// How often the bucket, and the lease of each running VM, is looked at.
pub const BUCKET_WATCH_SECONDS: u64 = 30;
/// The longest wait between two tries of replication while the bucket is unavailable.
pub const MAX_BUCKET_RETRY_SECONDS: u64 = 30;
/// The same, for a VM or snapshot that fails for a reason of its own.
pub const MAX_REPLICA_RETRY_SECONDS: u64 = 600;
/// How long a shutdown waits for replication, if the bucket answers.
pub const BUCKET_DRAIN_SECONDS: u64 = 120;
