//! What happens to VMs with nobody asking: they sleep when idle, wake at an alarm, are paged out or suspended
//! when memory is short, and are evicted when storage is. Each policy is a task that calls verbs.

mod alarms;
mod disk;
mod eviction;
mod idle;
mod pressure;

use std::sync::Arc;

use ramet_protocol::api::{Code, VmId};
use ramet_store::VmRecord;
use tracing::warn;

use crate::checkpoint::triggers;
use crate::state::Core;
use crate::state::running::RunningVm;
use crate::storage::remove::remove_if_over;
use crate::{budget, calls, history};

/// Starts the policies of the whole host. Call it once recovery has begun.
pub fn start(core: &Arc<Core>) {
    tokio::spawn(ramet_journal::history::forget_old(core.database.clone()));
    tokio::spawn(alarms::ring(core.clone()));
    tokio::spawn(pressure::guard(core.clone()));
    tokio::spawn(disk::watch(core.clone()));
    tokio::spawn(eviction::keep_within_limit(core.clone()));
}

/// Starts the tasks of one process, which end when it does.
pub fn supervise(core: &Arc<Core>, vm: &VmRecord, vmm: &Arc<RunningVm>) {
    if let Err(error) = budget::attach(core, vm, vmm, false) {
        warn!("cannot read the budget of {}: {error}", vm.label());
    }
    // After the budget is attached, or a spend that is already waiting would find none.
    tokio::spawn(calls::serve(core.clone(), vm.id.clone(), vmm.clone(), vm.hidden));
    tokio::spawn(idle::watch(core.clone(), vm.id.clone(), vmm.clone()));
    tokio::spawn(triggers::run_timer(core.clone(), vm.id.clone(), vmm.clone()));
    history::follow(core, vm, vmm.clone());
    tokio::spawn(record_end(core.clone(), vm.id.clone(), vmm.clone()));
}

async fn record_end(core: Arc<Core>, id: VmId, vmm: Arc<RunningVm>) {
    vmm.gone().await;
    match remove_if_over(&core, &id).await {
        Err(error) if !matches!(error.code, Code::VmNotFound | Code::Evicted) => warn!("{id}: {error}"),
        _ => {}
    }
}
