//! The end of a create, which a rebuild shares: making the VM or the snapshot from what has been built.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_base::clock::now;
use ramet_base::error::{Error, Result};
use ramet_base::progress::Progress;
use ramet_machine::guest::ready;
use ramet_protocol::api::{ChangeBudget, SnapshotId, Vm};
use ramet_spec::Plan;
use ramet_store::{SnapshotRecord, VmRecord};
use tokio::time::Instant;

use crate::budget;
use crate::launch::{DurableWith, make_all};
use crate::specs::Readiness;
use crate::specs::boots::Start;
use crate::specs::root::Root;
use crate::state::Core;
use crate::state::ports::OpenPort;
use crate::storage::save;
use crate::vm_lock::VmLock;

pub struct NewVm {
    pub record: VmRecord,
    pub root: Root,
    /// Whether it boots even if there is a cached boot.
    pub skip_cache: bool,
    pub ports: Vec<OpenPort>,
    pub wait: Wait,
    pub budget: ChangeBudget,
}

/// What a create waits for, once the new VM can run a command. Each has its timeout in seconds.
#[derive(Clone, Copy)]
pub enum Wait {
    Nothing,
    StartUp(Option<u64>),
    Signal(Option<u64>),
}

impl Wait {
    pub fn of(plan: &Plan, readiness: Readiness) -> Self {
        match plan.ready_signal_timeout_seconds {
            _ if !plan.wait_for_ready_signal => Self::Nothing,
            seconds if readiness == Readiness::StartUp => Self::StartUp(seconds),
            seconds => Self::Signal(seconds),
        }
    }

    async fn until_ready(self, lock: &VmLock, progress: &Progress) -> Result<()> {
        let closing = &lock.core.gate.closing;
        match self {
            Self::Nothing => Ok(()),
            Self::StartUp(seconds) => {
                progress.unless_cancelled(closing, ready::started_up(&lock.guest()?, seconds)).await
            }
            Self::Signal(seconds) => {
                progress.unless_cancelled(closing, ready::wait(&lock.guest()?, seconds)).await
            }
        }
    }
}

pub async fn make_vm(core: &Arc<Core>, new: NewVm, progress: &Progress) -> Result<Vm> {
    let NewVm { mut record, root, skip_cache, ports, wait, budget } = new;
    record.ports = ports.iter().map(|port| port.published).collect();
    let (start, next_start) = Start::find(core, root, &record.settings, skip_cache, progress).await?;
    let durable_with = match (wait, budget.sets_anything()) {
        (Wait::Nothing, false) => DurableWith::Folders,
        _ => DurableWith::Records,
    };
    let lock = VmLock::for_new_vm(core, record).await;
    let began = Instant::now();
    let make = async {
        budget::give(core, &lock.vm.id, &budget, &[])?;
        start.bring_up(&lock, progress).await?;
        core.journal.metrics.took("create", began);
        let vmm = lock.process().ok_or_else(|| Error::internal("it has no process"))?;
        let waited = vmm.unless_stalled(Box::pin(wait.until_ready(&lock, progress))).await?;
        waited.map_err(|error| Error::new(error.code, lock.paths().with_console(&error.message)))
    };
    make_all(core, from_ref(&lock), durable_with, make).await?;
    core.ports.keep(&lock.vm.id, ports);
    next_start.prepare(&lock);
    Ok(lock.describe())
}

/// Makes a snapshot of a cached layer, which then outlasts the cache.
pub async fn keep_layer(
    core: &Core,
    layer: &Root,
    id: SnapshotId,
    adapt: impl FnOnce(SnapshotRecord) -> SnapshotRecord,
) -> Result<SnapshotRecord> {
    let layer = layer.snapshot().ok_or_else(|| Error::internal("its plan has no layer"))?;
    let copy = SnapshotRecord { id, is_layer: false, created_at: now(), ..layer.clone() };
    save::copy(core, layer, adapt(copy)).await
}
