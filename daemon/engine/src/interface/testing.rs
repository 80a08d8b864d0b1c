//! What the tests of other crates need to set a scene that no request can.

use ramet_base::locks::ExclusiveLock;
use ramet_journal::Journal;
use ramet_protocol::api::VmId;
use ramet_store::VmRecord;

use super::Engine;
use crate::vm_lock::VmLock;

impl Engine {
    /// For making up events.
    pub fn journal(&self) -> &Journal {
        &self.core.journal
    }

    /// The VM is busy while the result lives, as it is during a verb.
    pub async fn lock_vm(&self, vm: &VmId) -> ExclusiveLock {
        self.core.locks.vms.exclusive(vm).await
    }

    /// The folder that this VM would get if it were created now.
    pub async fn folder_for_new_vm(&self, vm: VmRecord) -> String {
        VmLock::for_new_vm(&self.core, vm).await.vm.folder.clone()
    }

    /// As [`Self::start`] does, but without connecting to the bucket.
    pub fn add_bucket_metrics(&self) {
        self.core.buckets.add_metrics();
    }
}
