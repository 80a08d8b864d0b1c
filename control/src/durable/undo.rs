//! A rollback that can be undone: the state that it replaces is first kept as a checkpoint.
//!
//! `vm rollback`, a guarded command and a race all replace the whole VM, with whatever other clients and
//! programs did in it meanwhile. Crash recovery and a take-over keep a snapshot instead.

use ramet_protocol::api::{Checkpoint, CheckpointReason, SnapshotId};
use ramet_snapshot::Folder;

use super::{checkpoint, retention};
use crate::database::SnapshotRecord;
use crate::error::{Context, Result};
use crate::turn::Turn;
use crate::verbs::rollback;
use crate::{blocking, log};

/// Why a VM's state is replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Asked,
    /// A try of a guarded command has failed.
    FailedTry,
    Race,
}

/// As [`rollback::roll_back`]. It is refused if the present state cannot be kept, unless that is damaged.
pub async fn replace(turn: &mut Turn, snapshot: &SnapshotRecord, cause: Cause, why: &str) -> Result<()> {
    let (folder, vmm) = (turn.vm.folder.clone(), turn.process());
    crate::budgets::check(&turn.daemon, &turn.vm)?;
    // A request that began after the checkpoint would be acknowledged, and in neither state.
    vmm.iter().for_each(|vmm| vmm.prepare_to_sleep());
    let mut kept = None;
    let replaced = async {
        kept = keep(turn, snapshot, cause).await.context("cannot keep its present state as a checkpoint")?;
        rollback::roll_back(turn, snapshot, why).await
    };
    let replaced = replaced.await;
    if turn.vm.folder == folder {
        vmm.iter().for_each(|vmm| vmm.stay());
        // Or failures would push out the checkpoints of states that are really gone.
        retention::discard(&turn.daemon, kept.into_iter().collect()).unwrap_or_else(log);
    } else {
        retention::apply(turn).unwrap_or_else(log);
    }
    replaced
}

async fn keep(turn: &Turn, target: &SnapshotRecord, cause: Cause) -> Result<Option<SnapshotId>> {
    let reason = if cause == Cause::Race { CheckpointReason::Race } else { CheckpointReason::Rollback };
    let step = (cause == Cause::FailedTry).then(|| target.id.clone());
    match checkpoint::take_for_undo(turn, Checkpoint { label: None, reason }, step).await {
        Ok(kept) => Ok(Some(kept.release())),
        // A rollback is how such a VM is mended.
        Err(error) if is_damaged(turn).await => {
            log(format_args!("{} is replaced with no checkpoint of it: {error}", turn.vm.label()));
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Whether it is at rest, and its files cannot be read or are not as they were written.
async fn is_damaged(turn: &Turn) -> bool {
    let dir = turn.dir();
    turn.process().is_none() && blocking(move || Ok(Folder::open(&dir)?.verify()?)).await.is_err()
}
