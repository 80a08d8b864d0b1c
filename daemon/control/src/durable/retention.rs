//! Which of a VM's checkpoints go.

use std::collections::HashMap;
use std::sync::Arc;

use ramet_protocol::api::{Checkpoint, CheckpointReason, Checkpoints, SnapshotId};

use crate::database::{CheckpointRecord, Wanted, unix_millis};
use crate::error::Result;
use crate::turn::Turn;
use crate::verbs::snapshot::clear_if_partial;
use crate::{Daemon, log};

/// One that is in use stays until the next time.
pub fn apply(turn: &Turn) -> Result<()> {
    let daemon = &turn.daemon;
    let all = daemon.database.checkpoints(&turn.vm.id, &Wanted::default())?.entries;
    let all: Vec<_> = all.into_iter().filter_map(|record| Some((record.id, record.checkpoint?))).collect();
    let (ids, _alone): (Vec<_>, Vec<_>) = surplus(&all, &turn.vm.settings.life.checkpoints, unix_millis())
        .filter_map(|id| Some((id.clone(), daemon.queues.alone_if_free(id.as_str())?)))
        .unzip();
    discard(daemon, ids)
}

pub fn discard(daemon: &Arc<Daemon>, ids: Vec<SnapshotId>) -> Result<()> {
    if !ids.is_empty() {
        daemon.database.hide_checkpoints(&ids)?;
        tokio::spawn(clear(daemon.clone(), ids));
    }
    Ok(())
}

/// Removes the files of checkpoints that are hidden, each once nothing uses it.
pub async fn clear(daemon: Arc<Daemon>, ids: Vec<SnapshotId>) {
    ids.iter().for_each(|id| crate::bucket::replicate::withdraw(&daemon, id));
    // Or a power cut could leave one listed that has no files.
    if let Err(error) = daemon.database.sync().await {
        return log(error);
    }
    for id in ids {
        let _alone = daemon.queues.alone(id.as_str()).await;
        clear_if_partial(&daemon, &id).await.unwrap_or_else(log);
    }
}

/// Each is counted apart, so that a timer pushes out none with a label, a guest none of the operator's,
/// and nothing but another of its kind the only way back from a rollback or a race.
#[derive(PartialEq, Eq, Hash)]
enum Sort {
    Plain,
    Labelled,
    LabelledByGuest,
    Rollback,
    FailedTry,
    Race,
}

impl Sort {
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

/// `all` is oldest first.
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
        let count = counts.entry(Sort::of(checkpoint)).or_insert(0);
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
