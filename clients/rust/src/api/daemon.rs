//! The daemon itself, and its webhooks.

use anyhow::Result;
use ramet_protocol::api::{
    CreateWebhook, DaemonStatus, Empty, NewWebhook, Recover, Recovery, ShutDown, Webhook, WebhookList,
    WebhookTest,
};

use crate::client::Client;
use crate::route::escape;

impl Client {
    pub fn status(&self) -> Result<DaemonStatus> {
        self.get("/v1/status")
    }

    /// Returns once the VMs are suspended, which is before the daemon has ended.
    pub fn shut_down(&self) -> Result<ShutDown> {
        self.post("/v1/shutdown", &Empty {})
    }

    pub fn recover(&self, request: &Recover) -> Result<Recovery> {
        self.post("/v1/recover", request)
    }

    pub fn create_webhook(&self, request: &CreateWebhook) -> Result<NewWebhook> {
        self.post("/v1/webhooks", request)
    }

    pub fn list_webhooks(&self) -> Result<WebhookList> {
        self.get("/v1/webhooks")
    }

    pub fn test_webhook(&self, id: &str) -> Result<WebhookTest> {
        self.post(&format!("/v1/webhooks/{}/test", escape(id)), &Empty {})
    }

    /// Drops the oldest event in the webhook's backlog.
    pub fn skip_webhook_event(&self, id: &str) -> Result<Webhook> {
        self.post(&format!("/v1/webhooks/{}/skip", escape(id)), &Empty {})
    }

    pub fn delete_webhook(&self, id: &str) -> Result<Empty> {
        self.delete(&format!("/v1/webhooks/{}", escape(id)))
    }
}
