//! Keeping an eye on the bucket, and on the leases of the VMs that run.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use ramet_protocol::api::{BucketStatus, Code, VmId};
use ramet_protocol::limits::BUCKET_WATCH_SECONDS;
use tokio::time::{sleep, timeout};

use super::lease::{read_own, shown};
use super::{Buckets, promptly};
use crate::database::leases::Standing;
use crate::error::{Error, Result, one_line};
use crate::verbs::power;
use crate::{Daemon, locked, log};

pub(super) const TAKEN: &str = "another daemon has taken it over";
const LEAST_INTERVAL: Duration = Duration::from_secs(1);
const FAILING_INTERVAL: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 8;

impl Buckets {
    pub(super) fn is_failing(&self) -> bool {
        matches!(*locked(&self.health), Some(Err(_)))
    }

    /// Holds until the next look, which comes at once.
    pub(super) fn doubt(&self, why: Error) {
        *locked(&self.health) = Some(Err(why));
        self.doubted.notify_one();
    }

    pub(super) fn report(&self, daemon: &Daemon, health: Result<()>) {
        let was_failing = matches!(locked(&self.health).replace(health.clone()), Some(Err(_)));
        match health {
            Err(error) if !was_failing => log(format_args!("cannot use the bucket: {error}")),
            Ok(()) if was_failing => {
                log("the bucket answers again");
                daemon.database.hasten_replicas().unwrap_or_else(log);
                self.recovered.notify_one();
            }
            _ => {}
        }
    }
}

pub(super) async fn keep_watch(daemon: Arc<Daemon>) {
    loop {
        look(&daemon).await;
        sleep(LEAST_INTERVAL).await;
        let interval = if daemon.buckets.is_failing() {
            FAILING_INTERVAL
        } else {
            Duration::from_secs(BUCKET_WATCH_SECONDS)
        };
        let _ = timeout(interval - LEAST_INTERVAL, daemon.buckets.doubted.notified()).await;
    }
}

pub(super) async fn look(daemon: &Arc<Daemon>) {
    let health = promptly(daemon, async { Ok(daemon.own_bucket().await?.check().await.map(drop)?) }).await;
    daemon.buckets.report(daemon, health);
    let running: Vec<VmId> = locked(&daemon.processes).keys().cloned().collect();
    for ids in running.chunks(AT_ONCE) {
        for (id, looked) in ids.iter().zip(join_all(ids.iter().map(|id| look_at(daemon, id))).await) {
            match looked {
                Err(error) if error.code == Code::BucketFailed => daemon.buckets.report(daemon, Err(error)),
                Err(error) if error.code != Code::ShuttingDown => {
                    log(format_args!("cannot check the lease of {id}: {error}"))
                }
                _ => {}
            }
        }
    }
}

/// A VM that was taken by force is suspended, so what it did meanwhile is kept.
async fn look_at(daemon: &Arc<Daemon>, id: &VmId) -> Result<()> {
    let Some(record) = daemon.database.lease(id)?.filter(|record| daemon.is_in_own_bucket(record)) else {
        return Ok(());
    };
    if record.standing != Standing::Lost && !daemon.buckets.is_failing() {
        match promptly(daemon, read_own(daemon, &daemon.own_bucket().await?, id, &record)).await {
            Err(error) if error.code != Code::WrongState => return Err(error),
            _ => {}
        }
    }
    let is_lost = |daemon: &Daemon, id: &VmId| {
        daemon.database.lease(id).map(|lease| lease.is_some_and(|lease| lease.standing == Standing::Lost))
    };
    if !is_lost(daemon, id)? {
        return Ok(());
    }
    let id = id.clone();
    let fenced = daemon.carry_out(|daemon| async move {
        let mut turn = daemon.turn(id.as_str()).await?;
        if is_lost(&daemon, &id)? { power::put_to_sleep(&mut turn, Some(TAKEN)).await } else { Ok(()) }
    });
    fenced.await
}

/// Nothing if the daemon has no bucket.
pub fn status(daemon: &Daemon) -> Result<Option<BucketStatus>> {
    let (config, buckets) = (&daemon.config.bucket, &daemon.buckets);
    let Some(location) = &config.url else { return Ok(None) };
    let (health, backlog) = (locked(&buckets.health).clone(), daemon.database.backlog()?);
    Ok(Some(BucketStatus {
        url: location.to_string(),
        holder: shown(&daemon.holder()?),
        encrypted: config.key.is_some(),
        replicate: config.replicate,
        reachable: health.as_ref().map(Result::is_ok),
        error: health.and_then(Result::err).map(|error| one_line(&error.message)).or(backlog.error),
        pending: backlog.count,
        oldest_pending_seconds: backlog.oldest_seconds,
        sent_bytes: buckets.counters.sent.load(Relaxed),
        received_bytes: buckets.counters.received.load(Relaxed),
    }))
}

/// A figure that is read when it is asked for.
#[derive(Clone, Debug)]
struct Reading {
    daemon: Weak<Daemon>,
    kind: MetricType,
    read: fn(&Daemon) -> u64,
}

impl EncodeMetric for Reading {
    fn encode(&self, encoder: MetricEncoder) -> fmt::Result {
        let value = self.daemon.upgrade().map_or(0, |daemon| (self.read)(&daemon));
        match self.kind {
            MetricType::Counter => ConstCounter::new(value).encode(encoder),
            _ => ConstGauge::new(value as i64).encode(encoder),
        }
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

pub fn add_metrics(daemon: &Arc<Daemon>) {
    use MetricType::{Counter, Gauge};
    let add = |name, help, kind, read| {
        daemon.metrics.add(name, help, Reading { daemon: Arc::downgrade(daemon), kind, read })
    };
    add("bucket_sent_bytes", "Bytes sent to any bucket", Counter, |daemon| {
        daemon.buckets.counters.sent.load(Relaxed)
    });
    add("bucket_received_bytes", "Bytes received from any bucket", Counter, |daemon| {
        daemon.buckets.counters.received.load(Relaxed)
    });
    if daemon.config.bucket.url.is_some() {
        add("bucket_up", "Whether the daemon's bucket answered at the last look", Gauge, |daemon| {
            (!daemon.buckets.is_failing()).into()
        });
        add("bucket_pending", "VMs and snapshots that wait to be replicated", Gauge, |daemon| {
            daemon.database.backlog().unwrap_or_default().count
        });
        add("bucket_oldest_pending_seconds", "How long the oldest of those has waited", Gauge, |daemon| {
            daemon.database.backlog().unwrap_or_default().oldest_seconds
        });
        daemon.metrics.add(
            "bucket_failures",
            "Tries of replication that failed",
            daemon.buckets.failures.clone(),
        );
    }
}
