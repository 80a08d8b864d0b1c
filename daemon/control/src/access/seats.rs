//! How much of the daemon one identity can take at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use ramet_protocol::limits::{MAX_SSH_CHANNELS, MAX_TOKEN_FILE_REQUESTS, MAX_TOKEN_REQUESTS};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::locked;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    Request,
    /// Each is held in memory.
    File,
    SshChannel,
}

#[derive(Default)]
pub struct Seats(Mutex<HashMap<(String, Use), Weak<Semaphore>>>);

/// A place for one request, until its last clone is dropped.
#[derive(Clone)]
pub struct Seat {
    _permit: Arc<Option<OwnedSemaphorePermit>>,
}

impl Seats {
    /// Waits for a free one.
    pub async fn take(&self, identity: &str, kind: Use) -> Seat {
        Seat { _permit: Arc::new(self.row(identity, kind).acquire_owned().await.ok()) }
    }

    pub fn row(&self, identity: &str, kind: Use) -> Arc<Semaphore> {
        let count = match kind {
            Use::Request => MAX_TOKEN_REQUESTS,
            Use::File => MAX_TOKEN_FILE_REQUESTS,
            Use::SshChannel => MAX_SSH_CHANNELS,
        };
        let mut rows = locked(&self.0);
        rows.retain(|_, row| row.strong_count() > 0);
        let entry = rows.entry((identity.to_owned(), kind)).or_default();
        let row = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(count)));
        *entry = Arc::downgrade(&row);
        row
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_identity_that_has_all_its_seats_waits_and_holds_nobody_else_up() {
        let seats = Seats::default();
        let take = |identity, kind| seats.take(identity, kind).now_or_never();
        let mut taken: Vec<_> = (0..MAX_TOKEN_FILE_REQUESTS).map(|_| take("a", Use::File).unwrap()).collect();
        assert!(
            take("a", Use::File).is_none()
                && take("a", Use::Request).is_some()
                && take("b", Use::File).is_some()
        );
        taken.pop();
        assert!(take("a", Use::File).is_some());
    }
}
