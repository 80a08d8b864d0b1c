//! The queue of replication. A verb only adds a row to it, and one task of the engine works it off.

use std::sync::Arc;

use ramet_base::config::Config;
use ramet_base::config::bucket::HandOver;
use ramet_base::error::Result;
use ramet_journal::{EventObserver, Journal};
use ramet_protocol::api::{Event, EventKind, SnapshotId, VmId, VmState};
use ramet_store::Database;
use ramet_store::leases::LeaseState;
use ramet_store::replicas::ReplicaRequest;
use tokio::sync::Notify;
use tracing::warn;

pub struct ReplicaQueue {
    /// Notified when a row has been added.
    pub grown: Notify,
    pub(super) database: Arc<Database>,
    pub(super) config: Arc<Config>,
}

impl EventObserver for ReplicaQueue {
    fn observe(&self, _: &Journal, Event { kind, subject, details, .. }: &Event) {
        let kind = *kind;
        if self.config.bucket.url.is_some() {
            let noted = match (subject.parse(), subject.parse(), &details.snapshot_id) {
                (_, _, Some(checkpoint)) if kind == EventKind::Checkpointed => self.note_snapshot(checkpoint),
                (Ok(vm), _, _) => self.note_vm(kind, &vm),
                (_, Ok(snapshot), _) if kind == EventKind::Created => self.note_snapshot(&snapshot),
                _ => Ok(()),
            };
            noted.unwrap_or_else(|error| warn!("cannot queue {subject} for the bucket: {error}"));
        }
    }
}

impl ReplicaQueue {
    pub fn new(database: Arc<Database>, config: Arc<Config>) -> Arc<Self> {
        Arc::new(Self { grown: Notify::new(), database, config })
    }

    fn note_vm(&self, kind: EventKind, vm: &VmId) -> Result<()> {
        use EventKind::*;
        let config = &self.config.bucket;
        let hand_over = match kind {
            Suspended | Stopped | Killed => Some(config.hand_over == HandOver::Always),
            Created | Crashed => Some(false),
            Changed | Deleted | Evicted => None,
            _ => return Ok(()),
        };
        // Without replication, what the bucket offers or holds for this daemon must still be true.
        let is_gone = matches!(kind, Deleted | Evicted);
        if config.replicate
            || self.database.lease(vm)?.is_some_and(|lease| is_gone || lease.standing == LeaseState::Released)
        {
            self.add(vm.as_str(), ReplicaRequest { hand_over, ..ReplicaRequest::default() });
        }
        Ok(())
    }

    fn note_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let record = self.database.snapshot(id.as_str())?.filter(|_| self.config.bucket.replicate);
        let Some(record) = record else { return Ok(()) };
        self.add(id.as_str(), ReplicaRequest::default());
        let is_left =
            record.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.shown.reason.is_for_undo());
        if record.has_memory
            && !is_left
            && !record.is_foreign()
            && self.database.vm(record.source_vm_id.as_str())?.is_some_and(|vm| vm.state == VmState::Running)
        {
            self.add(
                record.source_vm_id.as_str(),
                ReplicaRequest { snapshot: Some(id), ..ReplicaRequest::default() },
            );
        }
        Ok(())
    }

    /// For a VM that rests because somebody asked.
    pub async fn hand_over(&self, vm: &VmId) {
        if self.config.bucket.replicate {
            let hand_over = Some(self.config.bucket.hand_over != HandOver::Never);
            self.add(vm.as_str(), ReplicaRequest { hand_over, ..ReplicaRequest::default() });
            self.database.sync().await.unwrap_or_else(|error| warn!("{error}"));
        }
    }

    /// Queues the removal of a deleted checkpoint. Otherwise the bucket would keep every checkpoint ever
    /// taken.
    pub fn withdraw(&self, checkpoint: &SnapshotId) {
        if self.config.bucket.replicate {
            self.add(checkpoint.as_str(), ReplicaRequest { remove: true, ..ReplicaRequest::default() });
        }
    }

    pub fn add(&self, subject: &str, request: ReplicaRequest) {
        let queued = self.database.queue_replica(subject, request);
        queued.unwrap_or_else(|error| warn!("cannot queue {subject} for the bucket: {error}"));
        self.grown.notify_one();
    }
}
