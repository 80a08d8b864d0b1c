//! Giving a VM a budget, and changing one.

use std::slice::from_ref;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{Budget, BudgetKind, ChangeBudget, Code, EventKind, VmId};
use tracing::warn;

use super::power;
use crate::budget;
use crate::state::Core;
use crate::vm_lock::VmLock;

const WAKES_AT_ONCE: usize = 8;

/// This waits for no verb on the VM. It returns once the VMs that the budget had put to sleep run
/// again, or wait only for room.
pub async fn change(core: Arc<Core>, vm: String, change: ChangeBudget) -> Result<Budget> {
    let vm = core.database.require_vm(&vm)?;
    let changed = async {
        change.check().map_err(Error::bad_request)?;
        let event = core.journal.event(
            EventKind::Changed,
            vm.id.as_str(),
            Some(&summary(&change)),
            Default::default(),
        );
        let is_first = budget::give(&core, &vm.id, &change, from_ref(&event))?;
        let released = core.budgets.change(&vm.id, &change, (!is_first).then_some(event)).await?;
        stream::iter(released).for_each_concurrent(WAKES_AT_ONCE, |id| resume(core.clone(), id)).await;
        Ok::<_, Error>(core.budgets.describe(&vm.id).unwrap_or_default())
    };
    changed.await.context(format!("cannot change the budget of {}", vm.label()))
}

fn summary(change: &ChangeBudget) -> String {
    let limits = BudgetKind::ALL.into_iter().filter_map(|kind| {
        Some(format!(" {kind}={}", change.limit(kind)?.map_or("none".to_owned(), |limit| kind.show(limit))))
    });
    let grace = change.grace.map(|grace| format!(" grace={grace}"));
    format!("budget{}", limits.chain(grace).collect::<String>())
}

async fn resume(core: Arc<Core>, id: VmId) {
    let resumed = async {
        let mut lock = VmLock::acquire(&core, id.as_str()).await?;
        if !core.database.is_held(&id)? {
            return Ok(());
        }
        // If it cannot wake now, this alarm wakes it later.
        lock.vm.alarms.at_once = lock.vm.is_asleep();
        lock.save()?;
        core.database.set_held(&id, false)?;
        if core.has_room(&lock.vm) { power::wake(&mut lock).await } else { Ok(()) }
    };
    match resumed.await {
        Err(error) if !matches!(error.code, Code::VmNotFound | Code::Evicted | Code::BudgetExceeded) => {
            warn!("cannot resume {id} after its budget was raised: {error}");
        }
        _ => {}
    }
}
