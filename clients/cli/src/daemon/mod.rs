//! Finding, starting and hosting the daemon.

pub mod autostart;
pub mod connect;
pub mod emulated;
pub mod packed;
pub mod supervisor;
pub mod tls;
