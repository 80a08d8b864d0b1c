//! The engine's locks, in the order in which they are taken.
//!
//! A task waits only for a lock that is further down [`Locks`] than all that it holds. Any other it only *tries* to
//! take. The gate comes before them and never waits; the locks of the lower crates come after them.
//!
//! The exceptions:
//! - A task may lock a VM or a snapshot that it is about to make at any time, as a fork does its children.
//! - A rebuild waits for that of its base snapshot, and a builder for the next build step. Neither waits backwards.
//! - A create keeps its base snapshot's shared lock while it waits for `builds` or `cache_keys`.
//! - A guarded command or a race keeps a checkpoint's shared lock while it waits for its VM, whose holder may want
//!   that checkpoint too. So a delete of a checkpoint does not queue: neither of the two ever waits behind it.

use ramet_base::locks::LockTable;
use ramet_base::progress::Claims;
use ramet_base::shutdown::Closing;
use ramet_protocol::agent::CallId;
use ramet_protocol::api::{SnapshotId, VmId};

/// The key of a lock that serves both VMs and snapshots.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Vm(VmId),
    Snapshot(SnapshotId),
}

pub struct Locks {
    /// Bringing back folders that have no record.
    pub unrecorded: tokio::sync::Mutex<()>,
    /// A guarded command or a race. Two in one VM would undo each other's work, so nobody waits for this.
    pub steps: LockTable<VmId>,
    /// Recording the exit of one command, and the checkpoint that follows it.
    pub commands: LockTable<(VmId, String)>,
    /// One call of a guest, which the guest may send again while it is under way.
    pub calls: LockTable<(VmId, CallId)>,
    /// One create, which its client may send again while it is under way.
    pub creates: LockTable<Subject>,
    /// Rebuilding the VM or the snapshot with this id from its recipe.
    pub rebuilds: LockTable<String>,
    /// Fetching from the bucket.
    pub pulls: LockTable<Subject>,
    /// Sending a VM to the bucket, so that an older state cannot overtake a newer one.
    pub pushes: LockTable<VmId>,
    /// Making the cached boot or the snapshot with this cache key.
    pub cache_keys: LockTable<String>,
    /// Building the cached layer with this key.
    pub builds: Claims<String>,
    /// Preparing a standby. Nobody waits for this.
    pub standbys: LockTable<SnapshotId>,
    /// See [`crate::vm_lock::VmLock`].
    pub vms: LockTable<VmId>,
    /// Shared while a snapshot is read, and exclusive while it is written or removed.
    pub snapshots: LockTable<SnapshotId>,
}

impl Locks {
    pub fn new(closing: Closing) -> Self {
        Self {
            unrecorded: Default::default(),
            steps: LockTable::default(),
            commands: LockTable::default(),
            calls: LockTable::default(),
            creates: LockTable::default(),
            rebuilds: LockTable::default(),
            pulls: LockTable::default(),
            pushes: LockTable::default(),
            cache_keys: LockTable::default(),
            builds: Claims::new(closing),
            standbys: LockTable::default(),
            vms: LockTable::default(),
            snapshots: LockTable::default(),
        }
    }
}
