//! Changing a VM's life, labels, alarm and sizes.

use std::sync::Arc;

use ramet_protocol::agent::Request;
use ramet_protocol::api::{ChangeLife, ChangeVm, Code, EventKind, ResizeVm, Vm, VmState, check_labels};
use ramet_protocol::limits::{check_disk, check_machine};
use ramet_protocol::size::Size;

use super::power;
use crate::durable::{recover, triggers};
use crate::error::{Context, Error, Result};
use crate::life::parse_alarm;
use crate::turn::Turn;
use crate::{Daemon, agent};

pub async fn change(daemon: Arc<Daemon>, vm: String, request: ChangeVm) -> Result<Vm> {
    let mut turn = daemon.turn(&vm).await?;
    let what = format!("cannot change {}", turn.vm.label());
    let ChangeVm { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints, .. } = request;
    let life = ChangeLife { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints };
    let recovered = turn.vm.settings.life.checkpoints.recover;
    let changed = async {
        let settings = &mut turn.vm.settings;
        settings.life = settings.life.with(&life).map_err(Error::bad_request)?;
        settings.labels.retain(|key, _| !request.remove_labels.contains(key));
        settings.labels.extend(request.labels);
        check_labels(&settings.labels).map_err(Error::bad_request)?;
        if let Some(time) = &request.wake_at {
            turn.vm.alarms.outside = parse_alarm(time)?;
        }
        record(&turn).await
    };
    changed.await.context(what)?;
    triggers::after_change(&turn, recovered).await;
    Ok(turn.describe())
}

pub async fn change_life(turn: &mut Turn, change: &ChangeLife) -> Result<()> {
    let life = turn.vm.settings.life.with(change).map_err(Error::bad_request)?;
    if std::mem::replace(&mut turn.vm.settings.life, life) == life { Ok(()) } else { record(turn).await }
}

async fn record(turn: &Turn) -> Result<()> {
    if let Some(vmm) = turn.process() {
        vmm.activity.touch();
    }
    turn.save_with(EventKind::Changed, None)?;
    if let Some(vmm) = turn.process() {
        vmm.activity.rules_changed.notify_one();
    }
    turn.daemon.stored_more.notify_one();
    turn.daemon.database.sync().await
}

pub async fn resize(daemon: Arc<Daemon>, vm: String, request: ResizeVm) -> Result<Vm> {
    let mut turn = daemon.turn_for_use(&vm).await?;
    let what = format!("cannot resize {}", turn.vm.label());
    apply_sizes(&mut turn, &request).await.context(what)?;
    Ok(turn.describe())
}

async fn apply_sizes(turn: &mut Turn, request: &ResizeVm) -> Result<()> {
    recover::refuse_if_due(turn)?;
    let old = turn.vm.settings.clone();
    let (cpus, memory, disk) = ramet_spec::sizes(request)?;
    let cpus = cpus.unwrap_or(old.cpus);
    let (memory, new_disk) = (memory.unwrap_or(Size(old.memory_bytes)), disk.unwrap_or(Size(old.disk_bytes)));
    check_machine(cpus, memory).and(check_disk(new_disk)).map_err(Error::bad_request)?;
    if new_disk.0 < old.disk_bytes {
        return Err(Error::bad_request(format!("a disk only grows, and its has {}", Size(old.disk_bytes))));
    }
    if turn.vm.state != VmState::Stopped {
        if (cpus, memory.0) != (old.cpus, old.memory_bytes) {
            let advice =
                format!("its memory and vCPUs change only after `ramet vm stop {}`", turn.vm.label());
            return Err(Error::new(Code::WrongState, advice));
        }
        if disk.is_some() {
            power::wake(turn).await?;
        }
    }
    let guest = turn.process().filter(|_| disk.is_some()).map(|vmm| turn.guest().map(|guest| (vmm, guest)));
    let guest = guest.transpose()?;
    guest.as_ref().map_or(Ok(()), |(_, guest)| agent::require_full(guest))?;

    // The record comes first: a boot grows a disk to what it says, and could not shrink one.
    let settings = &mut turn.vm.settings;
    (settings.cpus, settings.memory_bytes, settings.disk_bytes) = (cpus, memory.0, new_disk.0);
    record(turn).await?;
    if let Some((vmm, guest)) = guest {
        let grown = async {
            vmm.grow_disk(new_disk).await?;
            agent::ask(&guest, Request::GrowDisk { bytes: new_disk.0 }).await
        };
        grown.await.context("its disk will have the new size after its next boot, but not now")?;
        triggers::after_resize(turn).await;
    }
    Ok(())
}
