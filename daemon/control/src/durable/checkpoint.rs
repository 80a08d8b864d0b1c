//! Taking a checkpoint: a snapshot that belongs to its VM.

use std::sync::Arc;

use ramet_protocol::api::{
    Checkpoint, CheckpointReason, Code, EventDetails, EventKind, Snapshot, SnapshotId, check_checkpoint_label,
};
use ramet_protocol::limits::MAX_LABEL_BYTES;
use tokio::time::Instant;

use super::{recover, retention};
use crate::database::{CheckpointRecord, SnapshotRecord, unix_millis};
use crate::error::{Context, Error, Result};
use crate::life::{admission, eviction};
use crate::queue::Shared;
use crate::turn::Turn;
use crate::verbs::snapshot;
use crate::{Daemon, random};

/// A checkpoint that no rule removes for as long as this lives.
pub struct Held {
    pub record: SnapshotRecord,
    _held: Shared,
}

impl Held {
    pub fn release(self) -> SnapshotId {
        self.record.id
    }
}

/// For a client or a guest.
pub async fn asked(daemon: Arc<Daemon>, vm: String, id: SnapshotId, shown: Checkpoint) -> Result<Snapshot> {
    if let Some(taken) = daemon.database.snapshot(id.as_str())? {
        return Ok(taken.into_api());
    }
    let is_guest = shown.reason == CheckpointReason::Guest;
    // A guest that is being deleted must not have its VM made again.
    let mut turn = if is_guest { daemon.turn(&vm).await? } else { daemon.turn_for_use(&vm).await? };
    turn.mark_used()?;
    let taken = async {
        shown.label.as_deref().map_or(Ok(()), check_checkpoint_label).map_err(Error::bad_request)?;
        if turn.vm.settings.life.checkpoints.keep == 0 {
            let message = "it keeps none; `ramet vm set --checkpoint-keep` allows them";
            return Err(Error::new(Code::WrongState, message));
        }
        if is_guest {
            // It must not be able to push its neighbours out of memory or off the disk.
            admission::check_reserve(&daemon)?;
            eviction::check_fits(&daemon, turn.vm.settings.memory_bytes).await?;
        }
        let label = shown.label.map(|label| masked_label(&turn, &label));
        take_as(&turn, id, Checkpoint { label, ..shown }).await
    };
    Ok(taken.await.context(format!("cannot checkpoint {}", turn.vm.label()))?.record.into_api())
}

/// `***` is longer than the shortest secrets, and an export's label must stay within the limit.
fn masked_label(turn: &Turn, label: &str) -> String {
    let mut label = turn.daemon.mask(&turn.vm).apply(label);
    while label.len() > MAX_LABEL_BYTES {
        label.pop();
    }
    label
}

pub async fn take(turn: &Turn, reason: CheckpointReason) -> Result<Held> {
    take_as(turn, SnapshotId::from_random(random()?), Checkpoint { label: None, reason }).await
}

/// For one that nobody asked for, whose failure must not fail anything else.
pub async fn try_to_take(turn: &Turn, reason: CheckpointReason) {
    if let Err(error) = take(turn, reason).await {
        crate::log(format_args!("cannot checkpoint {}: {error}", turn.vm.label()));
        turn.announce(EventKind::CheckpointFailed, Some(&error.message));
    }
}

/// Returns once it is safe on disk, and is the one that a crash goes back to.
async fn take_as(turn: &Turn, id: SnapshotId, shown: Checkpoint) -> Result<Held> {
    recover::refuse_if_due(turn)?;
    let begun = Instant::now();
    let taken = store(turn, id, shown, None, true).await;
    turn.process().iter().for_each(|vmm| vmm.checkpoints.note(taken.is_ok().then_some(begun)));
    taken.inspect(|_| retention::apply(turn).unwrap_or_else(crate::log))
}

/// For a state that the VM is about to leave. No crash goes back to it, and it pushes no other out yet.
pub(super) async fn take_for_undo(
    turn: &Turn,
    shown: Checkpoint,
    step: Option<SnapshotId>,
    with_memory: bool,
) -> Result<Held> {
    store(turn, SnapshotId::from_random(random()?), shown, step, with_memory).await
}

async fn store(
    turn: &Turn,
    id: SnapshotId,
    shown: Checkpoint,
    step: Option<SnapshotId>,
    with_memory: bool,
) -> Result<Held> {
    let (daemon, vm, begun) = (&turn.daemon, &turn.vm, Instant::now());
    let checkpoint =
        CheckpointRecord { shown: shown.clone(), instance: vm.folder.clone(), taken_at: unix_millis(), step };
    let record = SnapshotRecord { checkpoint: Some(checkpoint), ..SnapshotRecord::new(id, vm) };
    let tell = |record: &SnapshotRecord| {
        let details = EventDetails {
            snapshot_id: Some(record.id.clone()),
            name: shown.label,
            duration_ms: Some(begun.elapsed().as_millis() as u64),
            ..EventDetails::default()
        };
        Some(daemon.event(EventKind::Checkpointed, vm.id.as_str(), Some(why(shown.reason)), details))
    };
    let stored = snapshot::store_with(turn, record, with_memory, tell).await?;
    let (record, _held) = daemon.look_at_snapshot(stored.id.as_str()).await?;
    Ok(Held { record, _held })
}

fn why(reason: CheckpointReason) -> &'static str {
    match reason {
        CheckpointReason::Timer => "its interval had passed",
        CheckpointReason::Exec => "a command had ended",
        CheckpointReason::Start => "it had none to go back to",
        CheckpointReason::Suspend => "it was suspended",
        CheckpointReason::Guard => "a guarded command was to run",
        CheckpointReason::Race => "a race was won",
        CheckpointReason::Rollback => "its state was about to be replaced",
        CheckpointReason::Resize => "its disk had grown",
        CheckpointReason::Guest => "the guest asked for it",
        CheckpointReason::Asked => "it was asked for",
    }
}
