//! Push and pull of snapshots.

use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_bucket::{Bucket, Location, Push, SnapshotEntry};
use ramet_protocol::api::{
    BucketAccess, Code, PullSnapshot, PulledSnapshot, PushSnapshot, Pushed, SnapshotId,
};
use ramet_store::RecordKind;
use ramet_transfer::bucket::{Offer, describe_entry};
use ramet_transfer::{Description, Trust};
use tracing::warn;

use crate::state::Core;
use crate::state::locks::Subject;
use crate::storage::adopt::{Adopted, Naming, adopt, check_ahead};
use crate::storage::{export, space};

/// How many snapshots an error lists.
const LISTED: usize = 8;

pub async fn push(core: &Core, snapshot: &str, request: PushSnapshot) -> Result<Pushed> {
    let record = core.database.require_snapshot(snapshot)?;
    let pushed = async {
        let bucket = core.buckets.bucket_at(request.url.as_deref(), request.access).await?;
        send(core, &bucket, &record.id, request.resend).await
    };
    pushed.await.context(format!("cannot push {}", record.label()))
}

pub(super) async fn send(core: &Core, bucket: &Bucket, id: &SnapshotId, resend: bool) -> Result<Pushed> {
    core.buckets.promptly(async { Ok(bucket.check().await?) }).await?;
    let (description, content) = export::open(core, id.as_str()).await?;
    let record = String::from_utf8(description.encode()?).map_err(Error::internal)?;
    let push = Push::begin(bucket, resend).await?;
    let state = core.buckets.send_state(&push, &description.source_vm_id, &content).await?;
    push.bucket().put_snapshot(id, &SnapshotEntry { state, record }).await?;
    let ramet_bucket::Pushed { sent_bytes, skipped_bytes } = push.end().await;
    let url = bucket.location().of_snapshot(id);
    let encrypted = bucket.is_encrypted();
    Ok(Pushed { id: id.to_string(), url, sent_bytes, skipped_bytes, encrypted })
}

pub async fn pull(core: &Arc<Core>, request: PullSnapshot) -> Result<PulledSnapshot> {
    let (location, id) = match request.url.as_deref() {
        None => (None, None),
        Some(id) if id.parse::<SnapshotId>().is_ok() => (None, id.parse().ok()),
        Some(url) => Location::with_snapshot(url).map(|(location, id)| (Some(location), id))?,
    };
    let bucket = core.buckets.bucket(location, request.access.clone()).await?.counted_apart();
    let id = match id {
        Some(id) => id,
        None => core.buckets.promptly(only_snapshot(&bucket)).await.context("cannot pull")?,
    };
    let trust = core.buckets.trust_in(&bucket, &request.access);
    let naming = request.name.map_or(Naming::OwnIfFree, Naming::Given);
    let pulled = fetch(core, &bucket, &id, trust, naming).await.context(format!("cannot pull {id}"))?;
    let Adopted { record, notices } = pulled.ok_or_else(|| {
        let location = bucket.location();
        let message = format!(
            "there is no snapshot {id} in {location}; `ramet bucket list {location}` shows what is there"
        );
        Error::new(Code::SnapshotNotFound, message)
    })?;
    Ok(PulledSnapshot { snapshot: record.into_api(), received_bytes: bucket.received_bytes(), notices })
}

/// Pulls a snapshot that this host lacks from the daemon's bucket. If it is not there either, this succeeds,
/// and the caller then fails to find it.
pub async fn pull_if_missing(core: &Arc<Core>, id_or_name: &str) -> Result<()> {
    let Ok(id) = id_or_name.parse::<SnapshotId>() else { return Ok(()) };
    if core.config.bucket.url.is_none()
        || core.database.snapshot(id.as_str())?.is_some()
        || core
            .database
            .tombstone(RecordKind::Snapshot, id.as_str())?
            .is_some_and(|tombstone| tombstone.record.is_some())
    {
        return Ok(());
    }
    let pulled = async {
        let bucket = core.buckets.own_bucket().await?;
        // A burst of creates fetches it once.
        let _lock = core.locks.pulls.exclusive(&Subject::Snapshot(id.clone())).await;
        if core.database.snapshot(id.as_str())?.is_some() {
            return Ok(None);
        }
        fetch(core, &bucket, &id, core.buckets.trust_in(&bucket, &BucketAccess::default()), Naming::OwnIfFree)
            .await
    };
    let pulled = pulled.await.context(format!("{id} is not on this host, and cannot be pulled"))?;
    for notice in pulled.map(|adopted| adopted.notices).unwrap_or_default() {
        warn!("pulling {id}: {notice}");
    }
    Ok(())
}

async fn fetch(
    core: &Arc<Core>,
    bucket: &Bucket,
    id: &SnapshotId,
    trust: Trust,
    naming: Naming,
) -> Result<Option<Adopted>> {
    let lookup = async { Ok(if bucket.check().await? { bucket.snapshot(id).await? } else { None }) };
    let Some(entry) = core.buckets.promptly(lookup).await? else { return Ok(None) };
    let description = describe_entry(id, &entry)?;
    let outline = bucket.outline(entry.state).await?;
    if let Some(here) = check_ahead(core, &description, &outline, &naming).await? {
        return Ok(Some(here));
    }
    let Description { source_vm_id: vm, settings, data_bytes, .. } = &description;
    let offer = Offer { vm, outline: &outline, settings, data_bytes: *data_bytes };
    let checked =
        core.buckets.fetch_state(bucket, offer, trust, space::check_fits(core, *data_bytes)).await?;
    core.spawn(|core| async move { adopt(&core, &description, checked, &naming).await.map(Some) }).await
}

async fn only_snapshot(bucket: &Bucket) -> Result<SnapshotId> {
    let location = bucket.location();
    let ids = if bucket.check().await? { bucket.snapshot_ids().await? } else { Vec::new() };
    match &ids[..] {
        [] => Err(Error::new(Code::SnapshotNotFound, format!("there is no snapshot in {location}"))),
        [only] => Ok(only.clone()),
        all => {
            let some: Vec<_> = all.iter().take(LISTED).map(SnapshotId::as_str).collect();
            Err(Error::bad_request(format!(
                "{location} holds {} snapshots ({}{}); name one as in {}, or see `ramet bucket list {location}`",
                all.len(),
                some.join(", "),
                if all.len() > LISTED { ", ..." } else { "" },
                location.of_snapshot(&all[0])
            )))
        }
    }
}
