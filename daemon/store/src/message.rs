//! An event as the outbox holds it for a webhook.

use ramet_base::clock::now;
use ramet_base::error::Result;
use ramet_base::random;
use ramet_protocol::api::{Event, SnapshotId};
use serde::Serialize;
use serde_json::json;

pub struct Message {
    /// The same at every try.
    pub id: String,
    pub body: String,
}

impl Message {
    pub fn of(event: &Event) -> Result<Self> {
        Self::new(&type_of(event), &event.time, event)
    }

    pub fn test(webhook: &str) -> Result<Self> {
        Self::new("webhook.test", &now(), json!({"webhookId": webhook}))
    }

    fn new(kind: &str, time: &str, data: impl Serialize) -> Result<Self> {
        let id = format!("msg_{:032x}", u128::from_le_bytes(random()?));
        Ok(Self { id, body: json!({"type": kind, "timestamp": time, "data": data}).to_string() })
    }
}

/// Such as `vm.crashed`.
pub(crate) fn type_of(event: &Event) -> String {
    let noun = if event.subject.parse::<SnapshotId>().is_ok() { "snapshot" } else { "vm" };
    format!("{noun}.{}", event.kind)
}
