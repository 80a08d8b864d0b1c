//! Replacing a VM's state with a snapshot: at a rollback, or after a crash.

pub mod recover;
pub mod successor;
pub mod undo;
