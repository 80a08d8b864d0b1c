//! Wakes at a set time. They are in the database, so they outlast the daemon.

use std::sync::Arc;

use ramet_base::clock::unix_seconds;
use ramet_base::due::run_when_due;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{Code, VmId};
use ramet_store::Alarms;
use tokio::sync::Semaphore;

use crate::state::Core;
use crate::verbs::power;
use crate::vm_lock::VmLock;

/// Never returns.
pub(super) async fn ring(core: Arc<Core>) {
    let wake_one = |id: VmId, permits: Arc<Semaphore>| {
        let core = core.clone();
        async move {
            let _permit = permits.acquire().await;
            core.spawn(|core| wake(core, id.clone())).await.context(format!("cannot wake {id} at its time"))
        }
    };
    run_when_due(|| core.database.due_vms(unix_seconds()), wake_one).await
}

/// The alarm stays set only if the host was short of something.
async fn wake(core: Arc<Core>, id: VmId) -> Result<()> {
    let mut lock = VmLock::acquire(&core, id.as_str()).await?;
    let alarms = lock.vm.alarms;
    let waits_for_room = Alarms { at_once: false, ..alarms } == alarms.ahead();
    if waits_for_room && !(alarms.at_once && core.has_room(&lock.vm)) {
        return Ok(());
    }
    let woken = power::wake(&mut lock).await;
    if let Err(error) = &woken {
        lock.vm.alarms = if matches!(error.code, Code::NoMemory | Code::NoSpace | Code::BucketFailed) {
            alarms
        } else {
            alarms.ahead()
        };
        lock.save()?;
        if error.code == Code::BudgetExceeded {
            // It wakes when the budget is raised.
            return core.database.set_held(&id, true);
        }
    }
    woken
}
