//! The limits of checkpoints, recovery, guarded commands and races.

/// How many checkpoints of each sort a VM keeps unless it says.
pub const DEFAULT_KEPT_CHECKPOINTS: u32 = 10;
pub const MAX_KEPT_CHECKPOINTS: u32 = 1000;
/// The longest time between two checkpoints, and the greatest age that can be named for one.
pub const MAX_CHECKPOINT_SECONDS: u64 = 365 * 24 * 3600;
/// How often a VM comes back by itself in one hour. Each time keeps a disk.
pub const MAX_RECOVERIES_PER_HOUR: u64 = 10;
/// With this many disks kept from its crashes, a VM no longer comes back by itself.
pub const MAX_KEPT_DISKS: u64 = 100;
pub const MAX_RETRIES: u32 = 100;
/// The wait before the first retry, unless the request says.
pub const DEFAULT_BACKOFF_MS: u64 = 1000;
/// The wait doubles up to this, and no request can name more.
pub const MAX_BACKOFF_MS: u64 = 300_000;
/// The most commands in a race.
pub const MAX_RACERS: usize = 32;
/// How much of each command's output a race returns.
pub const MAX_RACE_OUTPUT_BYTES: usize = 1 << 20;
