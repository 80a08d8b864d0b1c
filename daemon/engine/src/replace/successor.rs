//! Swapping a snapshot in for a VM. It is started beside the VM, and takes its place only once it runs and is safe on
//! disk, so a failure harms nothing.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_base::error::Result;
use ramet_base::random;
use ramet_machine::{Gone, Greeting, Vmm};
use ramet_protocol::api::{Event, EventDetails, EventKind, VmState};
use ramet_store::{Alarms, Settings, SnapshotRecord, VmRecord};

use crate::checkpoint::triggers;
use crate::launch::{Source, launch};
use crate::memory::admission::admit;
use crate::state::Core;
use crate::state::admission::Ticket;
use crate::state::running::traffic_of;
use crate::storage::garbage::clear_garbage;
use crate::vm_lock::VmLock;

/// Swaps `successor` in, as somebody asked. `why` is the message of its event.
pub async fn roll_back(lock: &mut VmLock, successor: Successor<'_>, why: &str) -> Result<()> {
    let core = lock.core.clone();
    let id = lock.vm.id.clone();
    let details = EventDetails { snapshot_id: successor.vm.snapshot_id.clone(), ..EventDetails::default() };
    successor
        .swap_in(lock, || core.journal.event(EventKind::RolledBack, id.as_str(), Some(why), details))
        .await?;
    triggers::ensure_one(lock).await;
    Ok(())
}

/// The settings that a VM has after going back to a snapshot. Those that its user sets stay as they are.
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
    core: &'a Arc<Core>,
    vm: VmRecord,
    /// `None` for a snapshot without memory, until it boots.
    vmm: Option<Arc<Vmm>>,
    snapshot: &'a SnapshotRecord,
    _ticket: Ticket<'a>,
}

impl<'a> Successor<'a> {
    pub async fn prepare(core: &'a Arc<Core>, old: &VmRecord, snapshot: &'a SnapshotRecord) -> Result<Self> {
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
        let _ticket = admit(core, from_ref(&vm)).await?;
        core.database.add_garbage(&vm.folder)?;
        let mut successor = Self { core, vm, vmm: None, snapshot, _ticket };
        match successor.restore().await {
            Ok(()) => Ok(successor),
            Err(error) => {
                successor.discard().await;
                Err(error)
            }
        }
    }

    async fn restore(&mut self) -> Result<()> {
        self.core.database.sync().await?;
        if self.snapshot.has_memory {
            let source = Source::Paused(self.core.home.snapshot(&self.snapshot.id));
            self.vmm = Some(launch(self.core, &self.vm, source).await?);
        }
        Ok(())
    }

    pub async fn discard(self) {
        clear_garbage(self.core, &self.vm.folder, self.vmm, Gone::Killed).await;
    }

    /// `event` makes the event, at the moment of the swap. On an error before that, the VM is as it was.
    pub async fn swap_in(mut self, lock: &mut VmLock, event: impl FnOnce() -> Event) -> Result<()> {
        let core = self.core;
        let read_counters = async {
            if let Some(vmm) = lock.process() {
                vmm.read_counters().await;
            }
        };
        let (started, ()) = tokio::join!(self.start(), read_counters);
        self.vm.traffic = lock.vm.traffic.plus(traffic_of(lock.process().as_deref()));
        let move_vm = || core.database.move_vm(&self.vm, &lock.vm.folder);
        let vmm = match started.and_then(|vmm| core.journal.record(&[event()], move_vm).map(|()| vmm)) {
            Ok(vmm) => vmm,
            Err(error) => {
                self.discard().await;
                return Err(error);
            }
        };

        let old = std::mem::replace(&mut lock.vm, self.vm);
        let old_vmm = lock.release_process().map(|process| process.vmm());
        vmm.activity.touch();
        lock.take_process(vmm);
        // The old folder must outlast every record that names it.
        let recorded = core.database.sync().await;
        match (&recorded, old_vmm) {
            (Ok(()), old_vmm) => {
                let core = core.clone();
                lock.finish_in_background(async move {
                    clear_garbage(&core, &old.folder, old_vmm, Gone::RolledBack).await;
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
                let booted = launch(self.core, &self.vm, Source::snapshot(self.core, self.snapshot)).await?;
                self.vmm.insert(booted).clone()
            }
        };
        vmm.greet_and_sync(Greeting::of(&self.core.database, &self.vm)).await.map(|()| vmm)
    }
}
