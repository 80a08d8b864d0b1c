//! A rollback that can be undone: the state that it replaces is first kept as a checkpoint.
//!
//! `vm rollback`, a guarded command and a race all replace the whole VM, with whatever other clients and
//! programs did in it meanwhile. Crash recovery and a take-over keep a snapshot instead.

use ramet_protocol::api::{Checkpoint, CheckpointReason, SnapshotId};
use ramet_snapshot::{Capture, Context as _, Folder};
use rustix::io::Errno;

use super::{checkpoint, retention};
use crate::database::SnapshotRecord;
use crate::error::{Context, Result};
use crate::turn::Turn;
use crate::verbs::rollback::{self, Successor};
use crate::{blocking, log};

/// Why a VM's state is replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Asked,
    /// A try of a guarded command has failed.
    FailedTry,
    Race,
}

/// Rolls the VM back to `snapshot`. That is refused if the present state cannot be kept, unless that is damaged.
pub async fn replace(turn: &mut Turn, snapshot: &SnapshotRecord, cause: Cause, why: &str) -> Result<()> {
    let (daemon, folder, vmm) = (turn.daemon.clone(), turn.vm.folder.clone(), turn.process());
    crate::budgets::check(&turn.daemon, &turn.vm)?;
    // A request that began after the checkpoint would be acknowledged, and in neither state.
    vmm.iter().for_each(|vmm| vmm.prepare_to_sleep());
    let mut kept = None;
    let replaced = async {
        // So would the end of one that is under way.
        if let Some(vmm) = &vmm {
            vmm.pause().await?;
        }
        let (keeping, successor) =
            tokio::join!(keep(turn, snapshot, cause), Successor::prepare(&daemon, &turn.vm, snapshot));
        kept = match keeping.context("cannot keep its present state as a checkpoint") {
            Ok(kept) => kept,
            Err(error) => {
                if let Ok(successor) = successor {
                    successor.discard().await;
                }
                return Err(error);
            }
        };
        rollback::roll_back(turn, successor?, why).await
    };
    let replaced = replaced.await;
    if turn.vm.folder == folder {
        if let Some(vmm) = vmm {
            turn.unpause(vmm.clone()).await;
            vmm.stay();
        }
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
    let take = |with_memory| {
        checkpoint::take_for_undo(turn, Checkpoint { label: None, reason }, step.clone(), with_memory)
    };
    let error = match take(true).await {
        Err(error) if is_damaged(turn, Folder::load).await => error,
        taken => return taken.map(|kept| Some(kept.release())),
    };
    // A rollback is how such a VM is mended.
    if is_damaged(turn, Folder::load_without_memory).await {
        log(format_args!("{} is replaced with no checkpoint of it: {error}", turn.vm.label()));
        return Ok(None);
    }
    log(format_args!("the checkpoint of {} has only its disk: {error}", turn.vm.label()));
    take(false).await.map(|kept| Some(kept.release()))
}

/// Whether it is at rest, and the files that `load` needs are gone, make no sense or cannot be read.
async fn is_damaged(turn: &Turn, load: fn(&Folder) -> ramet_snapshot::Result<Capture>) -> bool {
    let dir = turn.dir();
    let read = move || {
        let capture = load(&Folder::open(&dir)?)?;
        capture.layers().try_for_each(|layer| layer.read_all(|_, _| Ok(())).map(drop).doing("read a layer"))
    };
    let is_unreadable = move || Ok(read().is_err_and(|error| !is_shortage(&error)));
    turn.process().is_none() && blocking(is_unreadable).await.unwrap_or(false)
}

/// Whether it only says that the host lacks descriptors or memory for now.
fn is_shortage(error: &ramet_snapshot::Error) -> bool {
    let ramet_snapshot::Error::Io { cause, .. } = error else { return false };
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
