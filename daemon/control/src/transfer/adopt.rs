//! Making a checked folder a snapshot of this host, under the id that it came with.

use ramet_protocol::api::{Code, EventKind, Name, SnapshotId};
use ramet_snapshot::Outline;

use super::{Checked, Description, Outgoing, Trust, damaged};
use crate::database::{Kind, SnapshotRecord};
use crate::error::{Error, Result};
use crate::verbs::delete::clear_snapshot;
use crate::verbs::snapshot::clear_if_partial;
use crate::{Daemon, blocking};

/// Starts the cache key of a foreign snapshot. No build's key does, so no build finds one.
const FOREIGN: &str = "foreign:";

#[derive(Clone, Debug)]
pub enum Naming {
    /// The name that it came with, which must be free.
    Own,
    /// That name if it is free, and otherwise none.
    OwnIfFree,
    Given(Name),
}

#[derive(Debug)]
pub struct Adopted {
    pub record: SnapshotRecord,
    /// For the user.
    pub notices: Vec<String>,
}

/// Its cache key is then a hash of its content, made here.
pub fn is_foreign(record: &SnapshotRecord) -> bool {
    record.cache_key.as_ref().is_some_and(|key| key.starts_with(FOREIGN))
}

/// Fails where [`adopt`] would, before any layer is fetched. Returns the snapshot if it is here already.
pub async fn check_ahead(
    daemon: &Daemon,
    description: &Description,
    outline: &Outline,
    naming: &Naming,
) -> Result<Option<Adopted>> {
    let _held = daemon.queues.shared(description.id.as_str()).await;
    let here = already_here(daemon, &description.id, &outline.fingerprint()?).await?;
    if here.is_none() {
        choose_name(daemon, description, naming, &mut Vec::new())?;
    }
    Ok(here)
}

/// Returns once the snapshot is safe on disk. Run it as a verb, so that it is driven to its end.
pub async fn adopt(
    daemon: &Daemon,
    description: &Description,
    checked: Checked,
    naming: &Naming,
) -> Result<Adopted> {
    let (database, id) = (&daemon.database, &description.id);
    let _alone = daemon.queues.alone(id.as_str()).await;
    if let Some(here) = already_here(daemon, id, &checked.fingerprint).await? {
        blocking(move || {
            drop(checked);
            Ok(())
        })
        .await?;
        return Ok(here);
    }
    clear_if_partial(daemon, id).await?;
    crate::unrecorded::check_absent(daemon, id)?;
    let (mut settings, mut notices) = (checked.settings.clone(), checked.notices.clone());
    if checked.trust == Trust::Untrusted && settings.life != daemon.default_life() {
        // They could keep its VMs awake, and their checkpoints filling the disk, for ever.
        settings.life = daemon.default_life();
        notices.push("gave it this host's idle timeout, persistence and checkpoint rules".into());
    }
    settings.life.persistence = settings.life.persistence.checked_for_snapshot().map_err(damaged)?;
    let source = crate::database::VmRecord::new(description.source_vm_id.clone(), None, settings.clone());
    let record = SnapshotRecord {
        name: choose_name(daemon, description, naming, &mut notices)?,
        has_memory: checked.has_memory,
        settings,
        created_at: description.created_at.clone(),
        cache_key: Some(format!("{FOREIGN}{}", checked.fingerprint)),
        ..SnapshotRecord::new(id.clone(), &source)
    };
    database.begin_snapshot(&record)?;
    let stored = async {
        database.sync().await?;
        let path = daemon.home.snapshot(id);
        blocking(move || checked.move_to(&path)).await?;
        let event =
            daemon.event(EventKind::Created, id.as_str(), Some("from another host"), Default::default());
        daemon.record(&[event], || database.finish_snapshot(id))?;
        database.sync().await
    };
    if let Err(error) = stored.await {
        clear_snapshot(daemon, id).await;
        return Err(error);
    }
    daemon.stored_more.notify_one();
    Ok(Adopted { record, notices })
}

/// The caller is in the snapshot's queue.
async fn already_here(daemon: &Daemon, id: &SnapshotId, fingerprint: &str) -> Result<Option<Adopted>> {
    let taken = |why: String| Err(Error::new(Code::NameTaken, format!("its id {id} belongs to {why}")));
    let Some(record) = daemon.database.snapshot(id.as_str())? else {
        return match daemon.database.tombstone(Kind::Snapshot, id.as_str())?.and_then(|stone| stone.record) {
            Some(_) => taken(format!(
                "a snapshot that is rebuilt on its next use; run `ramet snapshot delete --forget {id}` first"
            )),
            None => Ok(None),
        };
    };
    if Outgoing::open(daemon.home.snapshot(id)).await?.outline.fingerprint()? != fingerprint {
        return taken("a snapshot with other content; delete that one first".into());
    }
    let notices = vec![format!("it is here already, as {}; nothing was changed", record.label())];
    Ok(Some(Adopted { record, notices }))
}

/// The database has the last word.
fn choose_name(
    daemon: &Daemon,
    description: &Description,
    naming: &Naming,
    notices: &mut Vec<String>,
) -> Result<Option<Name>> {
    let name = match (naming, &description.name) {
        (Naming::Given(name), _) | (_, Some(name)) => name,
        (_, None) => return Ok(None),
    };
    let holder = match daemon.database.snapshot(name.as_str())? {
        Some(holder) => Some(holder.id.to_string()),
        // Its next use by that name must rebuild it, and not find a stranger.
        None if matches!(naming, Naming::Given(_)) => None,
        None => daemon
            .database
            .tombstone(Kind::Snapshot, name.as_str())?
            .and_then(|stone| stone.record.and(Some(stone.id))),
    };
    match (holder, naming) {
        (None, _) => Ok(Some(name.clone())),
        (Some(holder), Naming::OwnIfFree) => {
            notices.push(format!("dropped its name, since {holder} is already named {name}"));
            Ok(None)
        }
        (Some(holder), _) => Err(Error::new(
            Code::NameTaken,
            format!("{holder} is already named {name}; choose another with --name"),
        )),
    }
}
