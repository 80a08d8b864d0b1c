//! What keeps the host's memory and disk from running out, and a stuck VMM from stopping the rest.

use std::time::Duration;

use crate::size::{MIB, Size};

/// The most VMs whose memory is written at once, for suspends, snapshots and checkpoints. More wait.
pub const MAX_SAVES_AT_ONCE: usize = 4;
/// A layer goes to the disk in steps of this size, and at most two steps wait in memory.
pub const WRITE_STEP: Size = Size(8 * MIB);
/// Work that follows a start is put off for this long, so that the VM's first command has the CPUs.
pub const FIRST_COMMAND_TIME: Duration = Duration::from_millis(400);
/// For this long after a fork, a VM spends memory and a process to make its next one quick.
pub const NEXT_FORK_SECONDS: u64 = 120;
/// How many VMMs the daemon keeps ready for the next starts.
pub const SPARE_VMMS: usize = 2;
/// For how many snapshots and cached boots it also keeps one that has loaded them, and for how long.
pub const MAX_STANDBYS: usize = 4;
pub const STANDBY_SECONDS: u64 = 600;
/// The most that a merge of layers may copy into RAM. A larger one is written to the disk.
pub const MAX_MERGE_IN_RAM: Size = Size(32 * MIB);
/// With less than this free, a disk counts as full: guests' writes wait, and no layer is written.
pub const DISK_FLOOR: Size = Size(16 * MIB);
/// What the daemon sets aside, so that it can write its records when other programs fill the disk.
pub const DISK_RESERVE: Size = Size(16 * MIB);
/// What a new VM, snapshot or image needs above the floor, beside the room to suspend the running VMs.
pub const DISK_FOR_NEW_WORK: Size = Size(16 * MIB);
/// How full the disk may be before caches are evicted, unless `storageBudget` says otherwise.
pub const CACHE_DISK_PERCENT: u8 = 90;
/// How long a VM or snapshot is safe from eviction after it was made or used.
pub const EVICTION_GRACE_SECONDS: u64 = 120;
/// How long a VMM may make no progress before the verb that waits for it fails, unless
/// `vmmTimeoutSeconds` says otherwise.
pub const VMM_TIMEOUT_SECONDS: u64 = 30;
/// What is set aside on the real disk, so that an emulated host can go on when other programs fill it.
pub const EMULATOR_DISK_RESERVE: Size = Size(64 * MIB);
