//! Deciding which of a VM's checkpoints to remove.

use std::collections::HashMap;
use std::sync::Arc;

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_protocol::api::{Checkpoint, CheckpointReason, Checkpoints, SnapshotId};
use ramet_store::{CheckpointRecord, Wanted};

use crate::state::Core;
use crate::storage::garbage::clear_checkpoints;
use crate::vm_lock::VmLock;

/// Removes the checkpoints that the VM's rules no longer keep. One that is in use stays until the next call.
pub fn apply(lock: &VmLock) -> Result<()> {
    let core = &lock.core;
    let all = core.database.checkpoints(&lock.vm.id, &Wanted::default())?.entries;
    let all: Vec<_> = all.into_iter().filter_map(|record| Some((record.id, record.checkpoint?))).collect();
    let (ids, _lock): (Vec<_>, Vec<_>) = surplus(&all, &lock.vm.settings.life.checkpoints, unix_millis())
        .filter_map(|id| Some((id.clone(), core.locks.snapshots.try_exclusive(id)?)))
        .unzip();
    discard(core, ids)
}

pub fn discard(core: &Arc<Core>, ids: Vec<SnapshotId>) -> Result<()> {
    if !ids.is_empty() {
        core.database.hide_checkpoints(&ids)?;
        tokio::spawn(clear_checkpoints(core.clone(), ids));
    }
    Ok(())
}

/// The limit applies to each category separately. So a timer's checkpoints push out none with a label, a
/// guest's none of the operator's, and the way back from a rollback or a race is pushed out only by another
/// of its kind.
#[derive(PartialEq, Eq, Hash)]
enum Category {
    Plain,
    Labelled,
    LabelledByGuest,
    Rollback,
    FailedTry,
    Race,
}

impl Category {
    fn of(checkpoint: &CheckpointRecord) -> Self {
        let Checkpoint { label, reason } = &checkpoint.shown;
        match reason {
            CheckpointReason::Race => Self::Race,
            CheckpointReason::Rollback if checkpoint.step.is_some() => Self::FailedTry,
            CheckpointReason::Rollback => Self::Rollback,
            _ if label.is_none() => Self::Plain,
            CheckpointReason::Guest => Self::LabelledByGuest,
            _ => Self::Labelled,
        }
    }
}

/// The checkpoints that the rules do not keep. `all` is oldest first.
fn surplus<'a, T>(
    all: &'a [(T, CheckpointRecord)],
    rules: &Checkpoints,
    now: u64,
) -> impl Iterator<Item = &'a T> {
    let oldest = rules.max_age_seconds.map_or(0, |age| now.saturating_sub(age.saturating_mul(1000)));
    let last_step = all.iter().rev().find_map(|(_, checkpoint)| checkpoint.step.as_ref());
    let last = all.iter().rposition(|(_, checkpoint)| !checkpoint.shown.reason.is_for_undo());
    let keep = rules.keep;
    let mut counts = HashMap::new();
    all.iter().enumerate().rev().filter_map(move |(index, (id, checkpoint))| {
        let count = counts.entry(Category::of(checkpoint)).or_insert(0);
        *count += 1;
        let undoes_latest = match &checkpoint.step {
            // Each try may have held work that the others lack.
            Some(step) => Some(step) == last_step,
            None => checkpoint.shown.reason.is_for_undo() && *count == 1,
        };
        let is_too_old = checkpoint.taken_at < oldest && Some(index) != last;
        (*count > keep && !undoes_latest || is_too_old).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One is taken each second, and those in capitals have a label. G is the guest's. `<` undoes a
    /// rollback, `!` a race, and a digit a try of the guarded command with that number.
    fn going(names: &str, keep: u32, max_age_seconds: Option<u64>) -> String {
        let record = |(name, second): (char, u64)| {
            let label = name.is_uppercase().then(|| name.to_string());
            let reason = match name {
                'G' => CheckpointReason::Guest,
                '!' => CheckpointReason::Race,
                '<' | '0'..='9' => CheckpointReason::Rollback,
                _ => CheckpointReason::Asked,
            };
            let step = name.is_ascii_digit().then(|| SnapshotId::from_random([name as u8; 6]));
            let shown = Checkpoint { label, reason };
            (name, CheckpointRecord { shown, instance: String::new(), taken_at: second * 1000, step })
        };
        let all: Vec<_> = names.chars().zip(0..).map(record).collect();
        surplus(&all, &Checkpoints { keep, max_age_seconds, ..Checkpoints::default() }, 10_000).collect()
    }

    #[test]
    fn the_newest_stay_and_a_timer_pushes_out_none_with_a_label() {
        assert_eq!(going("ABCdefg", 2, None), "edA");
        assert_eq!(going("AGGG", 1, None), "GG");
        assert_eq!(going("Ab", 0, None), "bA");
    }

    #[test]
    fn the_way_back_from_the_last_rollback_race_and_guarded_command_stays_whatever_is_kept() {
        assert_eq!(going("!<ab", 1, None), "a");
        assert_eq!(going("!!<<a11222", 0, None), "11a<!");
        assert_eq!(going("a<", 10, Some(9)), "");
    }

    #[test]
    fn age_takes_all_but_the_last() {
        assert_eq!(going("Abcd", 10, Some(8)), "bA");
        assert_eq!(going("Abcd", 10, Some(1)), "cbA");
    }
}
