//! What can be done to a VM or a snapshot. A verb records what it is about to make before it makes it, so that
//! [`crate::recovery`] can clear up after a daemon that dies half way.

pub mod budget;
pub mod change;
pub mod create;
pub mod delete;
pub mod fork;
mod make;
pub mod materialize;
pub mod network;
pub mod power;
pub mod reach;
pub mod rollback;
pub mod settings;
pub mod shutdown;
pub mod signal;
pub mod snapshot;
pub mod start;
pub mod wait;
mod wake_time;
