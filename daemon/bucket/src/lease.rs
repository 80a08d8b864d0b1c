//! A VM's lease: who may run it, and its last saved state. It changes only by a conditional write.

use futures_util::TryStreamExt;
use object_store::PutMode;
use ramet_protocol::api::{Name, VmId};
use ramet_protocol::limits::MAX_BUCKET_ENTRY_BYTES;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::entries::within_limit;
use crate::{Bucket, Error, ObjectName, Result, random};

const FOLDER: &str = "vms";

/// A daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    pub id: String,
    /// The name to show to people.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    /// Who has it, or had it last.
    pub holder: Holder,
    /// Rises with each take-over, so that a holder can tell its present copy from an earlier one.
    pub epoch: u64,
    /// Whether the holder has promised not to run the VM without first taking the lease again.
    pub released: bool,
    /// Whether the VM was deleted. The lease then has no state, and remains so that no old copy of the VM can
    /// start again.
    pub deleted: bool,
    pub name: Option<Name>,
    pub saved: Option<Saved>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Saved {
    pub state: ObjectName,
    /// When the VM was in that state, in RFC 3339.
    pub at: String,
    /// The VM's settings, as JSON.
    pub record: String,
}

/// A lease as it was read. Only a write that names the present version succeeds.
#[derive(Clone, Debug)]
pub struct Version(Option<String>);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    lease: Lease,
    /// An ETag is a hash of the bytes, and no two writes may share one.
    nonce: ByteArray<16>,
}

impl Bucket {
    pub async fn lease(&self, vm: &VmId) -> Result<Option<(Lease, Version)>> {
        Ok(self.stored_lease(vm).await?.map(|(stored, version)| (stored.lease, version)))
    }

    /// Replaces the lease that was read as `over`, or makes the first. False if another write came
    /// first. After an error the write may have happened, or may yet.
    pub async fn write_lease(&self, vm: &VmId, lease: &Lease, over: Option<&Version>) -> Result<bool> {
        let form = self.tag_form().await?;
        let mode = match over {
            Some(Version(tag)) => form.if_match(tag.as_deref()),
            None => self.prepare().await.map(|()| PutMode::Create)?,
        };
        let stored = Stored { lease: lease.clone(), nonce: ByteArray::new(random()?) };
        if self.put(&path(vm), within_limit(&stored)?, mode).await?.is_some() {
            return Ok(true);
        }
        // A retried request fails its condition if the first try succeeded, so check whether the stored lease
        // is ours.
        Ok(self.stored_lease(vm).await?.is_some_and(|(found, _)| found.nonce == stored.nonce))
    }

    pub async fn vm_ids(&self) -> Result<Vec<VmId>> {
        self.list(FOLDER).try_filter_map(async |(name, _)| Ok(name.parse().ok())).try_collect().await
    }

    /// Deletes a lease that guards nothing, or that cannot be read and so allows no conditional write.
    pub async fn delete_lease(&self, vm: &VmId) -> Result<()> {
        self.delete(&path(vm)).await
    }

    async fn stored_lease(&self, vm: &VmId) -> Result<Option<(Stored, Version)>> {
        let Some((content, tag)) = self.get_entry(&path(vm)).await? else { return Ok(None) };
        let mut stored: Stored = self.decode(&path(vm), &content)?;
        let lease = &mut stored.lease;
        // These are shown to people.
        for text in
            [&mut lease.holder.name].into_iter().chain(lease.saved.as_mut().map(|saved| &mut saved.at))
        {
            *text = text.chars().filter(|c| !c.is_control()).take(100).collect();
        }
        // The database cannot store a larger epoch.
        if lease.epoch >= i64::MAX as u64 {
            return Err(self.damaged(&path(vm), "has an impossible epoch"));
        }
        Ok(Some((stored, Version(tag))))
    }

    /// Reads an entry. If a wrong key is why that fails, the error says so instead of calling the object
    /// damaged.
    pub(crate) async fn get_entry(&self, path: &str) -> Result<Option<(Vec<u8>, Option<String>)>> {
        match self.get(path, MAX_BUCKET_ENTRY_BYTES).await {
            Err(error @ Error::Damaged(_)) => self.check().await.and(Err(error)),
            result => result,
        }
    }
}

fn path(vm: &VmId) -> String {
    format!("{FOLDER}/{vm}")
}
