//! Taking a VM over from the bucket, under its own id.
//!
//! Its state is fetched and checked first, and the lease is taken last, on the condition that it is
//! still as it was read. So a pull that fails or loses a race has changed nothing.

use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_bucket::{Bucket, Lease, Saved, Version};
use ramet_protocol::api::{BucketAccess, Code, EventKind, Publish, PullVm, SnapshotId, Vm, VmId};
use ramet_snapshot::Outline;

use super::lease::{self, TRIES, contested, elsewhere, is_own, lose, shown, unconfirmed};
use super::state::{self, Offer};
use super::vms::Portable;
use super::{promptly, replicate};
use crate::database::leases::Standing;
use crate::database::replicas::Wish;
use crate::database::{Kind, Settings, SnapshotRecord, VmRecord, now, unix_millis};
use crate::error::{Context, Error, Result};
use crate::guest::Gone;
use crate::life::Alarms;
use crate::ports::{self, Held, Published};
use crate::transfer::{Checked, Trust};
use crate::turn::Turn;
use crate::verbs::delete::clear_scrap;
use crate::verbs::{power, snapshot};
use crate::{Daemon, blocking, lifecycle, log, random};

/// Marks the snapshot of a copy that a take-over replaced. Its value is the VM's id.
const SUPERSEDED_LABEL: &str = "ramet/superseded";

/// A state that is here and whole, and the lease that offered it.
struct Fetched {
    lease: Lease,
    version: Version,
    record: Portable,
    outline: Outline,
    checked: Checked,
    trust: Trust,
}

/// `vm pull`: the VM is then here, at rest or as it was, and this daemon holds its lease.
pub async fn pull(daemon: &Arc<Daemon>, vm: &str, request: PullVm) -> Result<Vm> {
    let id = match daemon.vm(vm) {
        Err(error) if daemon.config.bucket.url.is_none() => return Err(error),
        Err(error) => vm
            .parse()
            .map_err(|_| Error::new(error.code, format!("{error}; a VM in the bucket goes by its id")))?,
        Ok(here) => here.id,
    };
    let pulled = async {
        let notices = bring(daemon, &id, request.force).await?;
        let target = id.clone();
        let claimed = daemon.carry_out(|daemon| async move {
            let turn = daemon.turn(target.as_str()).await?;
            lease::claim(&daemon, &turn.vm).await.map(|()| turn.describe())
        });
        Ok::<_, Error>(Vm { notices, ..claimed.await? })
    };
    pulled.await.context(format!("cannot pull {vm}"))
}

/// Before a start that names a VM. One that is in no bucket either is left for the caller to miss.
/// Returns notices for the user.
pub async fn bring_if_away(daemon: &Arc<Daemon>, vm: &str) -> Result<Vec<String>> {
    let database = &daemon.database;
    let id = match database.vm(vm)? {
        Some(here) => {
            database.lease(&here.id)?.filter(|lease| lease.standing != Standing::Held).map(|_| here.id)
        }
        None if daemon.config.bucket.url.is_none() => None,
        None => match (vm.parse::<VmId>(), database.tombstone(Kind::Vm, vm)?) {
            (_, Some(stone)) if stone.record.is_some() => None,
            // Its deletion has yet to reach the bucket.
            (Ok(id), Some(stone)) if stone.eviction.is_none() && is_held(daemon, &id)? => None,
            (id, _) => id.ok(),
        },
    };
    let Some(id) = id else { return Ok(Vec::new()) };
    bring(daemon, &id, false).await.context(format!("cannot start {vm}"))
}

fn is_held(daemon: &Daemon, id: &VmId) -> Result<bool> {
    Ok(daemon.database.lease(id)?.is_some_and(|lease| lease.standing == Standing::Held))
}

/// Makes the copy here the latest, if there is any. Returns notices for the user.
async fn bring(daemon: &Arc<Daemon>, id: &VmId, force: bool) -> Result<Vec<String>> {
    let database = &daemon.database;
    let _only_pull = daemon.queues.alone(&format!("pull {id}")).await;
    let mut forced_epoch = None;
    for _ in 0..TRIES {
        let (is_here, record) = (database.vm(id.as_str())?.is_some(), database.lease(id)?);
        let record = record.filter(|_| is_here);
        match &record {
            Some(record) if daemon.is_in_own_bucket(record) => {}
            Some(record) if force || record.standing == Standing::Held => {
                return database.forget_lease(id, record).map(|()| Vec::new());
            }
            Some(record) => return Err(elsewhere(id, record)),
            None if is_here && daemon.config.bucket.url.is_none() => return Ok(Vec::new()),
            None => {}
        }
        let read = promptly(daemon, async { Ok(daemon.own_bucket().await?.lease(id).await?) }).await;
        let found = match (read, &record) {
            (Err(_), Some(record)) if force && record.standing == Standing::Held => return Ok(Vec::new()),
            (Err(error), Some(record)) if force => {
                database.hold_lease(id, &record.bucket, record.epoch)?;
                replicate::queue(daemon, id.as_str(), Wish { hand_over: Some(false), ..Wish::default() });
                return Ok(vec![format!(
                    "it has no lease yet, as {error}; it is suspended if another daemon turns out to have it"
                )]);
            }
            (Err(error), Some(record)) if record.standing != Standing::Held => {
                return Err(unconfirmed(daemon, id, error));
            }
            (read, _) => read?,
        };
        let (bucket, holder) = (daemon.own_bucket().await?, daemon.holder()?);
        let Some((lease, version)) = found else {
            record
                .iter()
                .filter(|_| force)
                .try_for_each(|record| database.hold_lease(id, &record.bucket, record.epoch))?;
            return Ok(Vec::new());
        };
        match &record {
            Some(record) if is_own(&holder, record, &lease) => return Ok(Vec::new()),
            Some(record) => lose(daemon, id, record, &lease)?,
            None => {}
        }
        // Force is against the holder that the operator gave up on, and not whoever wins a race.
        let force = force && *forced_epoch.get_or_insert(lease.epoch) == lease.epoch;
        let is_free = lease.released || lease.holder.id == holder.id;
        let taken = match lease.saved.clone() {
            Some(_) if !is_free && !force => return Err(held(id, &lease)),
            Some(saved) => {
                let fetched = fetch(daemon, &bucket, id, &saved, lease, version).await?;
                daemon.carry_out(|daemon| install(daemon, bucket, id.clone(), fetched)).await?
            }
            None if is_here && force => {
                let _right = daemon.right_to_lease(id).await;
                let Some(epoch) = take_lease(daemon, &bucket, id, &lease, &version).await? else { continue };
                let notice = "the bucket has no state of it, so the copy that was here goes on";
                let message = format!("taken over by force from {}; {notice}", shown(&lease.holder));
                let event = daemon.event(EventKind::Moved, id.as_str(), Some(&message), Default::default());
                daemon.record(&[event], || database.hold_lease(id, &bucket.location().to_string(), epoch))?;
                Some(vec![notice.to_owned()])
            }
            // Its start says why not.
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
    daemon: &Daemon,
    bucket: &Bucket,
    id: &VmId,
    saved: &Saved,
    lease: Lease,
    version: Version,
) -> Result<Fetched> {
    let record: Portable = serde_json::from_str(&saved.record).map_err(|error| {
        Error::new(Code::Damaged, format!("its settings in the bucket are not valid: {error}"))
    })?;
    ports::check_count(record.ports.len())?;
    record.signals.iter().try_for_each(|(name, data)| crate::calls::signals::check(name, data))?;
    let (outline, trust) =
        (bucket.outline(saved.state).await?, daemon.trust_in(bucket, &BucketAccess::default()));
    let offer =
        Offer { vm: id, outline: &outline, settings: &record.settings, data_bytes: record.data_bytes };
    let checked = state::fetch(daemon, bucket, offer, trust).await?;
    Ok(Fetched { lease, version, record, outline, checked, trust })
}

/// Returns the new epoch, unless another write came first.
async fn take_lease(
    daemon: &Daemon,
    bucket: &Bucket,
    id: &VmId,
    old: &Lease,
    version: &Version,
) -> Result<Option<u64>> {
    let new = Lease {
        holder: daemon.holder()?,
        epoch: old.epoch + 1,
        released: false,
        deleted: false,
        ..old.clone()
    };
    Ok(promptly(daemon, async { Ok(bucket.write_lease(id, &new, Some(version)).await?) })
        .await?
        .then_some(new.epoch))
}

/// Nothing if the lease has changed. Boxed because it opens ports, whose connections wake VMs.
///
/// After a crash past the write, the lease names this daemon and an epoch that no copy here has, so
/// the next start fetches the state again.
fn install(
    daemon: Arc<Daemon>,
    bucket: Bucket,
    id: VmId,
    fetched: Fetched,
) -> BoxFuture<'static, Result<Option<Vec<String>>>> {
    Box::pin(async move {
        let Fetched { lease, version, record, outline, checked, trust } = fetched;
        let is_here = daemon.database.vm(id.as_str())?.is_some();
        // A new instance id tells the guest that another copy of it may have got further.
        let folder = format!("{id}.{:08x}", u32::from_le_bytes(random()?));
        let blank = VmRecord { folder, ..VmRecord::new(id.clone(), None, checked.settings.clone()) };
        let mut turn =
            if is_here { daemon.turn(id.as_str()).await? } else { daemon.first_turn(blank.clone()).await };
        power::put_to_sleep(&mut turn, Some(super::watch::TAKEN)).await?;
        let _right = daemon.right_to_lease(&id).await;
        let Some(epoch) = take_lease(&daemon, &bucket, &id, &lease, &version).await? else { return Ok(None) };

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
            daemon.database.bar_lease(&id, &bucket.location().to_string(), epoch)?;
            if is_here {
                if trust == Trust::Untrusted {
                    // These were set on this host, and need no stranger's word.
                    let Settings { policy, secrets, .. } = turn.vm.settings.clone();
                    (new.settings.policy, new.settings.secrets, notices) = (policy, secrets, Vec::new());
                }
                notices.push(format!(
                    "the copy that was here is now the snapshot {}",
                    keep_old_copy(&turn).await?
                ));
                replace(&mut turn, new, checked).await?;
            } else {
                let name =
                    lease.name.clone().filter(|name| matches!(daemon.database.vm(name.as_str()), Ok(None)));
                if let Some(name) = lease.name.as_ref().filter(|_| name.is_none()) {
                    notices.push(format!("dropped its name, since a VM here is already named {name}"));
                }
                turn.vm = VmRecord { name, ..new };
                add(&turn, checked).await?;
            }
            if let Some(mut budget) = record.budget {
                if trust == Trust::Untrusted {
                    // A stranger could name a budget of this host, and use it up.
                    budget.id = id.clone();
                }
                crate::budgets::take_in(&daemon, &id, &budget)?;
            }
            daemon.database.replace_signals(&id, &record.signals)?;
            state::remember(&daemon, &bucket, &id, &outline)?;
            let opened = open_ports(&turn, &record.ports, trust, &mut notices).await;
            turn.vm.ports.extend(opened.iter().map(|port| port.published));
            let how = if lease.released || lease.holder.id == daemon.holder()?.id { "" } else { " by force" };
            let at = lease.saved.as_ref().map_or("", |saved| &saved.at);
            notices.insert(0, format!("taken over{how} from {}, as it was at {at}", shown(&lease.holder)));
            daemon.record(&[turn.event(EventKind::Moved, Some(&notices.join("; ")))], || {
                daemon.database.hold_lease(&id, &bucket.location().to_string(), epoch)?;
                turn.save()
            })?;
            daemon.ports.keep(&id, opened);
            Ok(())
        };
        if let Err(error) = placed.await {
            // It has not run here, so the lease can be as free as it was.
            if let Ok(Some((taken, version))) = bucket.lease(&id).await
                && taken.epoch == epoch
            {
                let _ = bucket
                    .write_lease(&id, &Lease { released: lease.released, ..taken }, Some(&version))
                    .await;
            }
            return Err(error);
        }
        daemon.stored_more.notify_one();
        daemon.database.sync().await?;
        crate::durable::triggers::after_suspend(&turn).await;
        Ok(Some(notices))
    })
}

/// After a take-over by force it may hold work that is nowhere else.
async fn keep_old_copy(turn: &Turn) -> Result<SnapshotId> {
    let mut record = SnapshotRecord::new(SnapshotId::from_random(random()?), &turn.vm);
    record.settings.labels.insert(SUPERSEDED_LABEL.to_owned(), turn.vm.id.to_string());
    Ok(snapshot::store(turn, record).await?.id)
}

async fn replace(turn: &mut Turn, new: VmRecord, checked: Checked) -> Result<()> {
    let daemon = turn.daemon.clone();
    let VmRecord { folder, state, settings, alarms, .. } = new;
    let new = VmRecord {
        folder,
        state,
        settings,
        alarms,
        last_exit: None,
        interrupted: false,
        used_at: unix_millis(),
        ..turn.vm.clone()
    };
    daemon.database.add_scrap(&new.folder)?;
    let moved = async {
        daemon.database.sync().await?;
        let dir = daemon.home.place(&new.folder).dir;
        blocking(move || checked.move_to(&dir)).await?;
        daemon.database.move_vm(&new, &turn.vm.folder)
    };
    if let Err(error) = moved.await {
        clear_scrap(&daemon, &new.folder, None, Gone::Killed).await;
        return Err(error);
    }
    let old = std::mem::replace(&mut turn.vm, new);
    // The old folder must outlast every record that names it.
    daemon.database.sync().await?;
    clear_scrap(&daemon, &old.folder, None, Gone::Killed).await;
    Ok(())
}

async fn add(turn: &Turn, checked: Checked) -> Result<()> {
    let (database, vms, dir) = (&turn.daemon.database, from_ref(&turn.vm), turn.dir());
    database.add_vms(vms)?;
    let added = async {
        database.sync().await?;
        blocking(move || checked.move_to(&dir)).await?;
        database.finish_vms(vms)
    };
    let added = added.await;
    if added.is_err() {
        database.abandon_vms(vms).unwrap_or_else(log);
        clear_scrap(&turn.daemon, &turn.vm.folder, None, Gone::Killed).await;
    }
    added
}

/// Those that it has not here yet, each on its old host port if that is free. A stranger chooses
/// neither the address nor the port.
async fn open_ports(turn: &Turn, theirs: &[Published], trust: Trust, notices: &mut Vec<String>) -> Vec<Held> {
    let mut opened: Vec<Held> = Vec::new();
    for port in theirs {
        let mut have = turn.vm.ports.iter().chain(opened.iter().map(|held| &held.published));
        if have.any(|have| have.port == port.port) {
            continue;
        }
        let any = Publish { port: port.port, host_port: None, host_address: None };
        let same = Publish { host_port: Some(port.host_port), ..port.for_fork() };
        let first = if trust == Trust::Trusted { same } else { any };
        let mut held = ports::open(&turn.daemon, &turn.vm.id, &[first]).await;
        if held.is_err() {
            held = ports::open(&turn.daemon, &turn.vm.id, &[any]).await;
        }
        match held {
            Ok(held) => opened.extend(held),
            Err(error) => notices.push(format!("its port {} is not published: {error}", port.port)),
        }
    }
    opened
}
