//! Buckets: sending and fetching snapshots, and moving VMs between hosts.

use ramet_base::error::Result;
use ramet_protocol::api::{
    BucketContents, DeleteFromBucket, Pruned, PullSnapshot, PullVm, PulledSnapshot, PushSnapshot, PushVm,
    Pushed, UseBucket, Vm,
};

use super::Engine;
use crate::bucket::{snapshots, take_over, vms};

impl Engine {
    /// Sends the layers that the bucket lacks.
    pub async fn push_snapshot(&self, snapshot: &str, request: PushSnapshot) -> Result<Pushed> {
        snapshots::push(&self.core, snapshot, request).await
    }

    /// Fetches the layers that this host lacks.
    pub async fn pull_snapshot(&self, request: PullSnapshot) -> Result<PulledSnapshot> {
        snapshots::pull(&self.core, request).await
    }

    /// Suspends a VM, saves it in the daemon's own bucket, and gives up its lease.
    pub async fn push_vm(&self, vm: &str, request: PushVm) -> Result<Pushed> {
        vms::push(&self.core, vm, request).await
    }

    /// Takes a VM over, with its lease. It is left at rest.
    pub async fn pull_vm(&self, vm: &str, request: PullVm) -> Result<Vm> {
        take_over::pull(&self.core, vm, request).await
    }

    /// The snapshots and VMs in a bucket.
    pub async fn list_bucket(&self, request: UseBucket) -> Result<BucketContents> {
        self.core.buckets.list(request).await
    }

    /// No host's own copy is touched.
    pub async fn delete_from_bucket(&self, request: DeleteFromBucket) -> Result<()> {
        self.core.buckets.delete(request).await
    }

    /// Deletes the objects that nothing in the bucket needs.
    pub async fn prune_bucket(&self, request: UseBucket) -> Result<Pruned> {
        self.core.buckets.prune(request).await
    }
}
