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
use crate::state::Pending;
use crate::storage::adopt::{Adopted, Naming};
use crate::storage::export;
use crate::verbs::create::{self, CreateOptions};
use crate::verbs::{delete, materialize, snapshot};

impl Engine {
    /// Returns when the snapshot of a VM in any state is safe on disk.
    pub fn take_snapshot(&self, vm: &str, request: SnapshotVm, attempt: Attempt) -> Pending<'_, Snapshot> {
        let vm = vm.to_owned();
        self.run(|core| snapshot::take(core, vm, request, attempt))
    }

    /// As [`Self::take_snapshot`], for one that belongs to its VM, and that a crash goes back to.
    pub fn take_checkpoint(
        &self,
        vm: &str,
        label: Option<String>,
        attempt: Attempt,
    ) -> Pending<'_, Snapshot> {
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
    }

    /// Builds a snapshot from a spec. Without an image in that, it starts from `debian`.
    pub fn create_snapshot(&self, spec: Box<Spec>, options: CreateOptions) -> Pending<'_, Snapshot> {
        self.run(|core| create::snapshot(core, spec, options))
    }

    /// With `forget`, it is not rebuilt even if it asked to be.
    pub fn delete_snapshot(&self, snapshot: &str, forget: bool) -> Pending<'_, SnapshotId> {
        let snapshot = snapshot.to_owned();
        self.run(|core| delete::snapshot(core, snapshot, forget))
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
    pub fn inspect_snapshot<'a>(&'a self, id_or_name: &'a str) -> Pending<'a, SnapshotDetails> {
        Box::pin(snapshot::inspect(&self.core, id_or_name))
    }

    /// Reads all of it, and compares that with its hashes.
    pub fn verify_snapshot<'a>(&'a self, id_or_name: &'a str) -> Pending<'a, Snapshot> {
        Box::pin(snapshot::verify(&self.core, id_or_name))
    }

    /// The bytes of an export file. A failure after the first ends the stream with an error.
    pub fn export_snapshot<'a>(
        &'a self,
        snapshot: &'a str,
    ) -> Pending<'a, BoxStream<'static, Result<Vec<u8>>>> {
        Box::pin(export::export(&self.core, snapshot))
    }

    /// Reads an export file. Nothing is recorded before its last byte has been checked.
    pub fn import_snapshot(
        &self,
        file: BoxStream<'static, io::Result<Bytes>>,
        naming: Naming,
    ) -> Pending<'_, Adopted> {
        Box::pin(export::import(&self.core, file, naming))
    }

    fn snapshot_list(&self, page: Page<SnapshotRecord>) -> Result<SnapshotList> {
        Ok(SnapshotList {
            snapshots: page.entries.into_iter().map(SnapshotRecord::into_api).collect(),
            next_cursor: page.next.map(|next| next.to_string()),
            total_count: self.core.database.snapshot_count()?,
        })
    }
}
