//! The snapshots in a bucket.

use futures_util::TryStreamExt;
use object_store::PutMode;
use ramet_protocol::api::SnapshotId;
use ramet_protocol::limits::MAX_BUCKET_ENTRY_BYTES;
use serde::{Deserialize, Serialize};

use crate::{Bucket, Error, ObjectName, Result};

const FOLDER: &str = "snapshots";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotEntry {
    pub state: ObjectName,
    /// Its name and settings, as JSON.
    pub record: String,
}

impl Bucket {
    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<SnapshotEntry>> {
        let found = self.get_entry(&path(id)).await?;
        found.map(|(content, _)| self.decode(&path(id), &content)).transpose()
    }

    pub async fn snapshot_ids(&self) -> Result<Vec<SnapshotId>> {
        self.list(FOLDER).try_filter_map(async |(name, _)| Ok(name.parse().ok())).try_collect().await
    }

    /// Call it while the push that sent its state lasts.
    pub async fn put_snapshot(&self, id: &SnapshotId, entry: &SnapshotEntry) -> Result<()> {
        self.put(&path(id), within_limit(entry)?, PutMode::Overwrite).await.map(drop)
    }

    /// False if there was none. Its data stays until a prune.
    pub async fn delete_snapshot(&self, id: &SnapshotId) -> Result<bool> {
        Ok(self.check().await?
            && self.has(&path(id)).await?
            && self.delete(&path(id)).await.map(|()| true)?)
    }
}

/// Nothing is written that would be refused when it is read.
pub(crate) fn within_limit(entry: &impl Serialize) -> Result<Vec<u8>> {
    let content = ramet_snapshot::cbor::encode(entry)?;
    if content.len() > MAX_BUCKET_ENTRY_BYTES {
        return Err(Error::Misused(format!("its settings take over {MAX_BUCKET_ENTRY_BYTES} bytes")));
    }
    Ok(content)
}

fn path(id: &SnapshotId) -> String {
    format!("{FOLDER}/{id}")
}
