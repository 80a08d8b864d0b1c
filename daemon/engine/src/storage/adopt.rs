//! Making a checked folder a snapshot of this host, under the id that it came with.

use ramet_base::blocking;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, EventKind, Name, SnapshotId};
use ramet_snapshot::Outline;
use ramet_store::{RecordKind, SnapshotRecord, VmRecord};
use ramet_transfer::{Checked, Description, Outgoing, Trust};

use super::garbage::{check_absent, clear_if_partial, clear_snapshot};
use crate::state::Core;

/// Which name a snapshot from another host gets here.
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

/// Fails where [`adopt`] would, before any layer is fetched. Returns the snapshot if it is here already.
pub async fn check_ahead(
    core: &Core,
    description: &Description,
    outline: &Outline,
    naming: &Naming,
) -> Result<Option<Adopted>> {
    let _held = core.locks.snapshots.shared(&description.id).await;
    let here = already_here(core, &description.id, &outline.fingerprint()?).await?;
    if here.is_none() {
        choose_name(core, description, naming, &mut Vec::new())?;
    }
    Ok(here)
}

/// Returns once the snapshot is safe on disk. Run it with [`Core::spawn`], so that it is not dropped half
/// way.
pub async fn adopt(
    core: &Core,
    description: &Description,
    checked: Checked,
    naming: &Naming,
) -> Result<Adopted> {
    let database = &core.database;
    let id = &description.id;
    let _lock = core.locks.snapshots.exclusive(id).await;
    if let Some(here) = already_here(core, id, &checked.fingerprint).await? {
        blocking(move || {
            drop(checked);
            Ok(())
        })
        .await?;
        return Ok(here);
    }
    clear_if_partial(core, id).await?;
    check_absent(core, id)?;
    let mut settings = checked.settings.clone();
    let mut notices = checked.notices.clone();
    if checked.trust == Trust::Untrusted && settings.life != core.default_life() {
        // An untrusted snapshot's rules could keep its VMs awake, and their checkpoints filling the disk, for
        // ever.
        settings.life = core.default_life();
        notices.push("gave it this host's idle timeout, persistence and checkpoint rules".into());
    }
    settings.life.persistence = settings.life.persistence.checked_for_snapshot().map_err(Error::damaged)?;
    let source = VmRecord::new(description.source_vm_id.clone(), None, settings.clone());
    let record = SnapshotRecord {
        name: choose_name(core, description, naming, &mut notices)?,
        has_memory: checked.has_memory,
        settings,
        created_at: description.created_at.clone(),
        cache_key: Some(format!("{}{}", SnapshotRecord::FOREIGN_KEY_PREFIX, checked.fingerprint)),
        ..SnapshotRecord::new(id.clone(), &source)
    };
    database.begin_snapshot(&record)?;
    let stored = async {
        database.sync().await?;
        let path = core.home.snapshot(id);
        blocking(move || checked.move_to(&path)).await?;
        let event = core.journal.event(
            EventKind::Created,
            id.as_str(),
            Some("from another host"),
            Default::default(),
        );
        core.journal.record(&[event], || database.finish_snapshot(id))?;
        database.sync().await
    };
    if let Err(error) = stored.await {
        clear_snapshot(core, id).await;
        return Err(error);
    }
    core.stored_more.notify_one();
    Ok(Adopted { record, notices })
}

/// Returns the snapshot if this host has it, and fails if its id belongs to another. The caller has the
/// snapshot's lock.
async fn already_here(core: &Core, id: &SnapshotId, fingerprint: &str) -> Result<Option<Adopted>> {
    let taken = |why: String| Err(Error::new(Code::NameTaken, format!("its id {id} belongs to {why}")));
    let Some(record) = core.database.snapshot(id.as_str())? else {
        return match core
            .database
            .tombstone(RecordKind::Snapshot, id.as_str())?
            .and_then(|tombstone| tombstone.record)
        {
            Some(_) => taken(format!(
                "a snapshot that is rebuilt on its next use; run `ramet snapshot delete --forget {id}` first"
            )),
            None => Ok(None),
        };
    };
    if Outgoing::open(core.home.snapshot(id)).await?.outline.fingerprint()? != fingerprint {
        return taken("a snapshot with other content; delete that one first".into());
    }
    let notices = vec![format!("it is here already, as {}; nothing was changed", record.label())];
    Ok(Some(Adopted { record, notices }))
}

/// This check gives a good message. The database checks again when the record is stored.
fn choose_name(
    core: &Core,
    description: &Description,
    naming: &Naming,
    notices: &mut Vec<String>,
) -> Result<Option<Name>> {
    let name = match (naming, &description.name) {
        (Naming::Given(name), _) | (_, Some(name)) => name,
        (_, None) => return Ok(None),
    };
    let holder = match core.database.snapshot(name.as_str())? {
        Some(holder) => Some(holder.id.to_string()),
        // The name of a snapshot that is to be rebuilt stays taken, so that its next use finds no other.
        None if matches!(naming, Naming::Given(_)) => None,
        None => core
            .database
            .tombstone(RecordKind::Snapshot, name.as_str())?
            .and_then(|tombstone| tombstone.record.and(Some(tombstone.id))),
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
