//! What a runner gives up: first as a process, before it reads its orders, and then thread by thread,
//! before its guest's first instruction.

mod filters;
mod process;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use filters::Filter;
pub use filters::Role;
pub use process::{Confined, confine_process};
use ramet_snapshot::Context;

use super::die;
use crate::Result;

/// The runner's only environment variable. It keeps glibc to one heap, because glibc opens a file in /proc
/// before it shrinks any other.
pub const ONE_HEAP: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.arena_max=1");

type Work = Box<dyn FnOnce() + Send>;

/// Starts a runner's threads.
pub struct Spawner {
    /// Each thread holds one of these until its filter is on.
    unconfined: Sender<Infallible>,
    all_confined: Receiver<Infallible>,
    main_filter: Filter,
    /// The threads that have yet to be given their work. Those that get none end.
    waiting: Vec<(Role, Sender<Work>, JoinHandle<()>)>,
}

impl Spawner {
    pub fn new() -> Result<Self> {
        let (unconfined, all_confined) = channel();
        Ok(Self { unconfined, all_confined, main_filter: Filter::of(Role::Main)?, waiting: Vec::new() })
    }

    /// Starts and confines the thread that the next [`Self::spawn`] for `role` will use.
    pub fn start_ahead(&mut self, role: Role, name: &str) -> Result<()> {
        let waiting = self.start(role, name)?;
        self.waiting.push(waiting);
        Ok(())
    }

    pub fn spawn(
        &mut self,
        role: Role,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let ready = self.waiting.iter().position(|(waiting, ..)| *waiting == role);
        let (_, sender, thread) = match ready {
            Some(index) => self.waiting.swap_remove(index),
            None => self.start(role, name)?,
        };
        // The thread waits for this, or has ended the process.
        let _ = sender.send(Box::new(work));
        Ok(thread)
    }

    fn start(&self, role: Role, name: &str) -> Result<(Role, Sender<Work>, JoinHandle<()>)> {
        let unconfined = self.unconfined.clone();
        let (sender, work) = channel::<Work>();
        let run = move || {
            Filter::of(role).and_then(|filter| filter.apply()).unwrap_or_else(|error| die(error));
            drop(unconfined);
            work.recv().into_iter().for_each(|work| work());
        };
        Ok((
            role,
            sender,
            std::thread::Builder::new().name(name.to_owned()).spawn(run).doing("start a thread")?,
        ))
    }

    /// Confines the calling thread, and returns once every other is confined too. It has no error to
    /// return, since that would drop the caller's pause and let the guest run.
    pub fn finish(self) {
        self.main_filter.apply().unwrap_or_else(|error| die(error));
        drop(self.unconfined);
        let Err(_all_are_dropped) = self.all_confined.recv();
    }
}
