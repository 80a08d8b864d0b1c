//! Measuring the data against the storage limit, which is the setting `storageBudget`.

use std::fs::File;
use std::io;

use ramet_base::blocking;
use ramet_base::config::StorageLimit;
use ramet_base::error::Result;
use ramet_protocol::limits::CACHE_DISK_PERCENT;
use ramet_snapshot::{Pool, stored_bytes};

use crate::state::Core;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageUse {
    Within,
    /// By so many bytes.
    Over(u64),
    /// Other programs fill the disk, so that no eviction could bring it within the limit.
    Hopeless,
}

/// Measures as if `more` bytes were stored too. With no limit set, it uses the one for caches.
pub async fn measure(core: &Core, more: u64) -> Result<StorageUse> {
    let limit = core.config.storage_budget.unwrap_or(StorageLimit::Percent(CACHE_DISK_PERCENT));
    let home = core.home.clone();
    let reserve = core.database.reserved_bytes();
    blocking(move || {
        // Nothing is evicted for temporary files.
        let scratch = || stored_bytes(&home.scratch());
        let own = || {
            let data = stored_bytes(home.path())?.saturating_sub(scratch()? + reserve);
            Ok::<_, io::Error>(data.saturating_add(more))
        };
        let usage = || -> Result<StorageUse> {
            let excess = match limit {
                StorageLimit::Bytes(limit) => own()?.saturating_sub(limit.0),
                StorageLimit::Percent(percent) => {
                    let disk = rustix::fs::statvfs(home.path())?;
                    let taken = (more / disk.f_frsize.max(1)).min(disk.f_bavail);
                    let used = disk.f_blocks.saturating_sub(disk.f_bfree) + taken;
                    let blocks = excess(used, disk.f_bavail - taken, percent);
                    let bytes = blocks.saturating_mul(disk.f_frsize).saturating_sub(scratch()?);
                    if bytes > 0 && bytes > own()? {
                        return Ok(StorageUse::Hopeless);
                    }
                    bytes
                }
            };
            Ok(if excess == 0 { StorageUse::Within } else { StorageUse::Over(excess) })
        };
        if let usage @ (StorageUse::Within | StorageUse::Hopeless) = usage()? {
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
