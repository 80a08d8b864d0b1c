//! Keeping within the storage budget.
//!
//! What can be built or fetched again goes first. A user's VMs and snapshots go only if the operator has
//! set a budget, and only if their going meets it.

mod plan;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, VmState};
use ramet_protocol::limits::EVICTION_GRACE_SECONDS;
use ramet_protocol::size::{MIB, Size};

use super::space;
use crate::database::{Kind, LAYER_RANK, Victim, Wanted, now, unix_millis};
use crate::error::{Error, Result};
use crate::verbs::delete;
use crate::{Daemon, blocking, images, log};
use plan::Candidate;
use usage::{Usage, measure};

const INTERVAL: Duration = Duration::from_secs(60);
/// While the budget is passed, so that an eviction soon follows the end of a grace period.
const INTERVAL_WHEN_OVER: Duration = Duration::from_secs(15);

pub(super) async fn keep_within_budget(daemon: Arc<Daemon>) {
    let mut was_over = false;
    loop {
        let mut interval = INTERVAL;
        match evict_until_within(&daemon).await {
            Ok(usage) if daemon.config.storage_budget.is_some() => {
                match usage {
                    Usage::Hopeless if !was_over => {
                        log("the storage budget is passed by other programs' files, so nothing is evicted")
                    }
                    Usage::Over(_) if !was_over => log(
                        "the storage budget is passed, and nothing more can be evicted that would meet it",
                    ),
                    _ => {}
                }
                was_over = usage != Usage::Within;
                if let Usage::Over(_) = usage {
                    interval = INTERVAL_WHEN_OVER;
                }
            }
            Err(error) if error.code != Code::ShuttingDown => {
                log(format_args!("cannot keep within the storage budget: {error}"))
            }
            _ => {}
        }
        daemon.metrics.over_storage_budget.set(was_over.into());
        let _ = tokio::time::timeout(interval, daemon.stored_more.notified()).await;
    }
}

async fn evict_until_within(daemon: &Arc<Daemon>) -> Result<Usage> {
    let mut busy = Vec::new();
    loop {
        let usage = measure(daemon, 0).await?;
        let Usage::Over(excess) = usage else { return Ok(usage) };
        if daemon.carry_out(|daemon| async move { evict_a_cache(&daemon).await }).await? {
            continue;
        }
        let victims = choose(daemon, excess, &busy).await?;
        if victims.is_empty() {
            return Ok(usage);
        }
        for victim in victims {
            if !daemon.carry_out(|daemon| evict(daemon, victim.clone())).await? {
                busy.push(victim.id);
                break;
            }
        }
    }
}

/// Removes a cached layer of a spec, or else an image that can be fetched again. False if there is none.
pub(super) async fn evict_a_cache(daemon: &Daemon) -> Result<bool> {
    for layer in daemon.database.evictable(LAYER_RANK..=LAYER_RANK)? {
        if let Some(_alone) = daemon.queues.alone_if_free(&layer.id)
            && let Some(record) = daemon.database.snapshot(&layer.id)?
        {
            log(format_args!("evicting the cached layer {}", record.label()));
            return delete::remove_snapshot(daemon, &record, None).await.map(|()| true);
        }
    }
    images::evict_one(daemon).await
}

/// The users' VMs and snapshots that are to go for these bytes, if any are.
async fn choose(daemon: &Daemon, excess: u64, busy: &[String]) -> Result<Vec<Victim>> {
    if daemon.config.storage_budget.is_none() {
        return Ok(Vec::new());
    }
    let unused_since = unix_millis().saturating_sub(EVICTION_GRACE_SECONDS * 1000);
    let mut victims = daemon.database.evictable(LAYER_RANK + 1..=i8::MAX)?;
    victims.retain(|victim| victim.used_at <= unused_since && !busy.contains(&victim.id));
    let candidates = victims.into_iter().map(|victim| candidate(daemon, victim)).collect::<Result<_>>()?;
    let pool = daemon.home.pool();
    blocking(move || Ok(plan::to_free(excess, candidates, &pool))).await
}

fn candidate(daemon: &Daemon, victim: Victim) -> Result<Candidate<Victim>> {
    let mut folders = Vec::new();
    if victim.kind == Kind::Snapshot {
        folders.extend(victim.id.parse().ok().map(|id| daemon.home.snapshot(&id)));
    } else if let Some(vm) = daemon.database.vm(&victim.id)? {
        folders.push(daemon.home.place(&vm.folder).dir);
        let checkpoints = daemon.database.checkpoints(&vm.id, &Wanted::default())?.entries;
        folders.extend(checkpoints.iter().map(|checkpoint| daemon.home.snapshot(&checkpoint.id)));
    }
    Ok(Candidate { what: victim, folders })
}

/// False if it is in use, or has been used or given another priority since it was chosen.
async fn evict(daemon: Arc<Daemon>, victim: Victim) -> Result<bool> {
    let why = Some(format!("at {}, as the storage budget was passed", now()));
    let is_unchanged = || daemon.database.is_still_evictable(&victim);
    match victim.kind {
        Kind::Vm => {
            let Some(turn) = daemon.free_turn(&victim.id).await else { return Ok(false) };
            if turn.vm.state == VmState::Running || !is_unchanged()? {
                return Ok(false);
            }
            log(format_args!("evicting {} ({})", turn.vm.label(), turn.vm.settings.life.persistence));
            delete::remove_vm(&turn, why).await?;
        }
        Kind::Snapshot => {
            let Some(_alone) = daemon.queues.alone_if_free(&victim.id) else { return Ok(false) };
            if !is_unchanged()? {
                return Ok(false);
            }
            let snapshot = daemon.snapshot(&victim.id)?;
            log(format_args!("evicting {}", snapshot.label()));
            delete::remove_snapshot(&daemon, &snapshot, why).await?;
        }
    }
    Ok(true)
}

/// For what a stranger sends, which must not be able to fill the disk or to push the operator's VMs out.
pub async fn check_fits(daemon: &Daemon, bytes: u64) -> Result<()> {
    if daemon.config.storage_budget.is_some() && matches!(measure(daemon, bytes).await?, Usage::Over(_)) {
        let size = Size(bytes.div_ceil(MIB).saturating_mul(MIB));
        let message =
            format!("its {size} would pass the storage budget; free disk space, or raise storageBudget");
        return Err(Error::new(Code::NoSpace, message));
    }
    space::check_room_for(daemon, bytes).await
}
