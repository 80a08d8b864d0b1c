//! The daemon: the record of VMs and snapshots, their lifecycle, and the HTTP API.

mod access;
pub mod actor;
pub mod agent;
mod attempt;
mod audience;
mod bucket;
mod budgets;
mod calls;
pub mod cgroup;
pub mod config;
mod daemon;
mod database;
pub mod durable;
mod e2b;
pub mod error;
mod events;
pub mod fetcher;
pub mod gateway;
pub mod guest;
mod history;
pub mod home;
pub mod http;
mod images;
pub mod imports;
mod layout;
mod life;
mod lifecycle;
pub mod listen;
pub mod logging;
mod mask;
mod meter;
pub mod metrics;
pub mod outbound;
pub mod ports;
pub mod process;
mod progress;
mod queue;
mod recovery;
mod secrets;
mod serve;
mod specs;
mod ssh;
pub mod tls;
pub mod transfer;
mod turn;
pub mod unrecorded;
mod verbs;
mod vmm;
mod webhooks;

use std::fmt::Display;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use daemon::Daemon;
pub use serve::{Options, serve};

use crate::error::{Error, Result};

/// Starts work that blocks, at once and on another thread. It runs to its end even if the future
/// is dropped.
fn blocking<T, F>(work: F) -> impl Future<Output = Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(Error::internal)? }
}

/// No code leaves what it locks half changed, so a panic elsewhere is no reason to fail here.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For what the operator should know of, and no event says.
fn log(message: impl Display) {
    logging::write(logging::Level::Warn, message);
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel fills a request of up to 256 bytes whole.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
