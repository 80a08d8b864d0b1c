//! What `GET /metrics` reports.

pub use prometheus_client::metrics::counter::Counter;
pub use prometheus_client::metrics::family::Family;
pub use prometheus_client::metrics::gauge::Gauge;
pub use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use std::sync::Mutex;

use crate::locked;

/// Names and values. A value is written as it is, so it is never a user's text.
pub type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Mutex<Registry>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { registry: Mutex::new(Registry::with_prefix("ramet")) }
    }
}

impl Metrics {
    /// Serves `metric` from now on as `ramet_NAME`, a counter as `ramet_NAME_total`, and returns a
    /// handle to it. Call it once for each name. `help` gets its full stop here.
    pub fn add<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        locked(&self.registry).register(name, help, metric.clone());
        metric
    }
}
