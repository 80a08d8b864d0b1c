//! A command that `ramet vm exec` follows.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ramet_client::Client;
use ramet_client::websocket::Sender;
use ramet_protocol::agent::{Input, Started};

use crate::output::{self, tty};

/// Which try of the command is under way.
pub enum Attempt {
    First,
    /// A try has failed, and the next has not started.
    BackingOff,
    Retry(Started),
}

/// What the threads that serve one command share.
pub struct Session {
    pub client: Client,
    pub vm: String,
    pub sender: Mutex<Sender>,
    /// The first try, once it has started.
    pub started: OnceLock<Started>,
    pub attempt: Mutex<Attempt>,
    pub has_retries: bool,
    /// The command does not outlast this process.
    pub hangs_up: bool,
}

impl Session {
    pub fn send<T>(&self, action: impl FnOnce(&mut Sender) -> T) -> T {
        action(&mut self.sender.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits for the command to start, and does nothing if it has no terminal.
    pub fn send_size(&self) {
        if self.started.wait().tty {
            // A lost connection is reported by the receiver.
            self.send(|sender| tty::size().map(|size| sender.message(&Input::Resize(size))));
        }
    }

    pub fn attempt(&self) -> MutexGuard<'_, Attempt> {
        self.attempt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the command to start. Returns `None` between two tries.
    pub fn running(&self) -> Option<Started> {
        let first = self.started.wait();
        match &*self.attempt() {
            Attempt::First => Some(first.clone()),
            Attempt::BackingOff => None,
            Attempt::Retry(started) => Some(started.clone()),
        }
    }

    /// A command that its user interrupts is not tried again.
    pub fn signal(&self, signal: i32) {
        let running = self.running();
        if self.has_retries {
            // A lost connection is reported by the receiver.
            let _ = self.send(|sender| sender.message(&Input::End));
        }
        let Some(Started { id, .. }) = running else { return };
        if let Err(error) = self.client.signal_command(&self.vm, &id, signal) {
            output::report(&error);
        }
    }
}
