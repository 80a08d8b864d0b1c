//! What has happened: events, histories and webhooks.

use ramet_base::error::Result;
use ramet_protocol::api::{
    CreateWebhook, EventList, History, NewWebhook, SnapshotId, VmId, Webhook, WebhookTest,
};
use ramet_protocol::limits::MAX_PAGE_ENTRIES;
use ramet_store::history::Span;
use ramet_store::{Attempt, RecordKind};

use super::Engine;
use crate::state::Pending;

impl Engine {
    /// The id that the events of a VM or a snapshot name. Events outlast their subject, so an id need not be that
    /// of one which exists.
    pub fn event_subject(&self, id_or_name: &str) -> Result<String> {
        if id_or_name.parse::<VmId>().is_ok() || id_or_name.parse::<SnapshotId>().is_ok() {
            return Ok(id_or_name.to_owned());
        }
        match self.vm_record(id_or_name) {
            Ok(vm) => Ok(vm.id.to_string()),
            Err(missing) => Ok(self.core.database.tombstone(RecordKind::Vm, id_or_name)?.ok_or(missing)?.id),
        }
    }

    /// Up to `limit` events after the one with the id `after`. Without `all`, those of commands and of progress are
    /// left out unless there is a `subject`.
    pub async fn events(
        &self,
        subject: Option<&str>,
        after: u64,
        limit: u32,
        all: bool,
    ) -> Result<EventList> {
        self.core.journal.read_events(subject, after, limit, all).await
    }

    /// As [`Self::events`], but waits until there is an event. Returns `None` once the engine has shut down
    /// and there are no more.
    pub async fn next_events(
        &self,
        subject: Option<&str>,
        mut after: u64,
        all: bool,
    ) -> Result<Option<EventList>> {
        let mut news = self.core.journal.subscribe();
        loop {
            let is_last = self.core.gate.is_finished();
            let page = self.events(subject, after, MAX_PAGE_ENTRIES, all).await?;
            if page.missed || !page.events.is_empty() {
                return Ok(Some(page));
            } else if is_last {
                return Ok(None);
            }
            after = page.last_id;
            tokio::select! {
                _ = news.changed() => {}
                () = self.core.gate.until_finished() => {}
            }
        }
    }

    /// An id is on disk before anyone learns of it, so that no power cut gives it to another event.
    pub async fn last_event_id(&self) -> Result<u64> {
        let newest = self.core.database.last_event_id()?;
        self.core.database.sync().await.map(|()| newest)
    }

    /// A page of a VM's history. A name is that of the VM which has it now, or else of the last that had it.
    pub async fn history(&self, vm: &str, span: &Span) -> Result<History> {
        let database = &self.core.database;
        let id = match self.vm_record(vm) {
            Ok(record) => record.id,
            Err(missing) => {
                let buried = database.tombstone(RecordKind::Vm, vm)?.map(|tombstone| tombstone.id);
                match buried.as_deref().unwrap_or(vm).parse() {
                    Ok(id) if database.has_history(&id)? => id,
                    _ => return Err(missing),
                }
            }
        };
        let page = database.history(&id, span)?;
        // As in `last_event_id`.
        database.sync().await.map(|()| page)
    }

    /// With the state of each backlog.
    pub fn list_webhooks(&self) -> Result<Vec<Webhook>> {
        self.core.webhooks.list()
    }

    /// Only this reply has its secret.
    pub fn create_webhook<'a>(
        &'a self,
        request: CreateWebhook,
        attempt: &'a Attempt,
    ) -> Pending<'a, NewWebhook> {
        Box::pin(self.core.webhooks.create(attempt, request))
    }

    /// Its backlog goes with it.
    pub async fn delete_webhook(&self, id: &str) -> Result<()> {
        self.core.webhooks.delete(id).await
    }

    /// Sends one message, ahead of the backlog.
    pub fn test_webhook<'a>(&'a self, id: &'a str) -> Pending<'a, WebhookTest> {
        Box::pin(self.core.webhooks.test(id))
    }

    /// Drops the oldest event of its backlog.
    pub async fn skip_webhook_event(&self, id: &str) -> Result<Webhook> {
        self.core.webhooks.skip(id).await
    }
}
