//! Keeping within the storage limit.
//!
//! What can be built or fetched again goes first. A user's VMs and snapshots go only if the operator has set
//! a limit, and only if evicting them meets it.

mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use ramet_base::blocking;
use ramet_base::clock::{now, unix_millis};
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, VmState};
use ramet_protocol::limits::EVICTION_GRACE_SECONDS;
use ramet_store::{LAYER_RANK, RecordKind, Victim, Wanted};
use tracing::warn;

use self::plan::Candidate;
use crate::state::Core;
use crate::storage::limit::{StorageUse, measure};
use crate::storage::remove::{remove_snapshot, remove_vm};
use crate::storage::space::evict_a_cache;
use crate::vm_lock::VmLock;

const INTERVAL: Duration = Duration::from_secs(60);
/// While the limit is exceeded, so that an eviction soon follows the end of a grace period.
const INTERVAL_WHEN_OVER: Duration = Duration::from_secs(15);

pub(super) async fn keep_within_limit(core: Arc<Core>) {
    let mut was_over = false;
    loop {
        let mut interval = INTERVAL;
        match evict_until_within(&core).await {
            Ok(usage) if core.config.storage_budget.is_some() => {
                match usage {
                    StorageUse::Hopeless if !was_over => {
                        warn!("the storage budget is passed by other programs' files, so nothing is evicted")
                    }
                    StorageUse::Over(_) if !was_over => warn!(
                        "the storage budget is passed, and nothing more can be evicted that would meet it"
                    ),
                    _ => {}
                }
                was_over = usage != StorageUse::Within;
                if let StorageUse::Over(_) = usage {
                    interval = INTERVAL_WHEN_OVER;
                }
            }
            Err(error) if error.code != Code::ShuttingDown => {
                warn!("cannot keep within the storage budget: {error}")
            }
            _ => {}
        }
        core.journal.metrics.over_storage_budget.set(was_over.into());
        let _ = tokio::time::timeout(interval, core.stored_more.notified()).await;
    }
}

async fn evict_until_within(core: &Arc<Core>) -> Result<StorageUse> {
    let mut busy = Vec::new();
    loop {
        let usage = measure(core, 0).await?;
        let StorageUse::Over(excess) = usage else { return Ok(usage) };
        if core.spawn(|core| async move { evict_a_cache(&core).await }).await? {
            continue;
        }
        let victims = choose(core, excess, &busy).await?;
        if victims.is_empty() {
            return Ok(usage);
        }
        for victim in victims {
            if !core.spawn(|core| evict(core, victim.clone())).await? {
                busy.push(victim.id);
                break;
            }
        }
    }
}

/// Chooses the users' VMs and snapshots to evict for `excess` bytes, if any would do.
async fn choose(core: &Core, excess: u64, busy: &[String]) -> Result<Vec<Victim>> {
    if core.config.storage_budget.is_none() {
        return Ok(Vec::new());
    }
    let unused_since = unix_millis().saturating_sub(EVICTION_GRACE_SECONDS * 1000);
    let mut victims = core.database.evictable(LAYER_RANK + 1..=i8::MAX)?;
    victims.retain(|victim| victim.used_at <= unused_since && !busy.contains(&victim.id));
    let candidates = victims.into_iter().map(|victim| candidate(core, victim)).collect::<Result<_>>()?;
    let pool = core.home.pool();
    blocking(move || Ok(plan::to_free(excess, candidates, &pool))).await
}

fn candidate(core: &Core, victim: Victim) -> Result<Candidate<Victim>> {
    let mut folders = Vec::new();
    if victim.kind == RecordKind::Snapshot {
        folders.extend(victim.id.parse().ok().map(|id| core.home.snapshot(&id)));
    } else if let Some(vm) = core.database.vm(&victim.id)? {
        folders.push(core.home.vm_paths(&vm.folder).dir);
        let checkpoints = core.database.checkpoints(&vm.id, &Wanted::default())?.entries;
        folders.extend(checkpoints.iter().map(|checkpoint| core.home.snapshot(&checkpoint.id)));
    }
    Ok(Candidate { what: victim, folders })
}

/// False if it is in use, or has been used or given another priority since it was chosen.
async fn evict(core: Arc<Core>, victim: Victim) -> Result<bool> {
    let why = Some(format!("at {}, as the storage budget was passed", now()));
    let is_unchanged = || core.database.is_still_evictable(&victim);
    match victim.kind {
        RecordKind::Vm => {
            let Some(lock) = VmLock::try_acquire(&core, &victim.id.parse().map_err(Error::internal)?).await
            else {
                return Ok(false);
            };
            if lock.vm.state == VmState::Running || !is_unchanged()? {
                return Ok(false);
            }
            warn!("evicting {} ({})", lock.vm.label(), lock.vm.settings.life.persistence);
            remove_vm(&lock, why).await?;
        }
        RecordKind::Snapshot => {
            let Some(_lock) =
                core.locks.snapshots.try_exclusive(&victim.id.parse().map_err(Error::internal)?)
            else {
                return Ok(false);
            };
            if !is_unchanged()? {
                return Ok(false);
            }
            let snapshot = core.database.require_snapshot(&victim.id)?;
            warn!("evicting {}", snapshot.label());
            remove_snapshot(&core, &snapshot, why).await?;
        }
    }
    Ok(true)
}
