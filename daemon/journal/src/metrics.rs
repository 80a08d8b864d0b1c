//! The metrics that are counted as things happen.

use std::sync::Mutex;
use std::time::Duration;

use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::registry::{Metric, Registry};
use ramet_base::clock::unix_seconds;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::api::{Event, EventKind};
use tokio::time::Instant;

use crate::webhooks::message::kinds;

pub use prometheus_client::metrics::counter::Counter;
pub use prometheus_client::metrics::family::Family;
pub use prometheus_client::metrics::gauge::Gauge;
pub use prometheus_client::metrics::histogram::Histogram;

/// From a fork on hardware to a large suspend on an emulated host.
const SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const VERBS: [&str; 7] = ["create", "boot", "resume", "fork", "suspend", "snapshot", "checkpoint"];

/// Names and values. A value is written as it is, so it is never a user's text.
pub type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Mutex<Registry>,
    events: Family<Labels<1>, Counter>,
    durations: Family<Labels<1>, Histogram>,

    pub over_storage_budget: Gauge,
    pub disk_full: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            registry: Mutex::new(Registry::with_prefix("ramet")),
            events: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(SECONDS)),

            over_storage_budget: Gauge::default(),
            disk_full: Gauge::default(),
        };
        metrics.add("events", "Events of VMs and snapshots", metrics.events.clone());
        metrics.add("verb_duration_seconds", "How long verbs that succeeded took", metrics.durations.clone());

        let over = metrics.over_storage_budget.clone();
        metrics.add("storage_over_budget", "1 if eviction cannot keep to the storage budget", over);
        metrics.add("disk_full", "1 while the data directory's disk is full", metrics.disk_full.clone());
        let start = metrics.add("start_time_seconds", "When the daemon started", <Gauge>::default());
        start.set(unix_seconds() as i64);
        // Prometheus sees no increase in a series that begins at 1.
        for kind in kinds() {
            drop(metrics.events.get_or_create(&[("kind", kind)]));
        }
        for verb in VERBS {
            drop(metrics.durations.get_or_create(&[("verb", verb.into())]));
        }
        metrics
    }
}

impl Metrics {
    /// Serves `metric` from now on as `ramet_NAME`, a counter as `ramet_NAME_total`, and returns a
    /// handle to it. Call it once for each name. `help` gets its full stop here.
    pub fn add<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        locked(&self.registry).register(name, help, metric.clone());
        metric
    }

    /// Adds them to a page in Prometheus's text format.
    pub fn encode(&self, page: &mut String) -> Result<()> {
        encode(page, &locked(&self.registry)).map_err(Error::internal)
    }

    pub fn count(&self, event: &Event) {
        self.events.get_or_create(&[("kind", event.kind.to_string())]).inc();
        if let (EventKind::Checkpointed, Some(millis)) = (event.kind, event.details.duration_ms) {
            self.observe("checkpoint", Duration::from_millis(millis));
        }
    }

    /// For a verb that has just succeeded.
    pub fn took(&self, verb: &'static str, since: Instant) {
        self.observe(verb, since.elapsed());
    }

    fn observe(&self, verb: &'static str, time: Duration) {
        debug_assert!(VERBS.contains(&verb));
        self.durations.get_or_create(&[("verb", verb.into())]).observe(time.as_secs_f64());
    }
}
