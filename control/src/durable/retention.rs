//! Which of a VM's checkpoints go.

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

/// Those with a label are counted apart, so that a timer does not push them out; and so are the
/// guest's of those, so that it does not push out the operator's. `all` is oldest first.
fn surplus<'a, T>(
    all: &'a [(T, CheckpointRecord)],
    rules: &Checkpoints,
    now: u64,
) -> impl Iterator<Item = &'a T> {
    let (mut counts, keep) = ([0; 3], rules.keep);
    let oldest = rules.max_age_seconds.map_or(0, |age| now.saturating_sub(age.saturating_mul(1000)));
    all.iter().rev().enumerate().filter_map(move |(index, (id, checkpoint))| {
        let Checkpoint { label, reason } = &checkpoint.shown;
        let sort = if label.is_none() { 0 } else { 1 + usize::from(*reason == CheckpointReason::Guest) };
        let count = &mut counts[sort];
        *count += 1;
        (*count > keep || index > 0 && checkpoint.taken_at < oldest).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One is taken each second, and those in capitals have a label. G is the guest's.
    fn going(names: &str, keep: u32, max_age_seconds: Option<u64>) -> String {
        let record = |(name, second): (char, u64)| {
            let label = name.is_uppercase().then(|| name.to_string());
            let reason = if name == 'G' { CheckpointReason::Guest } else { CheckpointReason::Asked };
            let shown = Checkpoint { label, reason };
            (name, CheckpointRecord { shown, instance: String::new(), taken_at: second * 1000 })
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
    fn age_takes_all_but_the_last() {
        assert_eq!(going("Abcd", 10, Some(8)), "bA");
        assert_eq!(going("Abcd", 10, Some(1)), "cbA");
    }
}
