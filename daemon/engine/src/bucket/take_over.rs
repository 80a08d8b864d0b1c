//! Taking a VM over from the bucket, under its own id.
//!
//! Its state is fetched and checked first, and the lease is taken last, on the condition that it is
//! still as it was read. So a pull that fails or loses a race has changed nothing.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_base::clock::{now, unix_millis};
use ramet_base::error::{Context, Error, Result};
use ramet_base::{blocking, random};
use ramet_bucket::{Bucket, Lease, Saved, Version};
use ramet_machine::Gone;
use ramet_protocol::api::{BucketAccess, Code, EventKind, Publish, PullVm, SnapshotId, Vm, VmId};
use ramet_snapshot::Outline;
use ramet_store::leases::LeaseState;
use ramet_store::replicas::ReplicaRequest;
use ramet_store::{Alarms, Published, RecordKind, Settings, SnapshotRecord, SuspendCause, VmRecord};
use ramet_transfer::bucket::lease::{TRIES, contested, elsewhere, is_own, shown};
use ramet_transfer::bucket::{Offer, PortableVm};
use ramet_transfer::{Checked, Trust};
use tracing::warn;

use crate::checkpoint::triggers;
use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::state::calls::check_signal;
use crate::state::locks::Subject;
use crate::state::ports::OpenPort;
use crate::storage::garbage::clear_garbage;
use crate::storage::{save, space};
use crate::vm_lock::VmLock;
use crate::{lifecycle, ports};

/// Marks the snapshot of a copy that a take-over replaced. Its value is the VM's id.
const SUPERSEDED_LABEL: &str = "ramet/superseded";

/// A state that is here and whole, and the lease that offered it.
struct Fetched {
    lease: Lease,
    version: Version,
    record: PortableVm,
    outline: Outline,
    checked: Checked,
    trust: Trust,
}

/// `vm pull`: the VM is then here, at rest or as it was, and this daemon holds its lease.
pub async fn pull(core: &Arc<Core>, vm: &str, request: PullVm) -> Result<Vm> {
    let id = match core.database.require_vm(vm) {
        Err(error) if core.config.bucket.url.is_none() => return Err(error),
        Err(error) => vm
            .parse()
            .map_err(|_| Error::new(error.code, format!("{error}; a VM in the bucket goes by its id")))?,
        Ok(here) => here.id,
    };
    let pulled = async {
        let notices = bring(core, &id, request.force).await?;
        let target = id.clone();
        let claimed = core.spawn(|core| async move {
            let lock = VmLock::acquire(&core, target.as_str()).await?;
            core.buckets.claim_lease(&lock.vm, lock.process().is_some()).await.map(|()| lock.describe())
        });
        Ok::<_, Error>(Vm { notices, ..claimed.await? })
    };
    pulled.await.context(format!("cannot pull {vm}"))
}

/// Takes a VM over before a start, unless this daemon holds its lease. If it is not in the bucket either,
/// this succeeds, and the caller then fails to find it. Returns notices for the user.
pub async fn bring_if_away(core: &Arc<Core>, vm: &str) -> Result<Vec<String>> {
    let database = &core.database;
    let id = match database.vm(vm)? {
        Some(here) => {
            database.lease(&here.id)?.filter(|lease| lease.standing != LeaseState::Held).map(|_| here.id)
        }
        None if core.config.bucket.url.is_none() => None,
        None => match (vm.parse::<VmId>(), database.tombstone(RecordKind::Vm, vm)?) {
            (_, Some(tombstone)) if tombstone.record.is_some() => None,
            // Its deletion has yet to reach the bucket.
            (Ok(id), Some(tombstone)) if tombstone.eviction.is_none() && is_held(core, &id)? => None,
            (id, _) => id.ok(),
        },
    };
    let Some(id) = id else { return Ok(Vec::new()) };
    bring(core, &id, false).await.context(format!("cannot start {vm}"))
}

fn is_held(core: &Core, id: &VmId) -> Result<bool> {
    Ok(core.database.lease(id)?.is_some_and(|lease| lease.standing == LeaseState::Held))
}

/// Brings the VM's latest state to this host, if the bucket has one. Returns notices for the user.
async fn bring(core: &Arc<Core>, id: &VmId, force: bool) -> Result<Vec<String>> {
    let database = &core.database;
    let _lock = core.locks.pulls.exclusive(&Subject::Vm(id.clone())).await;
    let mut forced_epoch = None;
    for _ in 0..TRIES {
        let is_here = database.vm(id.as_str())?.is_some();
        let record = database.lease(id)?;
        let record = record.filter(|_| is_here);
        match &record {
            Some(record) if core.buckets.is_in_own_bucket(record) => {}
            Some(record) if force || record.standing == LeaseState::Held => {
                return database.forget_lease(id, record).map(|()| Vec::new());
            }
            Some(record) => return Err(elsewhere(id, record)),
            None if is_here && core.config.bucket.url.is_none() => return Ok(Vec::new()),
            None => {}
        }
        let read =
            core.buckets.promptly(async { Ok(core.buckets.own_bucket().await?.lease(id).await?) }).await;
        let found = match (read, &record) {
            (Err(_), Some(record)) if force && record.standing == LeaseState::Held => return Ok(Vec::new()),
            (Err(error), Some(record)) if force => {
                database.hold_lease(id, &record.bucket, record.epoch)?;
                core.buckets
                    .queue
                    .add(id.as_str(), ReplicaRequest { hand_over: Some(false), ..ReplicaRequest::default() });
                return Ok(vec![format!(
                    "it has no lease yet, as {error}; it is suspended if another daemon turns out to have it"
                )]);
            }
            (Err(error), Some(record)) if record.standing != LeaseState::Held => {
                return Err(core.buckets.unconfirmed(id, error));
            }
            (read, _) => read?,
        };
        let bucket = core.buckets.own_bucket().await?;
        let holder = core.buckets.holder()?;
        let Some((lease, version)) = found else {
            if force && let Some(record) = &record {
                database.hold_lease(id, &record.bucket, record.epoch)?;
            }
            return Ok(Vec::new());
        };
        match &record {
            Some(record) if is_own(&holder, record, &lease) => return Ok(Vec::new()),
            Some(record) => core.buckets.lose_lease(id, record, &lease)?,
            None => {}
        }
        // `force` applies to the holder that the operator gave up on, and not to whoever wins a race for the
        // lease.
        let force = force && *forced_epoch.get_or_insert(lease.epoch) == lease.epoch;
        let is_free = lease.released || lease.holder.id == holder.id;
        let taken = match lease.saved.clone() {
            Some(_) if !is_free && !force => return Err(held(id, &lease)),
            Some(saved) => {
                let fetched = fetch(core, &bucket, id, &saved, lease, version).await?;
                core.spawn(|core| Box::pin(install(core, bucket, id.clone(), fetched))).await?
            }
            None if is_here && force => {
                let _lease_lock = core.buckets.lock_lease(id).await;
                let Some(epoch) = take_lease(core, &bucket, id, &lease, &version).await? else { continue };
                let notice = "the bucket has no state of it, so the copy that was here goes on";
                let message = format!("taken over by force from {}; {notice}", shown(&lease.holder));
                let event =
                    core.journal.event(EventKind::Moved, id.as_str(), Some(&message), Default::default());
                core.journal
                    .record(&[event], || database.hold_lease(id, &bucket.location().to_string(), epoch))?;
                Some(vec![notice.to_owned()])
            }
            // The start that follows reports that another daemon has the lease.
            None if is_here => return Ok(Vec::new()),
            None if lease.deleted => return Ok(Vec::new()),
            None => return Err(held(id, &lease)),
        };
        if let Some(notices) = taken {
            return Ok(notices);
        }
    }
    Err(contested())
}

fn held(id: &VmId, lease: &Lease) -> Error {
    let last = match &lease.saved {
        Some(saved) => format!(
            "if that host is gone for good, `ramet vm start --force {id}` takes it as it was at {}",
            saved.at
        ),
        None => "the bucket has no state of it yet".to_owned(),
    };
    let message = format!(
        "{} holds its lease, and may be running it; run `ramet vm push {id}` there; {last}",
        shown(&lease.holder)
    );
    Error::new(Code::WrongState, message)
}

async fn fetch(
    core: &Core,
    bucket: &Bucket,
    id: &VmId,
    saved: &Saved,
    lease: Lease,
    version: Version,
) -> Result<Fetched> {
    let record: PortableVm = serde_json::from_str(&saved.record).map_err(|error| {
        Error::new(Code::Damaged, format!("its settings in the bucket are not valid: {error}"))
    })?;
    ports::check_count(record.ports.len())?;
    record.signals.iter().try_for_each(|(name, data)| check_signal(name, data))?;
    let outline = bucket.outline(saved.state).await?;
    let trust = core.buckets.trust_in(bucket, &BucketAccess::default());
    let offer =
        Offer { vm: id, outline: &outline, settings: &record.settings, data_bytes: record.data_bytes };
    let checked =
        core.buckets.fetch_state(bucket, offer, trust, space::check_fits(core, record.data_bytes)).await?;
    Ok(Fetched { lease, version, record, outline, checked, trust })
}

/// Returns the new epoch, unless another write came first.
async fn take_lease(
    core: &Core,
    bucket: &Bucket,
    id: &VmId,
    old: &Lease,
    version: &Version,
) -> Result<Option<u64>> {
    let new = Lease {
        holder: core.buckets.holder()?,
        epoch: old.epoch + 1,
        released: false,
        deleted: false,
        ..old.clone()
    };
    Ok(core
        .buckets
        .promptly(async { Ok(bucket.write_lease(id, &new, Some(version)).await?) })
        .await?
        .then_some(new.epoch))
}

/// Takes the lease and puts the fetched state in place. Returns notices, or `None` if the lease has changed.
///
/// After a crash past the write, the lease names this daemon and an epoch that no copy here has, so
/// the next start fetches the state again.
async fn install(core: Arc<Core>, bucket: Bucket, id: VmId, fetched: Fetched) -> Result<Option<Vec<String>>> {
    let Fetched { lease, version, record, outline, checked, trust } = fetched;
    let is_here = core.database.vm(id.as_str())?.is_some();
    // A new instance id tells the guest that another copy of it may have got further.
    let folder = format!("{id}.{:08x}", u32::from_le_bytes(random()?));
    let blank = VmRecord { folder, ..VmRecord::new(id.clone(), None, checked.settings.clone()) };
    let mut lock = if is_here {
        VmLock::acquire(&core, id.as_str()).await?
    } else {
        VmLock::for_new_vm(&core, blank.clone()).await
    };
    put_to_sleep(&mut lock, Some(SuspendCause::TakenOver)).await?;
    let _lease_lock = core.buckets.lock_lease(&id).await;
    let Some(epoch) = take_lease(&core, &bucket, &id, &lease, &version).await? else { return Ok(None) };

    let mut notices = checked.notices.clone();
    let created_at = humantime::parse_rfc3339(&record.created_at).map(humantime::format_rfc3339_seconds);
    let mut new = VmRecord {
        state: lifecycle::at_rest(checked.has_memory),
        created_at: created_at.map_or_else(|_| now(), |time| time.to_string()),
        parent_id: record.parent_id,
        alarms: Alarms { at_once: false, ..record.alarms },
        ..blank
    };
    let placed = async {
        // So that a copy which is only half in place never starts.
        core.database.bar_lease(&id, &bucket.location().to_string(), epoch)?;
        if is_here {
            if trust == Trust::Untrusted {
                // These were set on this host, so they are not taken from an untrusted bucket.
                let Settings { policy, secrets, .. } = lock.vm.settings.clone();
                new.settings.policy = policy;
                new.settings.secrets = secrets;
                notices = Vec::new();
            }
            notices
                .push(format!("the copy that was here is now the snapshot {}", keep_old_copy(&lock).await?));
            replace(&mut lock, new, checked).await?;
        } else {
            let name = lease.name.clone().filter(|name| matches!(core.database.vm(name.as_str()), Ok(None)));
            if let Some(name) = lease.name.as_ref().filter(|_| name.is_none()) {
                notices.push(format!("dropped its name, since a VM here is already named {name}"));
            }
            lock.vm = VmRecord { name, ..new };
            add(&lock, checked).await?;
        }
        if let Some(mut budget) = record.budget {
            if trust == Trust::Untrusted {
                // An untrusted record could name a budget of this host, and use it up.
                budget.id = id.clone();
            }
            core.budgets.import(&id, &budget)?;
        }
        core.database.replace_signals(&id, &record.signals)?;
        core.buckets.remember_layers(&bucket, &id, &outline)?;
        let opened = open_ports(&lock, &record.ports, trust, &mut notices).await;
        lock.vm.ports.extend(opened.iter().map(|port| port.published));
        let how =
            if lease.released || lease.holder.id == core.buckets.holder()?.id { "" } else { " by force" };
        let at = lease.saved.as_ref().map_or("", |saved| &saved.at);
        notices.insert(0, format!("taken over{how} from {}, as it was at {at}", shown(&lease.holder)));
        core.journal.record(&[lock.event(EventKind::Moved, Some(&notices.join("; ")))], || {
            core.database.hold_lease(&id, &bucket.location().to_string(), epoch)?;
            lock.save()
        })?;
        core.ports.keep(&id, opened);
        Ok(())
    };
    if let Err(error) = placed.await {
        // It has not run here, so the lease can be as free as it was.
        if let Ok(Some((taken, version))) = bucket.lease(&id).await
            && taken.epoch == epoch
        {
            let _ =
                bucket.write_lease(&id, &Lease { released: lease.released, ..taken }, Some(&version)).await;
        }
        return Err(error);
    }
    core.stored_more.notify_one();
    core.database.sync().await?;
    triggers::after_suspend(&lock).await;
    Ok(Some(notices))
}

/// Keeps the copy that is here as a snapshot. After a take-over by force, it may hold work that is nowhere
/// else.
async fn keep_old_copy(lock: &VmLock) -> Result<SnapshotId> {
    let mut record = SnapshotRecord::new(SnapshotId::from_random(random()?), &lock.vm);
    record.settings.labels.insert(SUPERSEDED_LABEL.to_owned(), lock.vm.id.to_string());
    Ok(save::store(lock, record).await?.id)
}

async fn replace(lock: &mut VmLock, new: VmRecord, checked: Checked) -> Result<()> {
    let core = lock.core.clone();
    let VmRecord { folder, state, settings, alarms, .. } = new;
    let new = VmRecord {
        folder,
        state,
        settings,
        alarms,
        last_exit: None,
        interrupted: false,
        used_at: unix_millis(),
        ..lock.vm.clone()
    };
    core.database.add_garbage(&new.folder)?;
    let moved = async {
        core.database.sync().await?;
        let dir = core.home.vm_paths(&new.folder).dir;
        blocking(move || checked.move_to(&dir)).await?;
        core.database.move_vm(&new, &lock.vm.folder)
    };
    if let Err(error) = moved.await {
        clear_garbage(&core, &new.folder, None, Gone::Killed).await;
        return Err(error);
    }
    let old = std::mem::replace(&mut lock.vm, new);
    // The old folder must outlast every record that names it.
    core.database.sync().await?;
    clear_garbage(&core, &old.folder, None, Gone::Killed).await;
    Ok(())
}

async fn add(lock: &VmLock, checked: Checked) -> Result<()> {
    let database = &lock.core.database;
    let vms = from_ref(&lock.vm);
    let dir = lock.dir();
    database.add_vms(vms)?;
    let added = async {
        database.sync().await?;
        blocking(move || checked.move_to(&dir)).await?;
        database.finish_vms(vms)
    };
    let added = added.await;
    if added.is_err() {
        database.abandon_vms(vms).unwrap_or_else(|error| warn!("{error}"));
        clear_garbage(&lock.core, &lock.vm.folder, None, Gone::Killed).await;
    }
    added
}

/// Opens the ports that the VM does not have here yet, each on its old host port if that is free. An
/// untrusted record chooses neither the address nor the port.
async fn open_ports(
    lock: &VmLock,
    theirs: &[Published],
    trust: Trust,
    notices: &mut Vec<String>,
) -> Vec<OpenPort> {
    let mut opened: Vec<OpenPort> = Vec::new();
    for port in theirs {
        let mut have = lock.vm.ports.iter().chain(opened.iter().map(|held| &held.published));
        if have.any(|have| have.port == port.port) {
            continue;
        }
        let any = Publish { port: port.port, host_port: None, host_address: None };
        let same = Publish { host_port: Some(port.host_port), ..port.for_fork() };
        let first = if trust == Trust::Trusted { same } else { any };
        let mut held = ports::open(&lock.core, &lock.vm.id, &[first]).await;
        if held.is_err() {
            held = ports::open(&lock.core, &lock.vm.id, &[any]).await;
        }
        match held {
            Ok(held) => opened.extend(held),
            Err(error) => notices.push(format!("its port {} is not published: {error}", port.port)),
        }
    }
    opened
}
