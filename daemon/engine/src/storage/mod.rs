//! The folders of VMs and snapshots: writing and removing them, and the disk space that they take.

pub mod adopt;
pub mod export;
pub mod garbage;
pub mod limit;
pub mod remove;
pub mod save;
pub mod space;
