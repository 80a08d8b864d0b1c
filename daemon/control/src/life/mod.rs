//! What happens to VMs with nobody asking: they sleep when idle, wake when used or at an alarm, give
//! way when memory is short, and are evicted when storage is.

mod activity;
pub mod admission;
mod alarms;
pub mod eviction;
pub mod host_memory;
pub mod idle;
mod pressure;
mod recreate;
pub mod space;
mod wake;

use std::sync::Arc;

pub use activity::{Activity, Hold};
pub use alarms::{Alarms, parse_alarm};

use crate::Daemon;

/// Why Ramet suspended a VM that was not idle, as its `lastExit` says. Such a VM is never evicted.
pub const FOR_MEMORY: &str = "the host was short of memory";
pub const FOR_SHUTDOWN: &str = "the daemon shut down";

/// Call it once recovery has begun.
pub fn start(daemon: &Arc<Daemon>) {
    tokio::spawn(crate::history::forget_old(daemon.clone()));
    tokio::spawn(alarms::ring(daemon.clone()));
    tokio::spawn(pressure::guard(daemon.clone()));
    tokio::spawn(space::watch(daemon.clone()));
    tokio::spawn(eviction::keep_within_budget(daemon.clone()));
}
