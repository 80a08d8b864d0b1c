//! Measuring the data against the storage budget.

use std::fs::File;
use std::io;

use ramet_protocol::limits::CACHE_DISK_PERCENT;
use ramet_snapshot::{Pool, stored_bytes};

use crate::config::Budget;
use crate::error::Result;
use crate::{Daemon, blocking};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Within,
    /// By so many bytes.
    Over(u64),
    /// Other programs fill the disk, so that no eviction could bring it within the budget.
    Hopeless,
}

/// As it would be with `more` bytes stored. With no budget set, it is against the one that caches have.
pub async fn measure(daemon: &Daemon, more: u64) -> Result<Usage> {
    let budget = daemon.config.storage_budget.unwrap_or(Budget::Percent(CACHE_DISK_PERCENT));
    let (home, reserve) = (daemon.home.clone(), daemon.database.reserved_bytes());
    blocking(move || {
        // Nothing is evicted for files that are only passing through.
        let passing = || stored_bytes(&home.scratch());
        let own = || {
            let data = stored_bytes(home.path())?.saturating_sub(passing()? + reserve);
            Ok::<_, io::Error>(data.saturating_add(more))
        };
        let usage = || -> Result<Usage> {
            let excess = match budget {
                Budget::Bytes(limit) => own()?.saturating_sub(limit.0),
                Budget::Percent(percent) => {
                    let disk = rustix::fs::statvfs(home.path())?;
                    let taken = (more / disk.f_frsize.max(1)).min(disk.f_bavail);
                    let used = disk.f_blocks.saturating_sub(disk.f_bfree) + taken;
                    let blocks = excess(used, disk.f_bavail - taken, percent);
                    let bytes = blocks.saturating_mul(disk.f_frsize).saturating_sub(passing()?);
                    if bytes > 0 && bytes > own()? {
                        return Ok(Usage::Hopeless);
                    }
                    bytes
                }
            };
            Ok(if excess == 0 { Usage::Within } else { Usage::Over(excess) })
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

#[cfg(test)]
mod tests {
    use super::excess;

    #[test]
    fn the_budget_is_passed_only_beyond_its_share() {
        assert_eq!([excess(900, 100, 90), excess(950, 50, 90), excess(1000, 0, 100)], [0, 50, 0]);
        assert_eq!(excess(u64::MAX, u64::MAX, 90), 0);
    }
}
