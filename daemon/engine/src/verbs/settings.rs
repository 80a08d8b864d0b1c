//! Storing a change of a VM's settings, and notifying the policies of it.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{ChangeLife, EventKind};

use crate::vm_lock::VmLock;

pub async fn change_life(lock: &mut VmLock, change: &ChangeLife) -> Result<()> {
    let life = lock.vm.settings.life.with(change).map_err(Error::bad_request)?;
    if life == lock.vm.settings.life {
        return Ok(());
    }
    lock.vm.settings.life = life;
    record(lock).await
}

pub async fn record(lock: &VmLock) -> Result<()> {
    if let Some(vmm) = lock.process() {
        vmm.activity.touch();
    }
    lock.save_with(EventKind::Changed, None)?;
    if let Some(vmm) = lock.process() {
        vmm.activity.rules_changed.notify_one();
    }
    lock.core.stored_more.notify_one();
    lock.core.database.sync().await
}
