//! The folders of VMs and snapshots that have no record, as after the loss of the database. They are
//! reported, and left as they are until the operator has them brought back or discarded.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result, one_line};
use ramet_base::home::Home;
use ramet_base::layout::remove_folder;
use ramet_base::{blocking, random};
use ramet_machine::{Gone, vanished};
use ramet_protocol::api::{
    Code, Event, EventKind, Life, Name, Persistence, Policy, Recover, Recovered, Recovery, SnapshotId,
    Unrecorded, VmId, VmState,
};
use ramet_protocol::unix;
use ramet_snapshot::{Folder, Manifest, PAGE_SIZE};
use ramet_store::{RecordCopy, RecordKind, Settings, SnapshotRecord, VmRecord};
use tracing::warn;

use crate::state::Core;
use crate::storage::garbage::{clear_garbage, collect};
use crate::vm_lock::VmLock;
use crate::{lifecycle, ports};

const WAS_DELETED: &str = "it was deleted; name it to bring it back all the same";
const NO_COPY: &str = "its folder has no copy of its record, so it has no name, environment or labels";
const EVENT_MESSAGE: &str = "recovered from its folder";

/// A folder with no record.
#[derive(Clone)]
struct UnrecordedFolder {
    folder: String,
    path: PathBuf,
    id: Id,
    copy: Option<RecordCopy>,
}

#[derive(Clone)]
enum Id {
    Vm(VmId),
    Snapshot(SnapshotId),
}

impl UnrecordedFolder {
    fn describe(&self, obstacle: Option<String>) -> Unrecorded {
        let name = match &self.copy {
            Some(RecordCopy::Vm { record, .. }) => record.name.clone(),
            Some(RecordCopy::Snapshot(record)) => record.name.clone(),
            _ => None,
        };
        Unrecorded { folder: self.folder.clone(), name, obstacle }
    }

    fn was_deleted(&self, core: &Core) -> Result<bool> {
        let (kind, id) = match &self.id {
            Id::Vm(id) => (RecordKind::Vm, id.as_str()),
            Id::Snapshot(id) => (RecordKind::Snapshot, id.as_str()),
        };
        // A tombstone with a recipe does not count, since the folder may be that of a rebuild.
        let has_tombstone =
            core.database.tombstone(kind, id)?.is_some_and(|tombstone| tombstone.record.is_none());
        Ok(has_tombstone || matches!(self.copy, Some(RecordCopy::Deleted)))
    }

    /// VMs come before their checkpoints, and a folder with a copy before another of the same VM.
    fn order(&self) -> (bool, bool, String, u64) {
        let (created_at, taken_at) = match &self.copy {
            Some(RecordCopy::Vm { record, .. }) => (Some(record.created_at.clone()), None),
            Some(RecordCopy::Snapshot(record)) => {
                (Some(record.created_at.clone()), record.checkpoint.as_ref().map(|it| it.taken_at))
            }
            _ => (None, None),
        };
        let is_snapshot = matches!(self.id, Id::Snapshot(_));
        (is_snapshot, created_at.is_none(), created_at.unwrap_or_default(), taken_at.unwrap_or(0))
    }
}

/// This blocks. A record is made before its folder and forgotten after it. So a folder counts only if it
/// exists both before and after the records are read, which leaves out the verbs that are under way.
fn find(home: &Home, recorded: impl FnOnce() -> Result<HashSet<String>>) -> Result<Vec<UnrecordedFolder>> {
    let entries = |name| fs::read_dir(home.path().join(name)).into_iter().flatten().flatten();
    let names =
        |name| entries(name).filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())));
    let vms = names("vms").filter_map(|(folder, path)| {
        let (id, instance) = folder.split_once('.').unwrap_or((&folder, ""));
        let id = id.parse().ok().filter(|_| instance.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        Some((Id::Vm(id), folder, path))
    });
    let snapshots = names("snapshots")
        .filter_map(|(folder, path)| Some((Id::Snapshot(folder.parse().ok()?), folder, path)));
    let all: Vec<_> = vms.chain(snapshots).collect();
    let recorded = recorded()?;
    let mut orphans: Vec<_> = all
        .into_iter()
        .filter(|(_, folder, path)| !recorded.contains(folder) && path.is_dir())
        .map(|(id, folder, path)| UnrecordedFolder { copy: RecordCopy::in_folder(&path), id, folder, path })
        .collect();
    orphans.sort_by_cached_key(|orphan| (orphan.order(), orphan.folder.clone()));
    Ok(orphans)
}

/// It blocks.
pub fn list(core: &Core) -> Result<Vec<Unrecorded>> {
    let orphans = find(&core.home, || core.database.recorded_folders())?;
    orphans
        .iter()
        .map(|orphan| Ok(orphan.describe(orphan.was_deleted(core)?.then(|| WAS_DELETED.into()))))
        .collect()
}

/// As [`list`], for a data directory that the caller has locked. A damaged database is an error that says
/// what to do.
pub fn list_without_daemon(home: &Home) -> Result<Vec<Unrecorded>> {
    let orphans = find(home, || ramet_store::recorded_folders(home.path()))?;
    Ok(orphans.iter().map(|orphan| orphan.describe(None)).collect())
}

/// A line that names the first few of these folders, if there are any.
pub fn summary(unrecorded: &[Unrecorded]) -> Option<String> {
    const SHOWN: usize = 5;
    let label = |one: &Unrecorded| match &one.name {
        Some(name) => format!("{} ({name})", one.folder),
        None => one.folder.clone(),
    };
    let mut shown: Vec<_> = unrecorded.iter().take(SHOWN).map(label).collect();
    shown.extend((unrecorded.len() > SHOWN).then(|| format!("and {} more", unrecorded.len() - SHOWN)));
    (!shown.is_empty()).then(|| shown.join(", "))
}

/// Logs the unrecorded folders, and returns their names.
pub fn report(core: &Core) -> Result<Vec<String>> {
    let unrecorded = list(core)?;
    if let Some(folders) = summary(&unrecorded) {
        warn!("these folders have no record, and `ramet recover` brings them back: {folders}");
    }
    Ok(unrecorded.into_iter().map(|one| one.folder).collect())
}

pub async fn recover(core: Arc<Core>, Recover { folders, discard }: Recover) -> Result<Recovery> {
    if discard && folders.is_empty() {
        return Err(Error::bad_request("name the folders to discard"));
    }
    let _lock = core.locks.unrecorded.lock().await;
    let finder = core.clone();
    let orphans = blocking(move || find(&finder.home, || finder.database.recorded_folders())).await?;
    if let Some(name) = folders.iter().find(|name| orphans.iter().all(|orphan| orphan.folder != **name)) {
        let message = format!("there is no folder {name:?} without a record; `ramet status` shows them");
        return Err(Error::new(Code::NotFound, message));
    }
    let mut recovery = Recovery::default();
    for orphan in &orphans {
        let is_named = folders.contains(&orphan.folder);
        let outcome = match &orphan.id {
            _ if !is_named && orphan.was_deleted(&core)? => Err(Some(WAS_DELETED.to_owned())),
            _ if !is_named && !folders.is_empty() => Err(None),
            _ if discard => {
                remove(&core, orphan).await?;
                continue;
            }
            Id::Vm(id) => restore_vm(&core, id, orphan).await.map_err(|error| Some(one_line(&error.message))),
            Id::Snapshot(id) => {
                restore_snapshot(&core, id, orphan).await.map_err(|error| Some(one_line(&error.message)))
            }
        };
        match outcome {
            Ok(recovered) => recovery.recovered.push(recovered),
            Err(obstacle) => recovery.unrecorded.push(orphan.describe(obstacle)),
        }
    }
    core.database.sync().await?;
    Ok(recovery)
}

async fn remove(core: &Core, orphan: &UnrecordedFolder) -> Result<()> {
    if let Id::Vm(_) = orphan.id {
        core.database.add_garbage(&orphan.folder)?;
        clear_garbage(core, &orphan.folder, None, Gone::Deleted).await;
        return Ok(());
    }
    let path = orphan.path.clone();
    blocking(move || remove_folder(&path)).await.inspect(|()| collect(core))
}

async fn restore_vm(core: &Arc<Core>, id: &VmId, orphan: &UnrecordedFolder) -> Result<Recovered> {
    let is_running = unix::connect(&core.home.vm_paths(&orphan.folder).socket).is_ok();
    let manifest = read_manifest(&orphan.path, is_running).await?;
    let mut notices = Vec::new();
    let (mut vm, mut lease) = match orphan.copy.clone() {
        Some(RecordCopy::Vm { record, lease }) => (record, lease),
        _ => {
            notices.push(NO_COPY.to_owned());
            (VmRecord::new(id.clone(), None, settings_of(core, &manifest)), None)
        }
    };
    vm.folder = orphan.folder.clone();
    vm.state = if is_running { VmState::Running } else { lifecycle::at_rest(manifest.has_memory()) };
    vm.used_at = unix_millis();
    // It was running when its process ended, so its next use boots it.
    vm.interrupted = vm.state == VmState::Stopped && vanished(&core.home.vm_paths(&vm.folder));

    let guard = core.locks.vms.exclusive(&vm.id).await;
    if core.database.vm(vm.id.as_str())?.is_some() {
        notices.push(format!("it has a new id and no published ports, since {} has another folder", vm.id));
        vm.id = VmId::from_random(random()?);
        vm.ports = Vec::new();
        lease = None;
    }
    drop_name_if_taken(core, "vms", &mut vm.name, &mut notices);
    core.journal.record(&[event_of_recovery(core, vm.id.as_str())], || {
        core.database.restore_vm(&vm, lease.as_ref())
    })?;
    ports::restore_of(core, &vm).await;
    drop(guard);
    if is_running && let Err(error) = VmLock::acquire(core, vm.id.as_str()).await {
        notices.push(one_line(&format!("its process is not adopted yet: {error}")));
    }
    Ok(Recovered { id: vm.id.to_string(), name: vm.name, notices })
}

async fn restore_snapshot(core: &Core, id: &SnapshotId, orphan: &UnrecordedFolder) -> Result<Recovered> {
    let _lock = core.locks.snapshots.exclusive(id).await;
    let manifest = read_manifest(&orphan.path, false).await?;
    let mut notices = Vec::new();
    let mut snapshot = match orphan.copy.clone() {
        Some(RecordCopy::Snapshot(record)) => record,
        _ => {
            notices.push(NO_COPY.to_owned());
            let source = VmRecord::new(VmId::from_random([0; 6]), None, settings_of(core, &manifest));
            SnapshotRecord::new(id.clone(), &source)
        }
    };
    snapshot.id = id.clone();
    snapshot.has_memory = manifest.has_memory();
    if snapshot.checkpoint.is_some() && core.database.vm(snapshot.source_vm_id.as_str())?.is_none() {
        notices.push(format!("it was a checkpoint of {}, and is now a snapshot", snapshot.source_vm_id));
        snapshot.checkpoint = None;
    }
    drop_name_if_taken(core, "snapshots", &mut snapshot.name, &mut notices);
    let is_listed = !snapshot.is_layer && snapshot.checkpoint.is_none();
    let event = is_listed.then(|| event_of_recovery(core, id.as_str()));
    core.journal.record(event.as_slice(), || core.database.restore_snapshot(&snapshot))?;
    Ok(Recovered { id: id.to_string(), name: snapshot.name, notices })
}

fn event_of_recovery(core: &Core, id: &str) -> Event {
    core.journal.event(EventKind::Created, id, Some(EVENT_MESSAGE), Default::default())
}

/// Fails for a folder that lacks a layer, as one does that was half made or half removed.
async fn read_manifest(path: &Path, is_running: bool) -> Result<Manifest> {
    let path = path.to_owned();
    blocking(move || {
        let folder = Folder::open(&path)?;
        // Lost memory is no reason to give the disk up.
        if !is_running {
            folder.load_without_memory()?;
        }
        Ok(folder.manifest()?)
    })
    .await
}

/// The settings of a folder that has no copy of its record. It is made persistent, since it may have been.
fn settings_of(core: &Core, Manifest { machine, disk, .. }: &Manifest) -> Settings {
    Settings {
        cpus: machine.cpus,
        cpu_baseline: machine.cpu_baseline,
        memory_bytes: machine.memory_pages.saturating_mul(PAGE_SIZE),
        disk_bytes: disk.as_ref().map_or(0, |disk| disk.pages.saturating_mul(PAGE_SIZE)),
        image: "unknown".into(),
        policy: Policy { egress: machine.network.egress.clone(), rate_limits: machine.network.rate_limits },
        life: Life { persistence: Persistence::Persistent {}, ..core.default_life() },
        ..Settings::default()
    }
}

fn drop_name_if_taken(core: &Core, table: &str, name: &mut Option<Name>, notices: &mut Vec<String>) {
    if let Some(name) = name.take_if(|name| core.database.has_name(table, name)) {
        notices.push(format!("dropped its name, since another is now named {name}"));
    }
}
