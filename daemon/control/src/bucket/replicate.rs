//! Replication. A verb only adds a row to a queue, and one task works that off.

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, EventDetails, EventKind, SnapshotId, VmId};
use ramet_protocol::limits::{BUCKET_DRAIN_SECONDS, MAX_BUCKET_RETRY_SECONDS, MAX_REPLICA_RETRY_SECONDS};
use tokio::time::{sleep, timeout};

use super::vms::Save;
use super::{promptly, snapshots, vms};
use crate::config::bucket::HandOver;
use crate::database::leases::Standing;
use crate::database::replicas::{Replica, Wish};
use crate::error::{Result, one_line};
use crate::transfer::is_foreign;
use crate::{Daemon, log};

const TICK: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long a shutdown waits to learn whether the bucket answers.
const DRAIN_LOOK: Duration = Duration::from_secs(2);

/// Hears of every event. The thing has happened, so this cannot fail it.
pub fn note(daemon: &Daemon, kind: EventKind, subject: &str, details: &EventDetails) {
    if daemon.config.bucket.url.is_some() {
        let noted = match (subject.parse(), subject.parse(), &details.snapshot_id) {
            (_, _, Some(checkpoint)) if kind == EventKind::Checkpointed => note_snapshot(daemon, checkpoint),
            (Ok(vm), _, _) => note_vm(daemon, kind, &vm),
            (_, Ok(snapshot), _) if kind == EventKind::Created => note_snapshot(daemon, &snapshot),
            _ => Ok(()),
        };
        noted.unwrap_or_else(|error| log(format_args!("cannot queue {subject} for the bucket: {error}")));
    }
}

fn note_vm(daemon: &Daemon, kind: EventKind, vm: &VmId) -> Result<()> {
    use EventKind::*;
    let config = &daemon.config.bucket;
    let hand_over = match kind {
        Suspended | Stopped | Killed => Some(config.hand_over == HandOver::Always),
        Created | Crashed => Some(false),
        Changed | Deleted | Evicted => None,
        _ => return Ok(()),
    };
    // Without replication, what the bucket offers or holds for this daemon must still be true.
    let is_gone = matches!(kind, Deleted | Evicted);
    if config.replicate
        || daemon.database.lease(vm)?.is_some_and(|lease| is_gone || lease.standing == Standing::Released)
    {
        queue(daemon, vm.as_str(), Wish { hand_over, ..Wish::default() });
    }
    Ok(())
}

fn note_snapshot(daemon: &Daemon, id: &SnapshotId) -> Result<()> {
    let record = daemon.database.snapshot(id.as_str())?.filter(|_| daemon.config.bucket.replicate);
    let Some(record) = record else { return Ok(()) };
    queue(daemon, id.as_str(), Wish::default());
    let is_left = record.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.shown.reason.is_for_undo());
    if record.has_memory && !is_left && !is_foreign(&record) && daemon.process(&record.source_vm_id).is_some()
    {
        queue(daemon, record.source_vm_id.as_str(), Wish { snapshot: Some(id), ..Wish::default() });
    }
    Ok(())
}

/// For a VM that rests because somebody asked.
pub async fn hand_over(daemon: &Daemon, vm: &VmId) {
    if daemon.config.bucket.replicate {
        let hand_over = Some(daemon.config.bucket.hand_over != HandOver::Never);
        queue(daemon, vm.as_str(), Wish { hand_over, ..Wish::default() });
        daemon.database.sync().await.unwrap_or_else(log);
    }
}

/// For a checkpoint that is deleted, or the bucket would gain one with each interval for ever.
pub fn withdraw(daemon: &Daemon, checkpoint: &SnapshotId) {
    if daemon.config.bucket.replicate {
        queue(daemon, checkpoint.as_str(), Wish { remove: true, ..Wish::default() });
    }
}

pub(super) fn queue(daemon: &Daemon, subject: &str, wish: Wish) {
    let queued = daemon.database.queue_replica(subject, wish);
    queued.unwrap_or_else(|error| log(format_args!("cannot queue {subject} for the bucket: {error}")));
    daemon.buckets.queued.notify_one();
}

/// Takes up what the last daemon left, which may have died in the middle of a hand-over.
pub(super) fn resume(daemon: &Daemon) -> Result<()> {
    for vm in daemon.database.unconfirmed_releases()? {
        queue(daemon, vm.as_str(), Wish::default());
    }
    daemon.database.hasten_replicas()
}

pub(super) async fn work(daemon: Arc<Daemon>) {
    resume(&daemon).unwrap_or_else(log);
    let mut failures = 0;
    loop {
        match step(&daemon).await {
            Ok(true) => failures = 0,
            Ok(false) => _ = timeout(TICK, daemon.buckets.queued.notified()).await,
            // The whole queue waits, so that its length adds no requests.
            Err(_) => {
                let _ =
                    timeout(delay(failures, MAX_BUCKET_RETRY_SECONDS), daemon.buckets.recovered.notified())
                        .await;
                failures += 1;
            }
        }
    }
}

/// Tries the next one that is due. False if none is, and an error if the others would fail too.
pub(super) async fn step(daemon: &Arc<Daemon>) -> Result<bool> {
    let Some(job) = daemon.database.next_replica(MAX_REPLICA_RETRY_SECONDS * 1000)? else { return Ok(false) };
    let Err(error) = carry_out(daemon, &job).await else {
        return daemon.database.finish_replica(&job).map(|()| true);
    };
    daemon.buckets.failures.inc();
    let message = one_line(&format!("cannot replicate {}: {error}", job.subject));
    let is_outage = matches!(error.code, Code::BucketFailed | Code::BadRequest);
    if job.tries == 0 && !daemon.buckets.is_failing() {
        log(&message);
    }
    let longest = if is_outage { MAX_BUCKET_RETRY_SECONDS } else { MAX_REPLICA_RETRY_SECONDS };
    daemon.database.postpone_replica(&job, delay(job.tries, longest).as_millis() as u64, &message)?;
    if is_outage {
        daemon.buckets.doubted.notify_one();
    }
    if is_outage { Err(error) } else { Ok(true) }
}

fn delay(failures: u32, longest: u64) -> Duration {
    Duration::from_secs(2u64.saturating_pow(failures).min(longest))
}

async fn carry_out(daemon: &Arc<Daemon>, job: &Replica) -> Result<()> {
    let done = match (job.subject.parse::<VmId>(), job.subject.parse::<SnapshotId>()) {
        (Ok(vm), _) if daemon.database.vm(vm.as_str())?.is_none() => vms::forget(daemon, &vm).await,
        (Ok(vm), _) => {
            let wish = Save { snapshot: job.snapshot.clone(), hand_over: job.hand_over, ..Save::default() };
            vms::save(daemon, &vm, wish).await.map(drop)
        }
        (_, Ok(snapshot)) => replicate_snapshot(daemon, &snapshot, job.remove).await,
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

async fn replicate_snapshot(daemon: &Daemon, id: &SnapshotId, remove: bool) -> Result<()> {
    let bucket = daemon.own_bucket().await?;
    if remove {
        return promptly(daemon, async { Ok(bucket.delete_snapshot(id).await.map(drop)?) }).await;
    }
    // The copy here may have lost settings on its way in.
    if is_foreign(&daemon.snapshot(id.as_str())?)
        && promptly(daemon, async { Ok(bucket.snapshot(id).await?) }).await?.is_some()
    {
        return Ok(());
    }
    snapshots::send(daemon, &bucket, id, false).await.map(drop)
}

/// Lets a shutdown hand its VMs over. What is left stays queued for the next daemon.
pub async fn drain(daemon: &Daemon) {
    let untried = || daemon.database.backlog().is_ok_and(|backlog| backlog.untried > 0);
    if daemon.config.bucket.url.is_none() || daemon.database.backlog().is_ok_and(|backlog| backlog.count == 0)
    {
        return;
    }
    let look = async { Ok::<_, crate::error::Error>(daemon.own_bucket().await?.check().await?) };
    if let Ok(Ok(_)) = timeout(DRAIN_LOOK * daemon.slowness(), look).await {
        daemon.buckets.report(daemon, Ok(()));
        let drained = async {
            while untried() && !daemon.buckets.is_failing() {
                sleep(DRAIN_POLL).await;
            }
        };
        let _ = timeout(Duration::from_secs(BUCKET_DRAIN_SECONDS), drained).await;
    }
    if let Some(left) = daemon.database.backlog().ok().filter(|backlog| backlog.count > 0) {
        log(format_args!(
            "{} VMs or snapshots are not in the bucket yet; the next daemon sends them",
            left.count
        ));
    }
}
