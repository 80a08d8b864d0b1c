//! What every crate of the daemon shares: errors, settings, paths, locks, the log and the host.

pub mod actor;
pub mod clock;
pub mod config;
pub mod due;
pub mod error;
pub mod home;
pub mod host;
pub mod layout;
pub mod locks;
pub mod logging;
pub mod mask;
pub mod outbound;
pub mod proc;
pub mod process;
pub mod progress;
pub mod shutdown;
mod util;

pub use util::{blocking, locked, random};
