//! Snapshots and checkpoints.

use std::io;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use ramet_base::error::Result;
use ramet_protocol::api::{
    Checkpoint, CheckpointReason, Snapshot, SnapshotDetails, SnapshotId, SnapshotList, SnapshotVm, Spec,
};
use ramet_store::{Attempt, Page, RecordKind, SnapshotRecord, Wanted};

use super::Engine;
use crate::checkpoint;
use crate::storage::adopt::{Adopted, Naming};
use crate::storage::export;
use crate::verbs::create::{self, CreateOptions};
use crate::verbs::{delete, materialize, snapshot};

impl Engine {
    /// Returns when the snapshot of a VM in any state is safe on disk.
    pub async fn take_snapshot(&self, vm: &str, request: SnapshotVm, attempt: Attempt) -> Result<Snapshot> {
        let vm = vm.to_owned();
        self.run(|core| snapshot::take(core, vm, request, attempt)).await
    }

    /// As [`Self::take_snapshot`], for one that belongs to its VM, and that a crash goes back to.
    pub async fn take_checkpoint(
        &self,
        vm: &str,
        label: Option<String>,
        attempt: Attempt,
    ) -> Result<Snapshot> {
        let vm = vm.to_owned();
        self.run(|core| async move {
            materialize::vm(&core, &vm).await?;
            checkpoint::asked(
                core,
                vm,
                attempt.snapshot_id(),
                Checkpoint { label, reason: CheckpointReason::Asked },
            )
            .await
        })
        .await
    }

    /// Builds a snapshot from a spec. Without an image in that, it starts from `debian`.
    pub async fn create_snapshot(&self, spec: Box<Spec>, options: CreateOptions) -> Result<Snapshot> {
        self.run(|core| create::snapshot(core, spec, options)).await
    }

    /// With `forget`, it is not rebuilt even if it asked to be.
    pub async fn delete_snapshot(&self, snapshot: &str, forget: bool) -> Result<SnapshotId> {
        let snapshot = snapshot.to_owned();
        self.run(|core| delete::snapshot(core, snapshot, forget)).await
    }

    /// The error says what became of one that is gone.
    pub fn snapshot_record(&self, snapshot: &str) -> Result<SnapshotRecord> {
        self.core.database.require_snapshot(snapshot)
    }

    /// As [`Self::snapshot_record`], for a caller to whom a missing snapshot is no error.
    pub fn find_snapshot_record(&self, snapshot: &str) -> Result<Option<SnapshotRecord>> {
        self.core.database.snapshot(snapshot)
    }

    /// Whether a snapshot that was deleted or evicted had this id or name.
    pub fn was_snapshot(&self, snapshot: &str) -> Result<bool> {
        Ok(self.core.database.tombstone(RecordKind::Snapshot, snapshot)?.is_some())
    }

    /// One page of the records of the users' snapshots.
    pub fn snapshot_records(&self, wanted: &Wanted) -> Result<Page<SnapshotRecord>> {
        self.core.database.snapshots(false, wanted)
    }

    /// One page of the users' snapshots, or with `layers` of the cached layers.
    pub fn list_snapshots(&self, layers: bool, wanted: &Wanted) -> Result<SnapshotList> {
        self.snapshot_list(self.core.database.snapshots(layers, wanted)?)
    }

    /// One page of a VM's checkpoints.
    pub fn list_checkpoints(&self, vm: &str, wanted: &Wanted) -> Result<SnapshotList> {
        self.snapshot_list(self.core.database.checkpoints(&self.vm_record(vm)?.id, wanted)?)
    }

    /// With what its layers hold.
    pub async fn inspect_snapshot(&self, id_or_name: &str) -> Result<SnapshotDetails> {
        snapshot::inspect(&self.core, id_or_name).await
    }

    /// Reads all of it, and compares that with its hashes.
    pub async fn verify_snapshot(&self, id_or_name: &str) -> Result<Snapshot> {
        snapshot::verify(&self.core, id_or_name).await
    }

    /// The bytes of an export file. A failure after the first ends the stream with an error.
    pub async fn export_snapshot(&self, snapshot: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        export::export(&self.core, snapshot).await
    }

    /// Reads an export file. Nothing is recorded before its last byte has been checked.
    pub async fn import_snapshot(
        &self,
        file: BoxStream<'static, io::Result<Bytes>>,
        naming: Naming,
    ) -> Result<Adopted> {
        export::import(&self.core, file, naming).await
    }

    fn snapshot_list(&self, page: Page<SnapshotRecord>) -> Result<SnapshotList> {
        Ok(SnapshotList {
            snapshots: page.entries.into_iter().map(SnapshotRecord::into_api).collect(),
            next_cursor: page.next.map(|next| next.to_string()),
            total_count: self.core.database.snapshot_count()?,
        })
    }
}
