//! Keeping within the storage budget.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, VmState};
use ramet_protocol::size::{MIB, Size};
use ramet_snapshot::{Pool, stored_bytes};

use crate::config::Budget;
use crate::database::{Kind, LAYER_RANK, Victim, now};
use crate::error::{Error, Result};
use crate::verbs::delete;
use crate::{Daemon, blocking, images, log};

const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Usage {
    Within,
    Over,
    /// Other programs fill the disk, so that no eviction could bring it within the budget.
    Hopeless,
}

pub(super) async fn keep_within_budget(daemon: Arc<Daemon>) {
    let mut last = Usage::Within;
    loop {
        match evict_until_within(&daemon).await {
            Ok(Usage::Hopeless) if last == Usage::Within => {
                log("the storage budget is passed by other programs' files, so nothing is evicted");
                last = Usage::Hopeless;
            }
            Ok(Usage::Over) if last == Usage::Within => {
                log("the storage budget is passed, and nothing more can be evicted");
                last = Usage::Over;
            }
            Ok(usage) => last = usage,
            Err(error) if error.code == Code::ShuttingDown => {}
            Err(error) => log(format_args!("cannot keep within the storage budget: {error}")),
        }
        daemon.metrics.over_storage_budget.set((last != Usage::Within).into());
        let _ = tokio::time::timeout(INTERVAL, daemon.stored_more.notified()).await;
    }
}

async fn evict_until_within(daemon: &Arc<Daemon>) -> Result<Usage> {
    let mut busy = Vec::new();
    loop {
        let usage = measure(daemon, 0).await?;
        if usage != Usage::Over {
            return Ok(usage);
        }
        let victim = daemon.database.next_to_evict(&busy)?;
        // What can be built or fetched again goes first.
        let is_cache = victim.as_ref().is_some_and(|victim| victim.rank == LAYER_RANK);
        if !is_cache && images::evict_one(daemon).await? {
            continue;
        }
        let Some(victim) = victim else { return Ok(usage) };
        let spared = busy.clone();
        if !daemon.carry_out(|daemon| evict(daemon, victim.clone(), spared)).await? {
            busy.push(victim.id);
        }
    }
}

/// For what a stranger sends, which must not be able to push the operator's VMs out.
pub async fn check_fits(daemon: &Daemon, bytes: u64) -> Result<()> {
    if measure(daemon, bytes).await? != Usage::Over {
        return Ok(());
    }
    let size = Size(bytes.div_ceil(MIB).saturating_mul(MIB));
    let message =
        format!("its {size} would pass the storage budget; free disk space, or raise storageBudget");
    Err(Error::new(Code::NoSpace, message))
}

/// As it would be with `more` bytes stored.
async fn measure(daemon: &Daemon, more: u64) -> Result<Usage> {
    let (home, budget) = (daemon.home.clone(), daemon.config.storage_budget);
    blocking(move || {
        // Nothing is evicted for files that are only passing through.
        let passing = || stored_bytes(&home.scratch());
        let own =
            || Ok::<_, io::Error>(stored_bytes(home.path())?.saturating_sub(passing()?).saturating_add(more));
        let usage = || -> Result<Usage> {
            Ok(match budget {
                Budget::Bytes(limit) if own()? > limit.0 => Usage::Over,
                Budget::Bytes(_) => Usage::Within,
                Budget::Percent(percent) => {
                    let disk = rustix::fs::statvfs(home.path())?;
                    let taken = (more / disk.f_frsize.max(1)).min(disk.f_bavail);
                    let used = disk.f_blocks.saturating_sub(disk.f_bfree) + taken;
                    let bytes = excess(used, disk.f_bavail - taken, percent).saturating_mul(disk.f_frsize);
                    match bytes.saturating_sub(passing()?) {
                        0 => Usage::Within,
                        excess if excess > own()? => Usage::Hopeless,
                        _ => Usage::Over,
                    }
                }
            })
        };
        if let usage @ (Usage::Within | Usage::Hopeless) = usage()? {
            return Ok(usage);
        }
        // Nothing may be evicted for space that is about to be freed; some file systems do so only at a sync.
        Pool::new(&home.pool()).collect()?;
        rustix::fs::syncfs(File::open(home.path())?)?;
        usage()
    })
    .await
}

/// The blocks in use beyond this share of the disk, as `df` reckons it.
fn excess(used: u64, available: u64, percent: u8) -> u64 {
    let allowed = (u128::from(used) + u128::from(available)) * u128::from(percent) / 100;
    u128::from(used).saturating_sub(allowed) as u64
}

/// False if it is in use.
async fn evict(daemon: Arc<Daemon>, victim: Victim, spared: Vec<String>) -> Result<bool> {
    let why = format!("at {}, as the storage budget was passed", now());
    // It may have been used, or given another priority, since it was chosen.
    let is_still_next = || daemon.database.next_to_evict(&spared).map(|next| next.as_ref() == Some(&victim));
    match victim.kind {
        Kind::Vm => {
            let turn = daemon.free_turn(&victim.id).await;
            let Some(turn) = turn.filter(|turn| turn.vm.state != VmState::Running) else { return Ok(false) };
            if is_still_next()? {
                log(format_args!("evicting {} ({})", turn.vm.label(), turn.vm.settings.life.persistence));
                delete::remove_vm(&turn, Some(why)).await?;
            }
        }
        Kind::Snapshot => {
            let Some(_alone) = daemon.queues.alone_if_free(&victim.id) else { return Ok(false) };
            if is_still_next()? {
                let snapshot = daemon.snapshot(&victim.id)?;
                log(format_args!("evicting {}", snapshot.label()));
                delete::remove_snapshot(&daemon, &snapshot, Some(why).filter(|_| !snapshot.is_layer)).await?;
            }
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::excess;

    #[test]
    fn the_budget_is_passed_only_beyond_its_share() {
        assert_eq!([excess(900, 100, 90), excess(950, 50, 90), excess(1000, 0, 100)], [0, 50, 0]);
        assert_eq!(excess(u64::MAX, u64::MAX, 90), 0);
    }
}
