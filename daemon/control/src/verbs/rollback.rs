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
use crate::life::admission::{Ticket, admit};
use crate::turn::Turn;
use crate::vmm::{Identity, Standbys, Vmm, traffic_of};
use crate::{Daemon, random};

pub async fn rollback(daemon: Arc<Daemon>, vm: String, request: RollbackVm) -> Result<Vm> {
    // The VM's other verbs do not wait for a bucket.
    pull_if_missing(&daemon, &request.snapshot_id).await?;
    let mut turn = daemon.turn_for_use(&vm).await?;
    let (snapshot, _held) = daemon.hold_snapshot(&request.snapshot_id).await?;
    let what = format!("cannot roll {} back to {}", turn.vm.label(), snapshot.label());
    undo::replace(&mut turn, &snapshot, undo::Cause::Asked, snapshot.id.as_str()).await.context(what)?;
    Standbys::expect_start(&daemon, snapshot.id);
    Ok(turn.describe())
}

/// Swaps `successor` in, as somebody asked. `why` is the message of its event.
pub async fn roll_back(turn: &mut Turn, successor: Successor<'_>, why: &str) -> Result<()> {
    let (daemon, id) = (turn.daemon.clone(), turn.vm.id.clone());
    let details = EventDetails { snapshot_id: successor.vm.snapshot_id.clone(), ..EventDetails::default() };
    successor.swap_in(turn, || daemon.event(EventKind::RolledBack, id.as_str(), Some(why), details)).await?;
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

/// A snapshot that has been made ready in a new folder, beside the VM whose place it is to take. Its guest has
/// not run yet. Swap it in or discard it.
pub struct Successor<'a> {
    daemon: &'a Arc<Daemon>,
    vm: VmRecord,
    /// A snapshot without memory has none until it boots.
    vmm: Option<Arc<Vmm>>,
    snapshot: &'a SnapshotRecord,
    _ticket: Ticket<'a>,
}

impl<'a> Successor<'a> {
    pub async fn prepare(
        daemon: &'a Arc<Daemon>,
        old: &VmRecord,
        snapshot: &'a SnapshotRecord,
    ) -> Result<Self> {
        let vm = VmRecord {
            folder: format!("{}.{:08x}", old.id, u32::from_le_bytes(random()?)),
            state: VmState::Running,
            settings: settings_at(old, snapshot),
            snapshot_id: Some(snapshot.id.clone()),
            last_exit: None,
            interrupted: false,
            alarms: Alarms { guest: None, ..old.alarms.ahead() },
            ..old.clone()
        };
        let _ticket = admit(daemon, from_ref(&vm)).await?;
        daemon.database.add_scrap(&vm.folder)?;
        let mut successor = Self { daemon, vm, vmm: None, snapshot, _ticket };
        match successor.restore().await {
            Ok(()) => Ok(successor),
            Err(error) => {
                successor.discard().await;
                Err(error)
            }
        }
    }

    async fn restore(&mut self) -> Result<()> {
        self.daemon.database.sync().await?;
        if self.snapshot.has_memory {
            let source = Source::Paused(self.daemon.home.snapshot(&self.snapshot.id));
            self.vmm = Some(launch(self.daemon, &self.vm, source).await?);
        }
        Ok(())
    }

    pub async fn discard(self) {
        clear_scrap(self.daemon, &self.vm.folder, self.vmm, Gone::Killed).await;
    }

    /// `tell` makes the event, at the moment of the swap. On an error before that, the VM is as it was.
    pub async fn swap_in(mut self, turn: &mut Turn, tell: impl FnOnce() -> Event) -> Result<()> {
        let daemon = self.daemon;
        let read_counters = async {
            if let Some(vmm) = turn.process() {
                vmm.read_counters().await;
            }
        };
        let (started, ()) = tokio::join!(self.start(), read_counters);
        self.vm.traffic = turn.vm.traffic.plus(traffic_of(turn.process().as_deref()));
        let move_vm = || daemon.database.move_vm(&self.vm, &turn.vm.folder);
        let vmm = match started.and_then(|vmm| daemon.record(&[tell()], move_vm).map(|()| vmm)) {
            Ok(vmm) => vmm,
            Err(error) => {
                self.discard().await;
                return Err(error);
            }
        };

        let old = std::mem::replace(&mut turn.vm, self.vm);
        let old_vmm = turn.release_process();
        vmm.activity.touch();
        turn.take_process(vmm);
        // The old folder must outlast every record that names it.
        let recorded = daemon.database.sync().await;
        match (&recorded, old_vmm) {
            (Ok(()), old_vmm) => {
                let daemon = daemon.clone();
                turn.finish_in_background(async move {
                    clear_scrap(&daemon, &old.folder, old_vmm, Gone::RolledBack).await;
                });
            }
            (Err(_), Some(old_vmm)) => old_vmm.kill(Gone::RolledBack).await,
            (Err(_), None) => {}
        }
        recorded
    }

    async fn start(&mut self) -> Result<Arc<Vmm>> {
        let vmm = match self.vmm.clone() {
            Some(vmm) => vmm.unpause().await.map(|()| vmm)?,
            None => {
                let booted =
                    launch(self.daemon, &self.vm, Source::snapshot(self.daemon, self.snapshot)).await?;
                self.vmm.insert(booted).clone()
            }
        };
        vmm.greet_and_sync(Identity::of(self.daemon, &self.vm)).await.map(|()| vmm)
    }
}
