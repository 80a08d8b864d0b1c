//! The task that sends what is in the replication queue to the bucket.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::{Error, Result, one_line};
use ramet_protocol::api::{Code, SnapshotId, VmId};
use ramet_protocol::limits::{BUCKET_DRAIN_SECONDS, MAX_BUCKET_RETRY_SECONDS, MAX_REPLICA_RETRY_SECONDS};
use ramet_store::replicas::{Replica, ReplicaRequest};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::snapshots;
use super::vms::{self, SaveOptions};
use crate::state::Core;

const TICK: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long a shutdown waits to learn whether the bucket answers.
const DRAIN_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// Takes up what the last daemon left, which may have died in the middle of a hand-over.
pub(super) fn resume(core: &Core) -> Result<()> {
    for vm in core.database.unconfirmed_releases()? {
        core.buckets.queue.add(vm.as_str(), ReplicaRequest::default());
    }
    core.database.hasten_replicas()
}

/// Never returns.
pub async fn work(core: Arc<Core>) {
    resume(&core).unwrap_or_else(|error| warn!("{error}"));
    let mut failures = 0;
    loop {
        match step(&core).await {
            Ok(true) => failures = 0,
            Ok(false) => _ = timeout(TICK, core.buckets.queue.grown.notified()).await,
            // The whole queue waits, so that its length adds no requests.
            Err(_) => {
                let _ = timeout(delay(failures, MAX_BUCKET_RETRY_SECONDS), core.buckets.recovered.notified())
                    .await;
                failures += 1;
            }
        }
    }
}

/// Runs the next job that is due. False if none is, and an error if the other jobs would fail too.
pub(super) async fn step(core: &Arc<Core>) -> Result<bool> {
    let Some(job) = core.database.next_replica(MAX_REPLICA_RETRY_SECONDS * 1000)? else { return Ok(false) };
    let Err(error) = send(core, &job).await else {
        return core.database.finish_replica(&job).map(|()| true);
    };
    core.buckets.failures.inc();
    let message = one_line(&format!("cannot replicate {}: {error}", job.subject));
    let is_outage = matches!(error.code, Code::BucketFailed | Code::BadRequest);
    if job.tries == 0 && !core.buckets.is_failing() {
        warn!("{message}");
    }
    let longest = if is_outage { MAX_BUCKET_RETRY_SECONDS } else { MAX_REPLICA_RETRY_SECONDS };
    core.database.postpone_replica(&job, delay(job.tries, longest).as_millis() as u64, &message)?;
    if is_outage {
        core.buckets.doubted.notify_one();
        return Err(error);
    }
    Ok(true)
}

fn delay(failures: u32, longest: u64) -> Duration {
    Duration::from_secs(2u64.saturating_pow(failures).min(longest))
}

async fn send(core: &Arc<Core>, job: &Replica) -> Result<()> {
    let done = match (job.subject.parse::<VmId>(), job.subject.parse::<SnapshotId>()) {
        (Ok(vm), _) if core.database.vm(vm.as_str())?.is_none() => core.buckets.forget_vm(&vm).await,
        (Ok(vm), _) => {
            let options = SaveOptions {
                snapshot: job.snapshot.clone(),
                hand_over: job.hand_over,
                ..SaveOptions::default()
            };
            vms::save(core, &vm, options).await.map(drop)
        }
        (_, Ok(snapshot)) => replicate_snapshot(core, &snapshot, job.remove).await,
        _ => Ok(()),
    };
    match done {
        // It is gone, or another daemon's by now.
        Err(error)
            if matches!(
                error.code,
                Code::VmNotFound | Code::SnapshotNotFound | Code::Evicted | Code::WrongState
            ) =>
        {
            Ok(())
        }
        done => done,
    }
}

async fn replicate_snapshot(core: &Core, id: &SnapshotId, remove: bool) -> Result<()> {
    let bucket = core.buckets.own_bucket().await?;
    if remove {
        return core.buckets.promptly(async { Ok(bucket.delete_snapshot(id).await.map(drop)?) }).await;
    }
    // An import may have dropped some of its settings, so it must not replace the original in the bucket.
    if core.database.require_snapshot(id.as_str())?.is_foreign()
        && core.buckets.promptly(async { Ok(bucket.snapshot(id).await?) }).await?.is_some()
    {
        return Ok(());
    }
    snapshots::send(core, &bucket, id, false).await.map(drop)
}

/// Lets a shutdown hand its VMs over. What is left stays queued for the next daemon.
pub async fn drain(core: &Core) {
    let untried = || core.database.backlog().is_ok_and(|backlog| backlog.untried > 0);
    if core.config.bucket.url.is_none() || core.database.backlog().is_ok_and(|backlog| backlog.count == 0) {
        return;
    }
    let check = async { Ok::<_, Error>(core.buckets.own_bucket().await?.check().await?) };
    if let Ok(Ok(_)) = timeout(core.host.time_scale().of(DRAIN_CHECK_TIMEOUT), check).await {
        core.buckets.report(Ok(()));
        let drained = async {
            while untried() && !core.buckets.is_failing() {
                sleep(DRAIN_POLL).await;
            }
        };
        let _ = timeout(Duration::from_secs(BUCKET_DRAIN_SECONDS), drained).await;
    }
    if let Some(left) = core.database.backlog().ok().filter(|backlog| backlog.count > 0) {
        warn!("{} VMs or snapshots are not in the bucket yet; the next daemon sends them", left.count);
    }
}
