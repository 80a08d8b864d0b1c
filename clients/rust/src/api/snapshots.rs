//! Snapshots and checkpoints. `snapshot` is always an id or a name.

use std::io::Read;

use anyhow::Result;
use ramet_protocol::api::{
    CheckpointVm, DeletedSnapshot, Empty, ImportedSnapshot, Name, Snapshot, SnapshotDetails, SnapshotList,
    SnapshotVm, Spec,
};

use crate::client::Client;
use crate::http::connection::Reply;
use crate::http::request::Request;
use crate::route::{Query, of_snapshot, of_vm};
use crate::updates::{self, Updates};

impl Client {
    pub fn snapshot_vm(&self, vm: &str, request: &SnapshotVm) -> Result<Snapshot> {
        self.post(&of_vm(vm, "/snapshot"), request)
    }

    pub fn checkpoint_vm(&self, vm: &str, request: &CheckpointVm) -> Result<Snapshot> {
        self.post(&of_vm(vm, "/checkpoint"), request)
    }

    pub fn build_snapshot(&self, spec: &Spec) -> Result<Updates<Snapshot>> {
        Ok(Updates::new(self.send(updates::request("/v1/vms/snapshots").json(spec)?)?))
    }

    /// With `layers`, lists the cached layers of specs instead.
    pub fn list_snapshots(&self, layers: bool, labels: &[(String, String)]) -> Result<SnapshotList> {
        self.get(&format!(
            "/v1/vms/snapshots{}",
            Query::default().with_labels(labels).with_flag("layers", layers)
        ))
    }

    pub fn list_checkpoints(&self, vm: &str) -> Result<SnapshotList> {
        self.get(&format!("/v1/vms/snapshots{}", Query::default().with("checkpoints", vm)))
    }

    pub fn get_snapshot(&self, snapshot: &str) -> Result<SnapshotDetails> {
        self.get(&of_snapshot(snapshot, ""))
    }

    pub fn verify_snapshot(&self, snapshot: &str) -> Result<Snapshot> {
        self.post(&of_snapshot(snapshot, "/verify"), &Empty {})
    }

    /// With `forget`, the snapshot is never rebuilt, even if it was made to be.
    pub fn delete_snapshot(&self, snapshot: &str, forget: bool) -> Result<DeletedSnapshot> {
        self.delete(&format!("{}{}", of_snapshot(snapshot, ""), Query::default().with_flag("forget", forget)))
    }

    /// The reply's body is the export file.
    pub fn export_snapshot(&self, snapshot: &str) -> Result<Reply> {
        self.send(Request::new("GET", &of_snapshot(snapshot, "/export")))
    }

    pub fn import_snapshot(&self, name: Option<&Name>, file: impl Read) -> Result<ImportedSnapshot> {
        let route = format!("/v1/snapshots/import{}", Query::default().with_each("name", name));
        let request = Request::new("POST", &route).header("Content-Type", "application/octet-stream");
        self.read_json(self.upload(request, file)?)
    }
}
