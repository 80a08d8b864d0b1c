//! Buckets: sending and fetching snapshots, and moving VMs between hosts.

use ramet_protocol::api::{
    BucketContents, DeleteFromBucket, Pruned, PullSnapshot, PullVm, PulledSnapshot, PushSnapshot, PushVm,
    Pushed, UseBucket, Vm,
};

use super::Engine;
use crate::bucket::{snapshots, take_over, vms};
use crate::state::Pending;

impl Engine {
    /// Sends the layers that the bucket lacks.
    pub fn push_snapshot<'a>(&'a self, snapshot: &'a str, request: PushSnapshot) -> Pending<'a, Pushed> {
        Box::pin(snapshots::push(&self.core, snapshot, request))
    }

    /// Fetches the layers that this host lacks.
    pub fn pull_snapshot(&self, request: PullSnapshot) -> Pending<'_, PulledSnapshot> {
        Box::pin(snapshots::pull(&self.core, request))
    }

    /// Suspends a VM, saves it in the daemon's own bucket, and gives up its lease.
    pub fn push_vm<'a>(&'a self, vm: &'a str, request: PushVm) -> Pending<'a, Pushed> {
        Box::pin(vms::push(&self.core, vm, request))
    }

    /// Takes a VM over, with its lease. It is left at rest.
    pub fn pull_vm<'a>(&'a self, vm: &'a str, request: PullVm) -> Pending<'a, Vm> {
        Box::pin(take_over::pull(&self.core, vm, request))
    }

    /// The snapshots and VMs in a bucket.
    pub fn list_bucket(&self, request: UseBucket) -> Pending<'_, BucketContents> {
        Box::pin(self.core.buckets.list(request))
    }

    /// No host's own copy is touched.
    pub fn delete_from_bucket(&self, request: DeleteFromBucket) -> Pending<'_, ()> {
        Box::pin(self.core.buckets.delete(request))
    }

    /// Deletes the objects that nothing in the bucket needs.
    pub fn prune_bucket(&self, request: UseBucket) -> Pending<'_, Pruned> {
        Box::pin(self.core.buckets.prune(request))
    }
}
