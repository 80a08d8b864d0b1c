//! Listing a bucket, deleting from it, and pruning it.

use futures_util::future::join_all;
use ramet_bucket::{Bucket, Lease};
use ramet_protocol::api::{
    BucketContents, BucketSnapshot, BucketVm, Code, DeleteFromBucket, Pruned, SnapshotId, UseBucket, VmId,
};

use super::lease::{TRIES, contested, shown};
use super::promptly;
use super::snapshots::describe;
use crate::Daemon;
use crate::error::{Context, Error, Result, one_line};

const AT_ONCE: usize = 16;

pub async fn list(daemon: &Daemon, request: UseBucket) -> Result<BucketContents> {
    let bucket = daemon.bucket_at(request.url.as_deref(), request.access).await?;
    let url = bucket.location().to_string();
    let mut contents = BucketContents { url, snapshots: Vec::new(), vms: Vec::new(), errors: Vec::new() };
    if !is_in_use(daemon, &bucket).await? {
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
    let found = describe(id, &entry).context(id)?;
    let (name, source_vm_id, created_at) = (found.name, found.source_vm_id, found.created_at);
    Ok(Some(BucketSnapshot {
        id: found.id,
        name,
        source_vm_id,
        created_at,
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

/// No host's own copy is touched. A VM's lease stays with its last holder, whose copy may still run.
pub async fn delete(daemon: &Daemon, request: DeleteFromBucket) -> Result<()> {
    let (snapshot, vm) = (request.id.parse::<SnapshotId>(), request.id.parse::<VmId>());
    if snapshot.is_err() && vm.is_err() {
        return Err(Error::bad_request(format!("{:?} is not the id of a snapshot or a VM", request.id)));
    }
    let bucket = daemon.bucket_at(request.url.as_deref(), request.access).await?;
    let was_there = is_in_use(daemon, &bucket).await?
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

async fn delete_vm(bucket: &Bucket, id: &VmId) -> Result<bool> {
    for _ in 0..TRIES {
        let (lease, version) = match bucket.lease(id).await {
            Ok(Some(found)) => found,
            Ok(None) => return Ok(false),
            // It would stop every prune, and keeps nobody's place.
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

pub async fn prune(daemon: &Daemon, request: UseBucket) -> Result<Pruned> {
    let bucket = daemon.bucket_at(request.url.as_deref(), request.access).await?;
    is_in_use(daemon, &bucket).await?;
    let pruned = bucket.prune().await.context(format!("cannot prune {}", bucket.location()))?;
    let ramet_bucket::Pruned { deleted_objects, deleted_bytes, kept_bytes } = pruned;
    Ok(Pruned { deleted_objects, deleted_bytes, kept_bytes })
}

async fn is_in_use(daemon: &Daemon, bucket: &Bucket) -> Result<bool> {
    promptly(daemon, async { Ok(bucket.check().await?) }).await
}
