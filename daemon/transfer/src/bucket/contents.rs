//! Listing a bucket, deleting from it, and pruning it.

use futures_util::future::join_all;
use ramet_base::error::{Context, Error, Result, one_line};
use ramet_bucket::{Bucket, Lease, SnapshotEntry};
use ramet_protocol::api::{
    BucketContents, BucketSnapshot, BucketVm, Code, DeleteFromBucket, Pruned, SnapshotId, UseBucket, VmId,
};

use super::buckets::Buckets;
use super::lease::{TRIES, contested, shown};
use crate::description::Description;

const AT_ONCE: usize = 16;

/// One damaged entry hides no other.
fn sort_out<T>(read: Vec<Result<Option<T>>>, found: &mut Vec<T>, errors: &mut Vec<String>) -> Result<()> {
    for entry in read {
        match entry {
            Err(error) if error.code != Code::BucketFailed => errors.push(one_line(&error.message)),
            entry => found.extend(entry?),
        }
    }
    Ok(())
}

async fn snapshot(bucket: &Bucket, id: &SnapshotId) -> Result<Option<BucketSnapshot>> {
    let Some(entry) = bucket.snapshot(id).await? else { return Ok(None) };
    let found = describe_entry(id, &entry).context(id)?;

    Ok(Some(BucketSnapshot {
        id: found.id,
        name: found.name,
        source_vm_id: found.source_vm_id,
        created_at: found.created_at,
        url: bucket.location().of_snapshot(id),
    }))
}

async fn vm(bucket: &Bucket, id: &VmId) -> Result<Option<BucketVm>> {
    Ok(bucket.lease(id).await?.filter(|(lease, _)| !lease.deleted).map(|(lease, _)| BucketVm {
        id: id.clone(),
        holder: shown(&lease.holder),
        name: lease.name,
        released: lease.released,
        saved_at: lease.saved.map(|saved| saved.at),
    }))
}

async fn delete_vm(bucket: &Bucket, id: &VmId) -> Result<bool> {
    for _ in 0..TRIES {
        let (lease, version) = match bucket.lease(id).await {
            Ok(Some(found)) => found,
            Ok(None) => return Ok(false),
            // A damaged lease protects no VM and would make every prune fail, so remove it.
            Err(ramet_bucket::Error::Damaged(why)) if !why.contains("upgrade Ramet") => {
                return Ok(bucket.delete_lease(id).await.map(|()| true)?);
            }
            Err(error) => return Err(error.into()),
        };
        if bucket.write_lease(id, &Lease { deleted: true, saved: None, ..lease }, Some(&version)).await? {
            return Ok(true);
        }
    }
    Err(contested())
}

pub fn describe_entry(id: &SnapshotId, entry: &SnapshotEntry) -> Result<Description> {
    let description = Description::decode(entry.record.as_bytes())?;
    if description.id != *id {
        return Err(Error::damaged(format!("its entry describes {}", description.id)));
    }
    Ok(description)
}

impl Buckets {
    pub async fn list(&self, request: UseBucket) -> Result<BucketContents> {
        let bucket = self.bucket_at(request.url.as_deref(), request.access).await?;
        let url = bucket.location().to_string();
        let mut contents = BucketContents { url, snapshots: Vec::new(), vms: Vec::new(), errors: Vec::new() };
        if !self.is_in_use(&bucket).await? {
            return Ok(contents);
        }
        for ids in bucket.snapshot_ids().await?.chunks(AT_ONCE) {
            let read = join_all(ids.iter().map(|id| snapshot(&bucket, id))).await;
            sort_out(read, &mut contents.snapshots, &mut contents.errors)?;
        }
        for ids in bucket.vm_ids().await?.chunks(AT_ONCE) {
            sort_out(
                join_all(ids.iter().map(|id| vm(&bucket, id))).await,
                &mut contents.vms,
                &mut contents.errors,
            )?;
        }
        contents.snapshots.sort_by(|one, other| one.created_at.cmp(&other.created_at));
        Ok(contents)
    }

    /// No host's own copy is touched. A VM's lease stays with its last holder, whose copy may still run.
    pub async fn delete(&self, request: DeleteFromBucket) -> Result<()> {
        let snapshot = request.id.parse::<SnapshotId>();
        let vm = request.id.parse::<VmId>();
        if snapshot.is_err() && vm.is_err() {
            return Err(Error::bad_request(format!("{:?} is not the id of a snapshot or a VM", request.id)));
        }
        let bucket = self.bucket_at(request.url.as_deref(), request.access).await?;
        let was_there = self.is_in_use(&bucket).await?
            && match (snapshot, vm) {
                (Ok(id), _) => bucket.delete_snapshot(&id).await?,
                (_, Ok(id)) => delete_vm(&bucket, &id).await?,
                _ => false,
            };
        let message = format!(
            "there is no {} in {}; `ramet bucket list` shows what is there",
            request.id,
            bucket.location()
        );
        if was_there { Ok(()) } else { Err(Error::new(Code::NotFound, message)) }
    }

    pub async fn prune(&self, request: UseBucket) -> Result<Pruned> {
        let bucket = self.bucket_at(request.url.as_deref(), request.access).await?;
        self.is_in_use(&bucket).await?;
        let pruned = bucket.prune().await.context(format!("cannot prune {}", bucket.location()))?;
        let ramet_bucket::Pruned { deleted_objects, deleted_bytes, kept_bytes } = pruned;
        Ok(Pruned { deleted_objects, deleted_bytes, kept_bytes })
    }

    async fn is_in_use(&self, bucket: &Bucket) -> Result<bool> {
        self.promptly(async { Ok(bucket.check().await?) }).await
    }
}
