//! How much of the daemon one identity can take at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use ramet_base::locked;
use ramet_protocol::limits::{MAX_SSH_CHANNELS, MAX_TOKEN_FILE_REQUESTS, MAX_TOKEN_REQUESTS};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PermitKind {
    Request,
    /// A request whose file is held in memory.
    File,
    SshChannel,
}

#[derive(Default)]
pub struct Permits(Mutex<HashMap<(String, PermitKind), Weak<Semaphore>>>);

/// Lets one request run, until its last clone is dropped.
#[derive(Clone)]
pub struct Permit {
    _permit: Arc<Option<OwnedSemaphorePermit>>,
}

impl Permits {
    /// Waits for a free one.
    pub async fn take(&self, identity: &str, kind: PermitKind) -> Permit {
        Permit { _permit: Arc::new(self.row(identity, kind).acquire_owned().await.ok()) }
    }

    pub fn row(&self, identity: &str, kind: PermitKind) -> Arc<Semaphore> {
        let count = match kind {
            PermitKind::Request => MAX_TOKEN_REQUESTS,
            PermitKind::File => MAX_TOKEN_FILE_REQUESTS,
            PermitKind::SshChannel => MAX_SSH_CHANNELS,
        };
        let mut semaphores = locked(&self.0);
        semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
        let entry = semaphores.entry((identity.to_owned(), kind)).or_default();
        let semaphore = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(count)));
        *entry = Arc::downgrade(&semaphore);
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_identity_that_has_all_its_seats_waits_and_holds_nobody_else_up() {
        let permits = Permits::default();
        let take = |identity, kind| permits.take(identity, kind).now_or_never();
        let mut taken: Vec<_> =
            (0..MAX_TOKEN_FILE_REQUESTS).map(|_| take("a", PermitKind::File).unwrap()).collect();
        assert!(
            take("a", PermitKind::File).is_none()
                && take("a", PermitKind::Request).is_some()
                && take("b", PermitKind::File).is_some()
        );
        taken.pop();
        assert!(take("a", PermitKind::File).is_some());
    }
}
