//! The table of the requests that had an `Idempotency-Key`, with their replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use ramet_base::clock::unix_seconds;
use ramet_base::error::Result;
use ramet_base::locks::ExclusiveLock;
use ramet_base::random;
use ramet_machine::audience::Audiences;
use ramet_protocol::limits::{MAX_STORED_REPLIES_BYTES, MAX_STORED_REPLY_BYTES};
use ramet_store::requests::RequestRecord;
use ramet_store::{Attempt, Database};
use tracing::warn;

use crate::idempotency::{EarlierTry, KEY_HEADER, KeyLocks, KeyedRequest};

/// Old replies are dropped each time that this much has been stored.
const TRIM_STEP_BYTES: usize = MAX_STORED_REPLIES_BYTES / 8;

pub struct StoredReplies {
    /// The clients that wait for each key's request.
    pub audiences: Audiences,
    database: Arc<Database>,
    locks: KeyLocks,
    untrimmed_bytes: AtomicUsize,
}

impl EarlierTry for RequestRecord {
    fn fingerprint(&self) -> Option<&str> {
        Some(&self.fingerprint)
    }
}

impl StoredReplies {
    pub fn new(database: Arc<Database>) -> Self {
        Self {
            audiences: Audiences::default(),
            database,
            locks: KeyLocks::default(),
            // How much earlier daemons stored since their last trim is not known.
            untrimmed_bytes: AtomicUsize::new(TRIM_STEP_BYTES),
        }
    }

    /// Fails if the key belongs to another request. It does not wait for that one to end.
    pub fn check(&self, request: &KeyedRequest) -> Result<()> {
        request.check(self.find(&request.key)?).map(drop)
    }

    /// See [`KeyLocks::claim`].
    pub async fn claim(&self, request: &KeyedRequest) -> Result<(ExclusiveLock, Option<RequestRecord>)> {
        self.locks.claim(request, |key| self.find(key)).await
    }

    /// Records the first try of a request.
    pub fn begin(&self, request: &KeyedRequest) -> Result<Attempt> {
        let KeyedRequest { key, fingerprint } = request.clone();
        let record = self.database.begin_request(key, fingerprint, random()?, unix_seconds())?;
        Ok(Attempt::keyed(self.database.clone(), &record, false))
    }

    pub fn retry(&self, earlier: &RequestRecord) -> Attempt {
        Attempt::keyed(self.database.clone(), earlier, true)
    }

    /// Records the answer. A failure is only logged: the work is done, so the client gets its reply anyway.
    pub async fn finish(&self, key: &str, status: StatusCode, reply: Option<&[u8]>, needs_flush: bool) {
        if let Err(error) = self.store(key, status, reply, needs_flush).await {
            warn!("cannot store the reply to an {KEY_HEADER}: {error}");
        }
    }

    fn find(&self, key: &str) -> Result<Option<RequestRecord>> {
        self.database.request(key, unix_seconds())
    }

    async fn store(
        &self,
        key: &str,
        status: StatusCode,
        reply: Option<&[u8]>,
        needs_flush: bool,
    ) -> Result<()> {
        let reply = reply.filter(|reply| reply.len() <= MAX_STORED_REPLY_BYTES);
        self.database.finish_request(key, status.as_u16(), reply)?;
        let untrimmed = self.untrimmed_bytes.fetch_add(reply.map_or(0, <[u8]>::len), Ordering::Relaxed);
        if untrimmed >= TRIM_STEP_BYTES {
            self.untrimmed_bytes.store(0, Ordering::Relaxed);
            self.database.trim_replies(MAX_STORED_REPLIES_BYTES)?;
        }
        if needs_flush {
            return self.database.sync().await;
        }
        self.database.sync_in_background();
        Ok(())
    }
}
