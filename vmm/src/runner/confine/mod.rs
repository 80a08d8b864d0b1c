//! What a runner gives up: first as a process, before it reads its orders, and then thread by thread,
//! before its guest's first instruction.

mod filters;
mod process;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

pub use filters::Role;
pub use process::confine_process;
use ramet_snapshot::Context;

use super::die;
use crate::Result;

/// A runner's one variable. Before glibc shrinks any heap but its first, it opens a file in /proc.
pub const ONE_HEAP: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.arena_max=1");

/// Starts a runner's threads. Each holds a sender until its filter is on.
pub struct Spawner(Sender<Infallible>, Receiver<Infallible>);

impl Spawner {
    pub fn new() -> Self {
        let (unconfined, all) = channel();
        Self(unconfined, all)
    }

    pub fn spawn(
        &self,
        role: Role,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let unconfined = self.0.clone();
        let run = move || {
            filters::apply(role).unwrap_or_else(|error| die(error));
            drop(unconfined);
            work();
        };
        Ok(std::thread::Builder::new().name(name.to_owned()).spawn(run).doing("start a thread")?)
    }

    /// Confines the calling thread, and returns once every other is confined too. It has no error to
    /// return, since that would drop the caller's pause and let the guest run.
    pub fn finish(self) {
        filters::apply(Role::Main).unwrap_or_else(|error| die(error));
        drop(self.0);
        let Err(_all_are_dropped) = self.1.recv();
    }
}
