//! The gate that every verb passes, and that a shutdown closes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ramet_base::error::Result;
use ramet_base::locks::{ExclusiveLock, SharedLock};
use ramet_base::shutdown::{Closing, shutting_down};
use tokio::sync::{RwLock, watch};

#[derive(Clone, Copy)]
pub enum Priority {
    Normal,
    /// That of a kill or a delete, which a shutdown admits until its very end.
    Urgent,
}

#[derive(Default)]
pub struct Gate {
    /// Set while a shutdown waits for the verbs that are under way.
    pub closing: Closing,
    /// Each verb shares it, and a shutdown takes it exclusively.
    verbs: Arc<RwLock<()>>,
    /// The same for kills and deletes.
    urgent_verbs: Arc<RwLock<()>>,
    /// Set once a signal has told the daemon to end. Only kills and deletes are admitted after that, even
    /// between two tries at a shutdown.
    is_ending: AtomicBool,
    /// Set when a shutdown has suspended every VM.
    finished: watch::Sender<bool>,
}

impl Gate {
    pub fn admit(&self, priority: Priority) -> Result<SharedLock> {
        let gate = match priority {
            Priority::Normal if self.is_ending.load(Ordering::Relaxed) => return Err(shutting_down()),
            Priority::Normal => &self.verbs,
            Priority::Urgent => &self.urgent_verbs,
        };
        let admitted = gate.clone().try_read_owned().map_err(|_| shutting_down())?;
        if self.is_finished() { Err(shutting_down()) } else { Ok(admitted) }
    }

    /// Waits for the verbs that are under way. While the result lives, only kills and deletes are admitted.
    pub async fn close(&self) -> ExclusiveLock {
        self.closing.set(true);
        let closed = self.verbs.clone().write_owned().await;
        self.closing.set(false);
        closed
    }

    /// The same for kills and deletes.
    pub async fn close_to_urgent_verbs(&self) -> ExclusiveLock {
        self.urgent_verbs.clone().write_owned().await
    }

    /// From now on only kills and deletes are admitted, even if a shutdown fails.
    pub fn begin_ending(&self) {
        self.is_ending.store(true, Ordering::Relaxed);
    }

    /// From now on nothing is admitted.
    pub fn finish(&self) {
        self.finished.send_replace(true);
    }

    pub fn is_finished(&self) -> bool {
        *self.finished.borrow()
    }

    pub async fn until_finished(&self) {
        // The sender lives as long as `self`.
        let _ = self.finished.subscribe().wait_for(|finished| *finished).await;
    }
}
