//! Changing a VM's life, labels, alarm and sizes.

use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{ChangeLife, ChangeVm, Code, ResizeVm, Vm, VmState, check_labels};
use ramet_protocol::limits::{check_disk, check_machine};
use ramet_protocol::size::Size;

use super::wake_time::parse_alarm;
use super::{materialize, power, settings};
use crate::checkpoint::triggers;
use crate::state::Core;
use crate::vm_lock::VmLock;

pub async fn change(core: Arc<Core>, vm: String, request: ChangeVm) -> Result<Vm> {
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let what = format!("cannot change {}", lock.vm.label());
    let ChangeVm { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints, .. } = request;
    let life = ChangeLife { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints };
    let recovered = lock.vm.settings.life.checkpoints.recover;
    let changed = async {
        let new = &mut lock.vm.settings;
        new.life = new.life.with(&life).map_err(Error::bad_request)?;
        new.labels.retain(|key, _| !request.remove_labels.contains(key));
        new.labels.extend(request.labels);
        check_labels(&new.labels).map_err(Error::bad_request)?;
        if let Some(time) = &request.wake_at {
            lock.vm.alarms.outside = parse_alarm(time)?;
        }
        settings::record(&lock).await
    };
    changed.await.context(what)?;
    triggers::after_change(&lock, recovered).await;
    Ok(lock.describe())
}

pub async fn resize(core: Arc<Core>, vm: String, request: ResizeVm) -> Result<Vm> {
    materialize::vm(&core, &vm).await?;
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let what = format!("cannot resize {}", lock.vm.label());
    apply_sizes(&mut lock, &request).await.context(what)?;
    Ok(lock.describe())
}

async fn apply_sizes(lock: &mut VmLock, request: &ResizeVm) -> Result<()> {
    lock.refuse_if_due_to_recover()?;
    let old = lock.vm.settings.clone();
    let (cpus, memory, disk) = ramet_spec::sizes(request)?;
    let cpus = cpus.unwrap_or(old.cpus);
    let memory = memory.unwrap_or(Size(old.memory_bytes));
    let new_disk = disk.unwrap_or(Size(old.disk_bytes));
    check_machine(cpus, memory).and(check_disk(new_disk)).map_err(Error::bad_request)?;
    if new_disk.0 < old.disk_bytes {
        return Err(Error::bad_request(format!("a disk only grows, and its has {}", Size(old.disk_bytes))));
    }
    if lock.vm.state != VmState::Stopped {
        if (cpus, memory.0) != (old.cpus, old.memory_bytes) {
            let advice =
                format!("its memory and vCPUs change only after `ramet vm stop {}`", lock.vm.label());
            return Err(Error::new(Code::WrongState, advice));
        }
        if disk.is_some() {
            power::wake(lock).await?;
        }
    }
    let growing = match lock.process() {
        Some(vmm) if disk.is_some() => Some((vmm, lock.guest()?)),
        _ => None,
    };

    // The record comes first: a boot grows a disk to what it says, and could not shrink one.
    let new = &mut lock.vm.settings;
    new.cpus = cpus;
    new.memory_bytes = memory.0;
    new.disk_bytes = new_disk.0;
    settings::record(lock).await?;
    if let Some((vmm, guest)) = growing {
        let grown = async {
            vmm.grow_disk(new_disk).await?;
            guest.grow_disk(new_disk.0).await
        };
        grown.await.context("its disk will have the new size after its next boot, but not now")?;
        triggers::after_resize(lock).await;
    }
    Ok(())
}
