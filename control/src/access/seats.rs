//! How much of the daemon one identity can take at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use ramet_protocol::limits::{MAX_TOKEN_FILE_REQUESTS, MAX_TOKEN_REQUESTS};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::locked;

/// By identity, and by whether they are for files, each of which is held in memory.
#[derive(Default)]
pub struct Seats(Mutex<HashMap<(String, bool), Weak<Semaphore>>>);

/// A place for one request, until its last clone is dropped.
#[derive(Clone)]
pub struct Seat {
    _permit: Arc<Option<OwnedSemaphorePermit>>,
}

impl Seats {
    /// Waits for a free one.
    pub async fn take(&self, identity: &str, is_file: bool) -> Seat {
        let row = {
            let mut rows = locked(&self.0);
            rows.retain(|_, row| row.strong_count() > 0);
            let entry = rows.entry((identity.to_owned(), is_file)).or_default();
            let count = if is_file { MAX_TOKEN_FILE_REQUESTS } else { MAX_TOKEN_REQUESTS };
            let row = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(count)));
            *entry = Arc::downgrade(&row);
            row
        };
        Seat { _permit: Arc::new(row.acquire_owned().await.ok()) }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_identity_that_has_all_its_seats_waits_and_holds_nobody_else_up() {
        let seats = Seats::default();
        let take = |identity, is_file| seats.take(identity, is_file).now_or_never();
        let mut taken: Vec<_> = (0..MAX_TOKEN_FILE_REQUESTS).map(|_| take("a", true).unwrap()).collect();
        assert!(take("a", true).is_none() && take("a", false).is_some() && take("b", true).is_some());
        taken.pop();
        assert!(take("a", true).is_some());
    }
}
