//! One try at a request. Every try with the same idempotency key gives the same ids to what it makes, so a
//! later one finds what an earlier one left.

use std::sync::Arc;

use ramet_base::error::{Error, Result};
use ramet_base::random;
use ramet_protocol::api::{Code, SnapshotId, VmId};

use crate::database::Database;
use crate::requests::{RequestRecord, Seed};

#[derive(Clone)]
pub struct Attempt {
    seed: Seed,
    keyed: Option<Keyed>,
}

#[derive(Clone)]
struct Keyed {
    database: Arc<Database>,
    key: String,
    is_retry: bool,
    was_sent: bool,
}

impl Attempt {
    /// For a request with no key.
    pub fn fresh() -> Result<Self> {
        Ok(Self { seed: random()?, keyed: None })
    }

    pub fn keyed(database: Arc<Database>, record: &RequestRecord, is_retry: bool) -> Self {
        let keyed = Keyed { database, key: record.key.clone(), is_retry, was_sent: record.sent };
        Self { seed: record.seed, keyed: Some(keyed) }
    }

    /// Whether an earlier try may have done some or all of the work.
    pub fn is_retry(&self) -> bool {
        self.keyed.as_ref().is_some_and(|keyed| keyed.is_retry)
    }

    pub fn vm_id(&self, index: u32) -> VmId {
        VmId::from_random(self.derive(&format!("vm {index}")))
    }

    pub fn snapshot_id(&self) -> SnapshotId {
        SnapshotId::from_random(self.derive("snapshot"))
    }

    /// Such as `token-3f9c01ab77d2e410`.
    pub fn id(&self, kind: &str) -> String {
        format!("{kind}-{:016x}", u64::from_le_bytes(self.derive(kind)))
    }

    /// Without a key, the guest chooses.
    pub fn command_id(&self, index: u32) -> Option<String> {
        let id = u64::from_le_bytes(self.derive(&format!("command {index}")));
        self.keyed.as_ref().map(|_| format!("{id:016x}"))
    }

    /// Whether an earlier try may have given a command to the guest.
    pub fn was_sent(&self) -> bool {
        self.keyed.as_ref().is_some_and(|keyed| keyed.was_sent)
    }

    /// Returns once a later try would know of it, after a power cut too.
    pub async fn set_sent(&self, sent: bool) -> Result<()> {
        let Some(Keyed { database, key, .. }) = &self.keyed else { return Ok(()) };
        database.set_request_sent(key, sent)?;
        database.sync().await
    }

    /// Call this before work that a retry can neither find again nor safely repeat. It fails if an earlier
    /// try got this far.
    pub async fn only_once(&self) -> Result<()> {
        if self.was_sent() {
            let message = "an earlier try with this Idempotency-Key may have run it; see the VM's history, \
                           and use a new key to run it anyway";
            return Err(Error::new(Code::KeyConflict, message));
        }
        self.set_sent(true).await
    }

    fn derive<const N: usize>(&self, purpose: &str) -> [u8; N] {
        let mut bytes = [0; N];
        blake3::Hasher::new_keyed(&self.seed).update(purpose.as_bytes()).finalize_xof().fill(&mut bytes);
        bytes
    }
}
