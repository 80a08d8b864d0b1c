//! What each request does. A verb records what it is about to make before it makes it, so that
//! [`crate::recovery`] can clear up after a daemon that dies half way.

pub mod change;
pub mod create;
pub mod delete;
pub mod fork;
pub mod launch;
pub mod network;
pub mod power;
pub mod recreate;
pub mod rollback;
pub mod shutdown;
pub mod snapshot;
pub mod wait;
