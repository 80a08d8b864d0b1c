//! The rule of `Idempotency-Key`, which Ramet's API and E2B's share: a key belongs to one request, and one try of
//! that request runs at a time. Each API stores what came of a request in a table of its own.

use ramet_base::error::{Error, Result};
use ramet_base::locks::{ExclusiveLock, LockTable};
use ramet_protocol::api::Code;

pub const KEY_HEADER: &str = "Idempotency-Key";

/// A request with a key, as it is stored. Both parts are hashes.
#[derive(Clone)]
pub struct KeyedRequest {
    pub key: String,
    pub fingerprint: String,
}

/// What an earlier try has stored under a key.
pub trait EarlierTry {
    fn fingerprint(&self) -> Option<&str>;
}

/// The keys that have a try under way.
#[derive(Default)]
pub struct KeyLocks(LockTable<String>);

impl KeyedRequest {
    /// The parts of `request` must include the key, so that a guess at a secret in the body cannot be checked
    /// without it.
    pub fn new(key: &str, request: &[&[u8]]) -> Self {
        Self { key: hash(&[key.as_bytes()]), fingerprint: hash(request) }
    }

    /// Returns what was found under the key, unless it is of another request.
    pub fn check<T: EarlierTry>(&self, found: Option<T>) -> Result<Option<T>> {
        match found {
            Some(earlier) if earlier.fingerprint() != Some(&self.fingerprint) => Err(Error::new(
                Code::KeyConflict,
                format!("this {KEY_HEADER} belongs to another request; use a new key for each"),
            )),
            found => Ok(found),
        }
    }
}

impl KeyLocks {
    /// Waits until no other try has the key, and then has `find` read what earlier ones have stored under it.
    pub async fn claim<T: EarlierTry>(
        &self,
        request: &KeyedRequest,
        find: impl FnOnce(&str) -> Result<Option<T>>,
    ) -> Result<(ExclusiveLock, Option<T>)> {
        let lock = self.0.exclusive(&request.key).await;
        Ok((lock, request.check(find(&request.key)?)?))
    }
}

fn hash(parts: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(part);
    }
    hasher.finalize().to_string()
}
