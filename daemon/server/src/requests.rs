//! Counting and logging HTTP requests. Both name a request by its route's template, since its path, its query and
//! its headers may hold a user's data.

use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::MatchedPath;
use axum::http::Method;
use axum::response::Response;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use ramet_base::error::{Error, Result};
use tokio::time::Instant;
use tracing::{Instrument, debug, debug_span};

/// A client can make up any other, and each would be a new series.
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// Stands for an unknown method or route.
pub const OTHER: &str = "other";

pub struct RequestCounter {
    registry: Registry,
    requests: Family<[(&'static str, String); 3], Counter>,
}

impl Default for RequestCounter {
    fn default() -> Self {
        let requests = Family::default();
        let mut registry = Registry::with_prefix("ramet");
        registry.register("http_requests", "Requests to the API", requests.clone());
        Self { registry, requests }
    }
}

impl RequestCounter {
    pub fn count(&self, method: &str, route: &str, reply: &Response) {
        let labels = [
            ("method", method.into()),
            ("route", route_of(reply, route).into()),
            ("status", reply.status().as_u16().to_string()),
        ];
        self.requests.get_or_create(&labels).inc();
    }

    /// Adds the counts to a page in Prometheus's text format.
    pub fn encode(&self, page: &mut String) -> Result<()> {
        encode(page, &self.registry).map_err(Error::internal)
    }
}

pub fn method_name(method: &Method) -> &'static str {
    METHODS.into_iter().find(|known| method == known).unwrap_or(OTHER)
}

/// Runs `answer` in a span with a new request id, and logs a line when the head of its reply is ready.
pub async fn traced(method: &str, route: &str, answer: impl Future<Output = Response>) -> Response {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let span = debug_span!("request", request = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1, method, route);
    let began = Instant::now();
    let reply = answer.instrument(span.clone()).await;
    span.in_scope(|| {
        debug!(
            route = route_of(&reply, route),
            status = reply.status().as_u16(),
            durationMs = began.elapsed().as_millis() as u64,
            "answered a request"
        );
    });
    reply
}

/// A nested router may have put the route that it matched in the reply.
fn route_of<'a>(reply: &'a Response, outer: &'a str) -> &'a str {
    reply.extensions().get().map_or(outer, MatchedPath::as_str)
}
