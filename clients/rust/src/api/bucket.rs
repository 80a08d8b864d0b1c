//! Snapshots and VMs in S3 storage.

use anyhow::Result;
use ramet_protocol::api::{
    BucketContents, DeleteFromBucket, Empty, Pruned, PullSnapshot, PullVm, PulledSnapshot, PushSnapshot,
    PushVm, Pushed, UseBucket, Vm,
};

use crate::client::Client;
use crate::route::{of_snapshot, of_vm};

impl Client {
    pub fn list_bucket(&self, request: &UseBucket) -> Result<BucketContents> {
        self.post("/v1/bucket/list", request)
    }

    pub fn delete_from_bucket(&self, request: &DeleteFromBucket) -> Result<Empty> {
        self.post("/v1/bucket/delete", request)
    }

    pub fn prune_bucket(&self, request: &UseBucket) -> Result<Pruned> {
        self.post("/v1/bucket/prune", request)
    }

    pub fn push_snapshot(&self, snapshot: &str, request: &PushSnapshot) -> Result<Pushed> {
        self.post(&of_snapshot(snapshot, "/push"), request)
    }

    pub fn pull_snapshot(&self, request: &PullSnapshot) -> Result<PulledSnapshot> {
        self.post("/v1/bucket/pull", request)
    }

    pub fn push_vm(&self, vm: &str, request: &PushVm) -> Result<Pushed> {
        self.post(&of_vm(vm, "/push"), request)
    }

    pub fn pull_vm(&self, vm: &str, request: &PullVm) -> Result<Vm> {
        self.post(&of_vm(vm, "/pull"), request)
    }
}
