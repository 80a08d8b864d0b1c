//! The folders of VMs and snapshots that have no record, as after the loss of the database. They are
//! reported, and left as they are until the operator has them brought back or discarded.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ramet_protocol::api::{
    Code, Event, EventKind, Life, Name, Persistence, Policy, Recover, Recovered, Recovery, SnapshotId,
    Unrecorded, VmId, VmState,
};
use ramet_protocol::unix;
use ramet_snapshot::{Folder, Manifest, PAGE_SIZE};

use crate::database::{self, Kind, RecordCopy, Settings, SnapshotRecord, VmRecord, unix_millis};
use crate::error::{Error, Result, one_line};
use crate::guest::Gone;
use crate::home::Home;
use crate::layout::remove_folder;
use crate::verbs::delete::{clear_scrap, collect};
use crate::{Daemon, blocking, lifecycle, log, ports, random};

const WAS_DELETED: &str = "it was deleted; name it to bring it back all the same";
const NO_COPY: &str = "its folder has no copy of its record, so it has no name, environment or labels";
const EVENT_MESSAGE: &str = "recovered from its folder";

/// A folder with no record.
#[derive(Clone)]
struct Stray {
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

impl Stray {
    fn describe(&self, obstacle: Option<String>) -> Unrecorded {
        let name = match &self.copy {
            Some(RecordCopy::Vm { record, .. }) => record.name.clone(),
            Some(RecordCopy::Snapshot(record)) => record.name.clone(),
            _ => None,
        };
        Unrecorded { folder: self.folder.clone(), name, obstacle }
    }

    fn was_deleted(&self, daemon: &Daemon) -> Result<bool> {
        let (kind, id) = match &self.id {
            Id::Vm(id) => (Kind::Vm, id.as_str()),
            Id::Snapshot(id) => (Kind::Snapshot, id.as_str()),
        };
        // One that was to be rebuilt may have been since.
        let is_buried = daemon.database.tombstone(kind, id)?.is_some_and(|stone| stone.record.is_none());
        Ok(is_buried || matches!(self.copy, Some(RecordCopy::Deleted)))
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

/// It blocks. A record is made before its folder and forgotten after it, so the records are read
/// between two looks at the folders, and no verb that is under way shows up here.
fn find(home: &Home, recorded: impl FnOnce() -> Result<HashSet<String>>) -> Result<Vec<Stray>> {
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
    let mut strays: Vec<_> = all
        .into_iter()
        .filter(|(_, folder, path)| !recorded.contains(folder) && path.is_dir())
        .map(|(id, folder, path)| Stray { copy: RecordCopy::in_folder(&path), id, folder, path })
        .collect();
    strays.sort_by_cached_key(|stray| (stray.order(), stray.folder.clone()));
    Ok(strays)
}

/// It blocks.
pub(crate) fn list(daemon: &Daemon) -> Result<Vec<Unrecorded>> {
    let strays = find(&daemon.home, || daemon.database.recorded_folders())?;
    strays
        .iter()
        .map(|stray| Ok(stray.describe(stray.was_deleted(daemon)?.then(|| WAS_DELETED.into()))))
        .collect()
}

/// For a directory whose lock the caller holds. A damaged database is an error that says what to do.
pub fn list_without_daemon(home: &Home) -> Result<Vec<Unrecorded>> {
    let strays = find(home, || database::recorded_folders(home.path()))?;
    Ok(strays.iter().map(|stray| stray.describe(None)).collect())
}

/// One line on some folders, if there are any.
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

/// Logs them, and returns their names.
pub(crate) fn report(daemon: &Daemon) -> Result<Vec<String>> {
    let unrecorded = list(daemon)?;
    if let Some(folders) = summary(&unrecorded) {
        log(format_args!("these folders have no record, and `ramet recover` brings them back: {folders}"));
    }
    Ok(unrecorded.into_iter().map(|one| one.folder).collect())
}

/// Comes before a snapshot's record is begun, since a failure after that removes its folder.
pub(crate) fn check_absent(daemon: &Daemon, id: &SnapshotId) -> Result<()> {
    if daemon.home.snapshot(id).exists() && !daemon.database.recorded_folders()?.contains(id.as_str()) {
        let message = format!("{id} has a folder with no record; run `ramet recover {id}`, or add --discard");
        return Err(Error::new(Code::NameTaken, message));
    }
    Ok(())
}

pub(crate) async fn recover(daemon: Arc<Daemon>, Recover { folders, discard }: Recover) -> Result<Recovery> {
    if discard && folders.is_empty() {
        return Err(Error::bad_request("name the folders to discard"));
    }
    let _alone = daemon.queues.alone("the unrecorded folders").await;
    let seeker = daemon.clone();
    let strays = blocking(move || find(&seeker.home, || seeker.database.recorded_folders())).await?;
    if let Some(name) = folders.iter().find(|name| strays.iter().all(|stray| stray.folder != **name)) {
        let message = format!("there is no folder {name:?} without a record; `ramet status` shows them");
        return Err(Error::new(Code::NotFound, message));
    }
    let mut recovery = Recovery::default();
    for stray in &strays {
        let is_named = folders.contains(&stray.folder);
        let outcome = match &stray.id {
            _ if !is_named && stray.was_deleted(&daemon)? => Err(Some(WAS_DELETED.to_owned())),
            _ if !is_named && !folders.is_empty() => Err(None),
            _ if discard => {
                remove(&daemon, stray).await?;
                continue;
            }
            Id::Vm(id) => {
                restore_vm(&daemon, id, stray).await.map_err(|error| Some(one_line(&error.message)))
            }
            Id::Snapshot(id) => {
                restore_snapshot(&daemon, id, stray).await.map_err(|error| Some(one_line(&error.message)))
            }
        };
        match outcome {
            Ok(recovered) => recovery.recovered.push(recovered),
            Err(obstacle) => recovery.unrecorded.push(stray.describe(obstacle)),
        }
    }
    daemon.database.sync().await?;
    Ok(recovery)
}

async fn remove(daemon: &Daemon, stray: &Stray) -> Result<()> {
    if let Id::Vm(_) = stray.id {
        daemon.database.add_scrap(&stray.folder)?;
        clear_scrap(daemon, &stray.folder, None, Gone::Deleted).await;
        return Ok(());
    }
    let path = stray.path.clone();
    blocking(move || remove_folder(&path)).await.inspect(|()| collect(daemon))
}

async fn restore_vm(daemon: &Arc<Daemon>, id: &VmId, stray: &Stray) -> Result<Recovered> {
    let is_running = unix::connect(&daemon.home.place(&stray.folder).socket).is_ok();
    let (manifest, mut notices) = (read_manifest(&stray.path, is_running).await?, Vec::new());
    let (mut vm, mut lease) = match stray.copy.clone() {
        Some(RecordCopy::Vm { record, lease }) => (record, lease),
        _ => {
            notices.push(NO_COPY.to_owned());
            (VmRecord::new(id.clone(), None, settings_of(daemon, &manifest)), None)
        }
    };
    vm.folder = stray.folder.clone();
    vm.state = if is_running { VmState::Running } else { lifecycle::at_rest(manifest.has_memory()) };
    vm.used_at = unix_millis();
    // It was running when its process ended, so its next use boots it.
    vm.interrupted = vm.state == VmState::Stopped && crate::vmm::vanished(&daemon.home.place(&vm.folder));

    let alone = daemon.queues.alone(vm.id.as_str()).await;
    if daemon.database.vm(vm.id.as_str())?.is_some() {
        notices.push(format!("it has a new id and no published ports, since {} has another folder", vm.id));
        (vm.id, vm.ports, lease) = (VmId::from_random(random()?), Vec::new(), None);
    }
    drop_name_if_taken(daemon, "vms", &mut vm.name, &mut notices);
    daemon.record(&[event_of_recovery(daemon, vm.id.as_str())], || {
        daemon.database.restore_vm(&vm, lease.as_ref())
    })?;
    ports::restore_of(daemon, &vm).await;
    drop(alone);
    if is_running && let Err(error) = daemon.turn(vm.id.as_str()).await {
        notices.push(one_line(&format!("its process is not adopted yet: {error}")));
    }
    Ok(Recovered { id: vm.id.to_string(), name: vm.name, notices })
}

async fn restore_snapshot(daemon: &Daemon, id: &SnapshotId, stray: &Stray) -> Result<Recovered> {
    let _alone = daemon.queues.alone(id.as_str()).await;
    let (manifest, mut notices) = (read_manifest(&stray.path, false).await?, Vec::new());
    let mut snapshot = match stray.copy.clone() {
        Some(RecordCopy::Snapshot(record)) => record,
        _ => {
            notices.push(NO_COPY.to_owned());
            let source = VmRecord::new(VmId::from_random([0; 6]), None, settings_of(daemon, &manifest));
            SnapshotRecord::new(id.clone(), &source)
        }
    };
    (snapshot.id, snapshot.has_memory) = (id.clone(), manifest.has_memory());
    if snapshot.checkpoint.is_some() && daemon.database.vm(snapshot.source_vm_id.as_str())?.is_none() {
        notices.push(format!("it was a checkpoint of {}, and is now a snapshot", snapshot.source_vm_id));
        snapshot.checkpoint = None;
    }
    drop_name_if_taken(daemon, "snapshots", &mut snapshot.name, &mut notices);
    let is_listed = !snapshot.is_layer && snapshot.checkpoint.is_none();
    let event = is_listed.then(|| event_of_recovery(daemon, id.as_str()));
    daemon.record(event.as_slice(), || daemon.database.restore_snapshot(&snapshot))?;
    Ok(Recovered { id: id.to_string(), name: snapshot.name, notices })
}

fn event_of_recovery(daemon: &Daemon, id: &str) -> Event {
    daemon.event(EventKind::Created, id, Some(EVENT_MESSAGE), Default::default())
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

/// It is persistent, since nobody knows what it was promised.
fn settings_of(daemon: &Daemon, Manifest { machine, disk, .. }: &Manifest) -> Settings {
    Settings {
        cpus: machine.cpus,
        cpu_baseline: machine.cpu_baseline,
        memory_bytes: machine.memory_pages.saturating_mul(PAGE_SIZE),
        disk_bytes: disk.as_ref().map_or(0, |disk| disk.pages.saturating_mul(PAGE_SIZE)),
        image: "unknown".into(),
        policy: Policy { egress: machine.network.egress.clone(), rate_limits: machine.network.rate_limits },
        life: Life { persistence: Persistence::Persistent {}, ..daemon.default_life() },
        ..Settings::default()
    }
}

fn drop_name_if_taken(daemon: &Daemon, table: &str, name: &mut Option<Name>, notices: &mut Vec<String>) {
    if let Some(name) = name.take_if(|name| daemon.database.has_name(table, name)) {
        notices.push(format!("dropped its name, since another is now named {name}"));
    }
}
