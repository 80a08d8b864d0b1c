//! Rollback: a snapshot takes a VM's place. It is started beside the VM and swapped in only once
//! it runs and is safe on disk, so a failure harms nothing.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_protocol::api::{Event, EventDetails, EventKind, RollbackVm, Vm, VmState};

use super::delete::clear_scrap;
use super::launch::{Source, launch};
use crate::bucket::snapshots::pull_if_missing;
use crate::database::{Settings, SnapshotRecord, VmRecord};
use crate::durable::{triggers, undo};
use crate::error::{Context, Result};
use crate::guest::Gone;
use crate::life::Alarms;
use crate::life::admission::admit;
use crate::turn::Turn;
use crate::vmm::{Identity, Vmm, traffic_of};
use crate::{Daemon, random};

pub async fn rollback(daemon: Arc<Daemon>, vm: String, request: RollbackVm) -> Result<Vm> {
    // The VM's other verbs do not wait for a bucket.
    pull_if_missing(&daemon, &request.snapshot_id).await?;
    let mut turn = daemon.turn_for_use(&vm).await?;
    let (snapshot, _held) = daemon.hold_snapshot(&request.snapshot_id).await?;
    let what = format!("cannot roll {} back to {}", turn.vm.label(), snapshot.label());
    undo::replace(&mut turn, &snapshot, undo::Cause::Asked, snapshot.id.as_str()).await.context(what)?;
    Ok(turn.describe())
}

/// A [`replace`] that somebody asked for. `why` is the message of its event.
pub async fn roll_back(turn: &mut Turn, snapshot: &SnapshotRecord, why: &str) -> Result<()> {
    let (daemon, id) = (turn.daemon.clone(), turn.vm.id.clone());
    let details = EventDetails { snapshot_id: Some(snapshot.id.clone()), ..EventDetails::default() };
    replace(turn, snapshot, || daemon.event(EventKind::RolledBack, id.as_str(), Some(why), details)).await?;
    triggers::anchor(turn).await;
    Ok(())
}

/// What was set from outside stays the VM's own.
pub fn settings_at(vm: &VmRecord, snapshot: &SnapshotRecord) -> Settings {
    Settings {
        env: vm.settings.env.clone(),
        policy: vm.settings.policy.clone(),
        secrets: vm.settings.secrets.clone(),
        life: vm.settings.life,
        labels: vm.settings.labels.clone(),
        ..snapshot.settings.clone()
    }
}

/// `tell` makes the event, at the moment of the swap.
pub async fn replace(turn: &mut Turn, snapshot: &SnapshotRecord, tell: impl FnOnce() -> Event) -> Result<()> {
    let daemon = turn.daemon.clone();
    if let Some(vmm) = turn.process() {
        vmm.read_counters().await;
    }
    let new = VmRecord {
        folder: format!("{}.{:08x}", turn.vm.id, u32::from_le_bytes(random()?)),
        state: VmState::Running,
        settings: settings_at(&turn.vm, snapshot),
        snapshot_id: Some(snapshot.id.clone()),
        last_exit: None,
        interrupted: false,
        alarms: Alarms { guest: None, ..turn.vm.alarms.ahead() },
        traffic: turn.vm.traffic.plus(traffic_of(turn.process().as_deref())),
        ..turn.vm.clone()
    };
    let _ticket = admit(&daemon, from_ref(&new)).await?;
    daemon.database.add_scrap(&new.folder)?;
    let swapped = async {
        let vmm = start_beside(&daemon, &new, snapshot).await?;
        daemon.record(&[tell()], || daemon.database.move_vm(&new, &turn.vm.folder))?;
        Ok(vmm)
    };
    let vmm = match swapped.await {
        Ok(vmm) => vmm,
        Err(error) => {
            clear_scrap(&daemon, &new.folder, None, Gone::Killed).await;
            return Err(error);
        }
    };

    let old = std::mem::replace(&mut turn.vm, new);
    let old_vmm = turn.release_process();
    vmm.activity.touch();
    turn.take_process(vmm);
    // The old folder must outlast every record that names it.
    let recorded = daemon.database.sync().await;
    match (&recorded, old_vmm) {
        (Ok(()), old_vmm) => clear_scrap(&daemon, &old.folder, old_vmm, Gone::RolledBack).await,
        (Err(_), Some(old_vmm)) => old_vmm.kill(Gone::RolledBack).await,
        (Err(_), None) => {}
    }
    recorded
}

async fn start_beside(daemon: &Arc<Daemon>, new: &VmRecord, snapshot: &SnapshotRecord) -> Result<Arc<Vmm>> {
    daemon.database.sync().await?;
    let vmm = launch(daemon, new, Source::snapshot(daemon, snapshot)).await?;
    vmm.greet(Identity::of(daemon, new)).await?;
    vmm.sync().await?;
    Ok(vmm)
}
