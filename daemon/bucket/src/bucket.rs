//! The objects under one prefix.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::conditions::TagForm;
use crate::envelope::{self, FORMAT};
use crate::error::explain;
use crate::{Error, Key, Location, ObjectName, Result, blocking};

const MARKER: &str = "ramet.json";
const MAX_MARKER_BYTES: usize = 4096;

/// Counts the bytes of request and response bodies, as they went over the network.
#[derive(Debug, Default)]
pub struct Counters {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// Making one sends nothing, and a clone is cheap.
#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    location: Location,
    key: Option<Key>,
    /// Shared by all buckets that were given the same counters.
    totals: Arc<Counters>,
    /// The traffic of this value and its clones.
    pub(crate) own: Arc<Counters>,
    /// Set once the service has shown that it can keep leases.
    pub(crate) tag_form: Arc<OnceCell<TagForm>>,
}

/// The object that marks a prefix as Ramet's. A later format may add fields, and keeps these.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Marker {
    format: u32,
    key_check: Option<String>,
}

impl Bucket {
    pub fn new(
        store: Arc<dyn ObjectStore>,
        location: Location,
        key: Option<Key>,
        totals: Arc<Counters>,
    ) -> Self {
        Self { store, location, key, totals, own: Arc::default(), tag_form: Arc::default() }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Whether objects are encrypted. If so, only someone who has the key can have written what is read.
    pub fn is_encrypted(&self) -> bool {
        self.key.is_some()
    }

    /// The same bucket, whose own counts start at zero.
    pub fn counted_apart(&self) -> Self {
        Self { own: Arc::default(), ..self.clone() }
    }

    pub fn received_bytes(&self) -> u64 {
        self.own.received.load(Ordering::Relaxed)
    }

    /// Checks that the bucket answers, and that its format and key are ours. False if nothing has
    /// been put under the prefix yet.
    pub async fn check(&self) -> Result<bool> {
        let Some((bytes, _)) = self.get_bytes(MARKER, MAX_MARKER_BYTES).await? else { return Ok(false) };
        let marker: Marker =
            serde_json::from_slice(&bytes).map_err(|_| self.damaged(MARKER, "is not Ramet's"))?;
        envelope::check_format(marker.format).map_err(|fault| self.damaged(MARKER, &fault))?;
        let fault = match (marker.key_check, self.key.as_ref().map(Key::check)) {
            (theirs, ours) if theirs == ours => return Ok(true),
            (Some(_), Some(_)) => "is encrypted with another key",
            (Some(_), None) => "is encrypted; give its key",
            (None, _) => "is not encrypted; use it with no key, or use the key with another prefix",
        };
        Err(Error::Misused(format!("{} {fault}", self.location)))
    }

    /// As [`Self::check`], before a write.
    pub(crate) async fn prepare(&self) -> Result<()> {
        if self.check().await? {
            return Ok(());
        }
        match self.write_marker(PutMode::Create).await {
            Ok(true) => Ok(()),
            Ok(false) => self.check().await.map(drop),
            // The service has no conditional writes, which only leases need.
            Err(Error::Misused(_)) => self.write_marker(PutMode::Overwrite).await.map(drop),
            Err(error) => Err(error),
        }
    }

    /// False if the condition did not hold.
    async fn write_marker(&self, mode: PutMode) -> Result<bool> {
        Ok(self.put_bytes(MARKER, self.marker()?, mode).await?.is_some())
    }

    fn marker(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(&Marker { format: FORMAT, key_check: self.key.as_ref().map(Key::check) })
            .map_err(Error::local)
    }

    pub(crate) fn name_of(&self, content: &[u8]) -> ObjectName {
        ObjectName::of(self.key.as_ref(), content)
    }

    /// An object's content, and its ETag.
    pub(crate) async fn get(&self, path: &str, limit: usize) -> Result<Option<(Vec<u8>, Option<String>)>> {
        let found = self.get_bytes(path, envelope::wrapped_limit(limit)).await?;
        let Some((mut bytes, tag)) = found else { return Ok(None) };
        let bucket = self.clone();
        let path = path.to_owned();
        blocking(move || {
            let content = envelope::unwrap(bucket.key.as_ref(), &path, &mut bytes, limit);
            Ok(Some((content.map_err(|fault| bucket.damaged(&path, &fault))?, tag)))
        })
        .await
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, path: &str, content: &[u8]) -> Result<T> {
        ramet_snapshot::cbor::decode(content)
            .map_err(|error| self.damaged(path, &format!("is malformed: {error}")))
    }

    /// Returns the new ETag, or nothing if the condition did not hold.
    pub(crate) async fn put(
        &self,
        path: &str,
        content: Vec<u8>,
        mode: PutMode,
    ) -> Result<Option<Option<String>>> {
        let key = self.key.clone();
        let place = path.to_owned();
        let bytes = blocking(move || envelope::wrap(key.as_ref(), &place, &content)).await?;
        self.put_bytes(path, bytes, mode).await
    }

    pub(crate) async fn has(&self, path: &str) -> Result<bool> {
        Ok(self.unless_missing(self.store.head(&self.path(path)).await)?.is_some())
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        self.unless_missing(self.store.delete(&self.path(path)).await).map(drop)
    }

    /// What is directly in a folder, each with its name there.
    pub(crate) fn list(&self, folder: &str) -> BoxStream<'static, Result<(String, ObjectMeta)>> {
        let bucket = self.clone();
        let folder = self.path(folder);
        let all = self.store.list(Some(&folder)).map_err(move |error| bucket.failed(&error));
        let named = all.try_filter_map(move |meta| {
            let name = meta.location.as_ref().strip_prefix(&format!("{folder}/")).map(str::to_owned);
            std::future::ready(Ok(name.filter(|name| !name.contains('/')).map(|name| (name, meta))))
        });
        named.boxed()
    }

    pub(crate) async fn get_bytes(
        &self,
        path: &str,
        limit: usize,
    ) -> Result<Option<(Vec<u8>, Option<String>)>> {
        let Some(reply) = self.unless_missing(self.store.get(&self.path(path)).await)? else {
            return Ok(None);
        };
        let tag = reply.meta.e_tag.clone();
        let mut parts = reply.into_stream();
        let mut bytes = Vec::new();
        while let Some(part) = parts.try_next().await.map_err(|error| self.failed(&error))? {
            self.count(|counters| &counters.received, part.len());
            if bytes.len() + part.len() > limit {
                return Err(self.damaged(path, "is larger than any object of its kind"));
            }
            bytes.extend_from_slice(&part);
        }
        Ok(Some((bytes, tag)))
    }

    pub(crate) async fn put_bytes(
        &self,
        path: &str,
        bytes: Vec<u8>,
        mode: PutMode,
    ) -> Result<Option<Option<String>>> {
        use object_store::Error::{AlreadyExists, Precondition};
        let length = bytes.len();
        let has_condition = mode != PutMode::Overwrite;
        match self.store.put_opts(&self.path(path), bytes.into(), mode.into()).await {
            Ok(put) => {
                self.count(|counters| &counters.sent, length);
                Ok(Some(put.e_tag))
            }
            Err(error @ (AlreadyExists { .. } | Precondition { .. }))
                if has_condition && !lacks_bucket(&error) =>
            {
                Ok(None)
            }
            Err(error) if has_condition && explain(&error).starts_with("NotImplemented") => {
                Err(self.keeps_no_leases("has no conditional writes"))
            }
            Err(error) => Err(self.failed(&error)),
        }
    }

    fn path(&self, path: &str) -> Path {
        self.location.prefix().split('/').chain(path.split('/')).collect()
    }

    fn count(&self, which: impl Fn(&Counters) -> &AtomicU64, bytes: usize) {
        for counters in [&self.totals, &self.own] {
            which(counters).fetch_add(bytes as u64, Ordering::Relaxed);
        }
    }

    fn unless_missing<T>(&self, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(error @ object_store::Error::NotFound { .. }) if !lacks_bucket(&error) => Ok(None),
            result => result.map(Some).map_err(|error| self.failed(&error)),
        }
    }

    fn failed(&self, error: &object_store::Error) -> Error {
        Error::Unavailable(format!("{} is unavailable: {}", self.location, explain(error)))
    }

    pub(crate) fn damaged(&self, path: &str, fault: &str) -> Error {
        Error::Damaged(format!("{}/{path} {fault}", self.location))
    }
}

/// S3 has one status for a missing object and a missing bucket.
fn lacks_bucket(error: &object_store::Error) -> bool {
    explain(error).starts_with("NoSuchBucket")
}
