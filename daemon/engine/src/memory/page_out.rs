//! Freeing memory by moving a running VM's pages to disk, which costs that VM nothing but speed.

use std::cmp::Reverse;
use std::sync::Arc;

use futures_util::future::join_all;
use ramet_machine::Vmm;
use ramet_protocol::api::VmId;
use ramet_protocol::size::MIB;
use tracing::warn;

use crate::state::Core;
use crate::state::running::RunningVm;
use crate::storage::space;

/// A VM that holds less is not worth paging out.
const LEAST_TO_PAGE_OUT: u64 = 16 * MIB;

/// Pages out the VM that holds the most memory, or else the next. Returns whether that freed anything. It
/// changes no record, so it needs no lock.
pub async fn page_one_out(core: &Core) -> bool {
    for (before, id, vmm) in largest_first(core).await {
        if before < LEAST_TO_PAGE_OUT || !space::can_take(core, before) {
            continue;
        }
        let paged_out = tokio::select! {
            paged_out = vmm.page_out() => paged_out,
            () = vmm.until_it_seems_stuck() => continue,
        };
        match paged_out {
            Ok(()) => warn!("memory is short, so {} MiB of {id} went to disk", before / MIB),
            Err(_) if vmm.has_ended() => return true,
            Err(error) => warn!("cannot free the memory of {id}: {error}"),
        }
        if unsaved_bytes(&vmm).await + LEAST_TO_PAGE_OUT / 2 <= before {
            return true;
        }
    }
    false
}

pub async fn largest_first(core: &Core) -> Vec<(u64, VmId, Arc<RunningVm>)> {
    let sizes = core.running().into_iter().map(|(id, vmm)| async { (unsaved_bytes(&vmm).await, id, vmm) });
    let mut sizes = join_all(sizes).await;
    sizes.sort_by_key(|(bytes, ..)| Reverse(*bytes));
    sizes
}

async fn unsaved_bytes(vmm: &Vmm) -> u64 {
    vmm.read_counters().await;
    let (own, shared) = vmm.unsaved_bytes();
    own + shared
}
