//! The bucket in `ramet status`, and in the metrics.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use ramet_base::error::{Result, one_line};
use ramet_base::locked;
use ramet_protocol::api::BucketStatus;

use super::buckets::Buckets;
use super::lease::shown;

/// A figure that is read when it is asked for.
#[derive(Clone, Debug)]
struct Reading {
    buckets: Weak<Buckets>,
    kind: MetricType,
    read: fn(&Buckets) -> u64,
}

impl EncodeMetric for Reading {
    fn encode(&self, encoder: MetricEncoder) -> fmt::Result {
        let value = self.buckets.upgrade().map_or(0, |buckets| (self.read)(&buckets));
        match self.kind {
            MetricType::Counter => ConstCounter::new(value).encode(encoder),
            _ => ConstGauge::new(value as i64).encode(encoder),
        }
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

impl Buckets {
    pub fn add_metrics(self: &Arc<Self>) {
        use MetricType::{Counter, Gauge};
        let add = |name, help, kind, read| {
            self.journal.metrics.add(name, help, Reading { buckets: Arc::downgrade(self), kind, read })
        };
        add("bucket_sent_bytes", "Bytes sent to any bucket", Counter, |buckets| {
            buckets.counters.sent.load(Relaxed)
        });
        add("bucket_received_bytes", "Bytes received from any bucket", Counter, |buckets| {
            buckets.counters.received.load(Relaxed)
        });
        if self.config.bucket.url.is_some() {
            add("bucket_up", "Whether the daemon's bucket answered at the last look", Gauge, |buckets| {
                (!buckets.is_failing()).into()
            });
            add("bucket_pending", "VMs and snapshots that wait to be replicated", Gauge, |buckets| {
                buckets.database.backlog().unwrap_or_default().count
            });
            add(
                "bucket_oldest_pending_seconds",
                "How long the oldest of those has waited",
                Gauge,
                |buckets| buckets.database.backlog().unwrap_or_default().oldest_seconds,
            );
            self.journal.metrics.add(
                "bucket_failures",
                "Tries of replication that failed",
                self.failures.clone(),
            );
        }
    }

    /// Nothing if the daemon has no bucket.
    pub fn status(&self) -> Result<Option<BucketStatus>> {
        let config = &self.config.bucket;
        let Some(location) = &config.url else { return Ok(None) };
        let health = locked(&self.health).clone();
        let backlog = self.database.backlog()?;
        Ok(Some(BucketStatus {
            url: location.to_string(),
            holder: shown(&self.holder()?),
            encrypted: config.key.is_some(),
            replicate: config.replicate,
            reachable: health.as_ref().map(Result::is_ok),
            error: health.and_then(Result::err).map(|error| one_line(&error.message)).or(backlog.error),
            pending: backlog.count,
            oldest_pending_seconds: backlog.oldest_seconds,
            sent_bytes: self.counters.sent.load(Relaxed),
            received_bytes: self.counters.received.load(Relaxed),
        }))
    }
}
