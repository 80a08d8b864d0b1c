//! Rollback: a snapshot takes a VM's place, and the state that it replaces is kept as a checkpoint.

use std::sync::Arc;

use ramet_base::error::{Context, Result};
use ramet_protocol::api::{RollbackVm, Vm};

use super::materialize;
use crate::launch::expect_start;
use crate::replace::undo;
use crate::state::Core;
use crate::vm_lock::VmLock;

pub async fn rollback(core: Arc<Core>, vm: String, request: RollbackVm) -> Result<Vm> {
    materialize::vm_and_snapshot(&core, &vm, &request.snapshot_id).await?;
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let (snapshot, _held) = core.use_snapshot(&request.snapshot_id).await?;
    let what = format!("cannot roll {} back to {}", lock.vm.label(), snapshot.label());
    undo::replace(&mut lock, &snapshot, undo::Cause::Asked, snapshot.id.as_str()).await.context(what)?;
    expect_start(&core, snapshot.id);
    Ok(lock.describe())
}
