//! What `GET /metrics` reports: here what is counted as it happens, and in [`present`] what is read
//! at a scrape.

mod present;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus_client::encoding::prometheus_text::encode;
pub use prometheus_client::metrics::counter::Counter;
pub use prometheus_client::metrics::family::Family;
pub use prometheus_client::metrics::gauge::Gauge;
pub use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use ramet_protocol::api::{Event, EventKind};

use crate::database::unix_millis;
use crate::error::{Error, Result};
use crate::webhooks::message::kinds;
use crate::{Daemon, locked};

/// From a fork on hardware to a large suspend on an emulated host.
const SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const VERBS: [&str; 7] = ["create", "boot", "resume", "fork", "suspend", "snapshot", "checkpoint"];

/// Names and values. A value is written as it is, so it is never a user's text.
pub type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Mutex<Registry>,
    events: Family<Labels<1>, Counter>,
    durations: Family<Labels<1>, Histogram>,
    pub requests: Family<Labels<3>, Counter>,
    pub over_storage_budget: Gauge,
    pub disk_full: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            registry: Mutex::new(Registry::with_prefix("ramet")),
            events: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            requests: Family::default(),
            over_storage_budget: Gauge::default(),
            disk_full: Gauge::default(),
        };
        metrics.add("events", "Events of VMs and snapshots", metrics.events.clone());
        metrics.add("verb_duration_seconds", "How long verbs that succeeded took", metrics.durations.clone());
        metrics.add("http_requests", "Requests to the API", metrics.requests.clone());
        let over = metrics.over_storage_budget.clone();
        metrics.add("storage_over_budget", "1 if eviction cannot keep to the storage budget", over);
        metrics.add("disk_full", "1 while the data directory's disk is full", metrics.disk_full.clone());
        let start = metrics.add("start_time_seconds", "When the daemon started", <Gauge>::default());
        start.set((unix_millis() / 1000) as i64);
        // Prometheus sees no increase in a series that begins at 1.
        kinds().into_iter().for_each(|kind| drop(metrics.events.get_or_create(&[("kind", kind)])));
        VERBS.into_iter().for_each(|verb| drop(metrics.durations.get_or_create(&[("verb", verb.into())])));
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

pub async fn scrape(daemon: &Daemon) -> Result<String> {
    let (present, mut text) = (present::read(daemon).await?, String::new());
    encode(&mut text, &present).map_err(Error::internal)?;
    encode(&mut text, &locked(&daemon.metrics.registry)).map_err(Error::internal)?;
    Ok(text)
}
