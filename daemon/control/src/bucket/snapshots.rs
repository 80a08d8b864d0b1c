//! Push and pull of snapshots.

use std::sync::Arc;

use ramet_bucket::{Bucket, Location, Push, SnapshotEntry};
use ramet_protocol::api::{
    BucketAccess, Code, PullSnapshot, PulledSnapshot, PushSnapshot, Pushed, SnapshotId,
};

use super::promptly;
use super::state::{self, Offer};
use crate::database::Kind;
use crate::error::{Context, Error, Result};
use crate::transfer::{Adopted, Description, Naming, Outgoing, Trust, adopt, check_ahead};
use crate::{Daemon, log};

/// How many an error lists.
const LISTED: usize = 8;

pub async fn push(daemon: &Daemon, snapshot: &str, request: PushSnapshot) -> Result<Pushed> {
    let record = daemon.snapshot(snapshot)?;
    let pushed = async {
        let bucket = daemon.bucket_at(request.url.as_deref(), request.access).await?;
        send(daemon, &bucket, &record.id, request.resend).await
    };
    pushed.await.context(format!("cannot push {}", record.label()))
}

pub(super) async fn send(daemon: &Daemon, bucket: &Bucket, id: &SnapshotId, resend: bool) -> Result<Pushed> {
    promptly(daemon, async { Ok(bucket.check().await?) }).await?;
    let (description, content) = Outgoing::snapshot(daemon, id.as_str()).await?;
    let record = String::from_utf8(description.encode()?).map_err(Error::internal)?;
    let push = Push::begin(bucket, resend).await?;
    let state = state::send(daemon, &push, &description.source_vm_id, &content).await?;
    push.bucket().put_snapshot(id, &SnapshotEntry { state, record }).await?;
    let ramet_bucket::Pushed { sent_bytes, skipped_bytes } = push.end().await;
    let (url, encrypted) = (bucket.location().of_snapshot(id), bucket.is_encrypted());
    Ok(Pushed { id: id.to_string(), url, sent_bytes, skipped_bytes, encrypted })
}

pub async fn pull(daemon: &Arc<Daemon>, request: PullSnapshot) -> Result<PulledSnapshot> {
    let (location, id) = match request.url.as_deref() {
        None => (None, None),
        Some(id) if id.parse::<SnapshotId>().is_ok() => (None, id.parse().ok()),
        Some(url) => Location::with_snapshot(url).map(|(location, id)| (Some(location), id))?,
    };
    let bucket = daemon.bucket(location, request.access.clone()).await?.counted_apart();
    let id = match id {
        Some(id) => id,
        None => promptly(daemon, only_snapshot(&bucket)).await.context("cannot pull")?,
    };
    let (trust, naming) =
        (daemon.trust_in(&bucket, &request.access), request.name.map_or(Naming::OwnIfFree, Naming::Given));
    let pulled = fetch(daemon, &bucket, &id, trust, naming).await.context(format!("cannot pull {id}"))?;
    let Adopted { record, notices } = pulled.ok_or_else(|| {
        let location = bucket.location();
        let message = format!(
            "there is no snapshot {id} in {location}; `ramet bucket list {location}` shows what is there"
        );
        Error::new(Code::SnapshotNotFound, message)
    })?;
    Ok(PulledSnapshot { snapshot: record.into_api(), received_bytes: bucket.received_bytes(), notices })
}

/// Before a use. A snapshot that is in no bucket either is left for the caller to miss.
pub async fn pull_if_missing(daemon: &Arc<Daemon>, id_or_name: &str) -> Result<()> {
    let (Ok(id), Some(_)) = (id_or_name.parse::<SnapshotId>(), &daemon.config.bucket.url) else {
        return Ok(());
    };
    if daemon.database.snapshot(id.as_str())?.is_some()
        || daemon.database.tombstone(Kind::Snapshot, id.as_str())?.is_some_and(|stone| stone.record.is_some())
    {
        return Ok(());
    }
    let pulled = async {
        let bucket = daemon.own_bucket().await?;
        // A burst of creates fetches it once.
        let _only_pull = daemon.queues.alone(&format!("pull {id}")).await;
        if daemon.database.snapshot(id.as_str())?.is_some() {
            return Ok(None);
        }
        fetch(daemon, &bucket, &id, daemon.trust_in(&bucket, &BucketAccess::default()), Naming::OwnIfFree)
            .await
    };
    let pulled = pulled.await.context(format!("{id} is not on this host, and cannot be pulled"))?;
    pulled
        .iter()
        .flat_map(|adopted| &adopted.notices)
        .for_each(|notice| log(format_args!("pulling {id}: {notice}")));
    Ok(())
}

async fn fetch(
    daemon: &Arc<Daemon>,
    bucket: &Bucket,
    id: &SnapshotId,
    trust: Trust,
    naming: Naming,
) -> Result<Option<Adopted>> {
    let look = async { Ok(if bucket.check().await? { bucket.snapshot(id).await? } else { None }) };
    let Some(entry) = promptly(daemon, look).await? else { return Ok(None) };
    let (description, outline) = (describe(id, &entry)?, bucket.outline(entry.state).await?);
    if let Some(here) = check_ahead(daemon, &description, &outline, &naming).await? {
        return Ok(Some(here));
    }
    let Description { source_vm_id: vm, settings, data_bytes, .. } = &description;
    let offer = Offer { vm, outline: &outline, settings, data_bytes: *data_bytes };
    let checked = state::fetch(daemon, bucket, offer, trust).await?;
    daemon
        .carry_out(|daemon| async move { adopt(&daemon, &description, checked, &naming).await.map(Some) })
        .await
}

pub(super) fn describe(id: &SnapshotId, entry: &SnapshotEntry) -> Result<Description> {
    let description = Description::decode(entry.record.as_bytes())?;
    if description.id != *id {
        return Err(Error::new(Code::Damaged, format!("its entry describes {}", description.id)));
    }
    Ok(description)
}

async fn only_snapshot(bucket: &Bucket) -> Result<SnapshotId> {
    let location = bucket.location();
    match &if bucket.check().await? { bucket.snapshot_ids().await? } else { Vec::new() }[..] {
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
