//! Saving a VM in the daemon's bucket, and giving up its lease.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ramet_bucket::{Bucket, Lease, Push, Saved};
use ramet_protocol::api::{Code, EventDetails, EventKind, PushVm, Pushed, SnapshotId, VmId, VmState};
use ramet_snapshot::{Folder, Outline};
use serde::{Deserialize, Serialize};

use super::lease::{TRIES, contested, elsewhere, read_own};
use super::{promptly, replicate, state};
use crate::budgets::Statement;
use crate::database::leases::{LeaseRecord, Standing};
use crate::database::replicas::Wish;
use crate::database::{Kind, Settings, VmRecord};
use crate::error::{Context, Error, Result};
use crate::life::Alarms;
use crate::ports::Published;
use crate::transfer::Outgoing;
use crate::verbs::power;
use crate::{Daemon, blocking};

/// What a VM's record says that another host can use. A reader skips fields that it does not know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Portable {
    pub settings: Settings,
    pub created_at: String,
    pub parent_id: Option<VmId>,
    pub ports: Vec<Published>,
    pub alarms: Alarms,
    pub data_bytes: u64,
    pub budget: Option<Statement>,
    /// The name and the data of each that no wait has taken.
    pub signals: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Save {
    /// What stands for the VM if it is running.
    pub snapshot: Option<SnapshotId>,
    pub hand_over: bool,
    /// Whether `vm push` asks for it, and not replication.
    pub is_push: bool,
    pub resend: bool,
}

/// `vm push`. The VM is suspended only once the bucket has answered.
pub async fn push(daemon: &Arc<Daemon>, vm: &str, request: PushVm) -> Result<Pushed> {
    let vm = daemon.vm(vm)?;
    let (daemon, what, id) = (daemon.clone(), format!("cannot push {}", vm.label()), vm.id);
    let pushed = async move {
        promptly(&daemon, async { Ok(daemon.own_bucket().await?.check_conditions().await?) }).await?;
        let target = id.clone();
        let rested = daemon.carry_out(|daemon| async move {
            let mut turn = daemon.turn(target.as_str()).await?;
            turn.wait_for_wishes().await;
            power::put_to_sleep(&mut turn, Some("it is being pushed")).await
        });
        rested.await?;
        let saved = save(
            &daemon,
            &id,
            Save { snapshot: None, hand_over: true, is_push: true, resend: request.resend },
        )
        .await;
        let is_released = daemon.database.mark_pushed(&id)?;
        daemon.database.sync().await?;
        match saved {
            Ok(_) if !is_released => {
                Err(Error::new(Code::WrongState, "it was woken meanwhile, so its lease stays here"))
            }
            Err(error) if is_released => {
                replicate::queue(&daemon, id.as_str(), Wish::default());
                Err(error)
            }
            saved => saved,
        }
    };
    // It goes on if its client does not.
    tokio::spawn(pushed).await.map_err(Error::internal)?.context(what)
}

/// Brings the bucket up to date with a VM. It holds the VM's turn only while it opens its layers.
pub(super) async fn save(daemon: &Arc<Daemon>, id: &VmId, wish: Save) -> Result<Pushed> {
    let bucket = daemon.own_bucket().await?;
    // Or an older state could overtake a newer one.
    let _only_save = daemon.queues.alone(&format!("save {id}")).await;
    let turn = daemon.turn(id.as_str()).await?;
    let (vm, seen, dir) = (turn.vm.clone(), enrol(daemon, &bucket, id)?, turn.dir());
    // The disk of a VM that has crashed is worth less than its last checkpoint.
    let is_leaving = wish.hand_over || seen.standing == Standing::Released;
    let is_at_rest = vm.state != VmState::Running && (is_leaving || !vm.interrupted);
    let capture =
        if is_at_rest { Some(blocking(move || Ok(Folder::open(&dir)?.load()?)).await?) } else { None };
    drop(turn);

    let seen = promptly(daemon, confirm(daemon, &bucket, id, seen)).await?;
    let found = match (capture, &wish.snapshot) {
        (Some(capture), _) => {
            let content = blocking(move || {
                let layers: Vec<_> = capture.layers().cloned().collect();
                let data_bytes = layers.iter().map(|layer| layer.data_bytes()).sum::<Result<_, _>>()?;
                Ok(Outgoing { outline: Outline::of(&capture)?, layers, data_bytes })
            });
            let at =
                humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(vm.used_at));
            Some((content.await?, at.to_string(), vm.settings.clone()))
        }
        (None, Some(snapshot)) if seen.standing == Standing::Held => {
            match Outgoing::snapshot(daemon, snapshot.as_str()).await {
                Err(error) if matches!(error.code, Code::SnapshotNotFound | Code::Evicted) => None,
                opened => opened.map(|(taken, content)| {
                    let Settings { cpus, memory_bytes, disk_bytes, .. } = taken.settings;
                    Some((
                        content,
                        taken.created_at,
                        Settings { cpus, memory_bytes, disk_bytes, ..vm.settings.clone() },
                    ))
                })?,
            }
        }
        (None, _) => None,
    };
    let mut pushed = ramet_bucket::Pushed::default();
    if let Some((content, at, settings)) = found {
        let push = Push::begin(&bucket, wish.resend).await?;
        let state = state::send(daemon, &push, id, &content).await?;
        let VmRecord { created_at, parent_id, ports, alarms, .. } = vm.clone();
        let (data_bytes, budget) = (content.data_bytes, daemon.budget_statement(id)?);
        let signals = daemon.database.untaken_signals(id)?;
        let record = Portable { settings, created_at, parent_id, ports, alarms, data_bytes, budget, signals };
        let saved = Saved { state, at, record: serde_json::to_string(&record).map_err(Error::internal)? };
        let news = News { saved: Some(saved), is_at_rest, hand_over: wish.hand_over, is_push: wish.is_push };
        promptly(daemon, publish(daemon, push.bucket(), &vm, &seen, news)).await?;
        pushed = push.end().await;
    } else {
        promptly(daemon, publish(daemon, &bucket, &vm, &seen, News::default())).await?;
    }
    let (url, encrypted) = (bucket.location().to_string(), bucket.is_encrypted());
    Ok(Pushed {
        id: id.to_string(),
        url,
        sent_bytes: pushed.sent_bytes,
        skipped_bytes: pushed.skipped_bytes,
        encrypted,
    })
}

/// The VM's lease as it is recorded here, which is begun if need be. The caller has the VM's turn.
fn enrol(daemon: &Daemon, bucket: &Bucket, id: &VmId) -> Result<LeaseRecord> {
    match daemon.database.lease(id)? {
        Some(record) if daemon.is_in_own_bucket(&record) => return Ok(record),
        Some(record) if record.standing != Standing::Held => return Err(elsewhere(id, &record)),
        _ => daemon.database.hold_lease(id, &bucket.location().to_string(), 0)?,
    }
    daemon.database.lease(id)?.ok_or_else(|| Error::internal("its lease was not recorded"))
}

/// So that no stale copy is sent. A VM that was rebuilt under an id that this daemon was the last to
/// hold goes on with that lease.
async fn confirm(daemon: &Daemon, bucket: &Bucket, id: &VmId, mut seen: LeaseRecord) -> Result<LeaseRecord> {
    if (seen.epoch, seen.standing) == (0, Standing::Held)
        && let Some((lease, _)) = bucket.lease(id).await?
        && lease.epoch != 0
        && lease.holder.id == daemon.holder()?.id
    {
        daemon.database.carry_on_lease(id, lease.epoch)?;
        seen.epoch = lease.epoch;
    }
    read_own(daemon, bucket, id, &seen).await.map(|_| seen)
}

#[derive(Default)]
struct News {
    saved: Option<Saved>,
    /// Whether `saved` is the VM itself, and not a snapshot of it.
    is_at_rest: bool,
    hand_over: bool,
    is_push: bool,
}

async fn publish(
    daemon: &Daemon,
    bucket: &Bucket,
    vm: &VmRecord,
    seen: &LeaseRecord,
    news: News,
) -> Result<()> {
    let (database, _right) = (&daemon.database, daemon.right_to_lease(&vm.id).await);
    for _ in 0..TRIES {
        // It may have been deleted, or replaced by a take-over.
        let Some(record) = database.lease(&vm.id)?.filter(|record| record.epoch == seen.epoch) else {
            return Ok(());
        };
        let (old, version) = read_own(daemon, bucket, &vm.id, &record).await?;
        let released = record.standing == Standing::Released
            || (news.is_at_rest && news.hand_over && database.release_lease(&vm.id, seen, news.is_push)?);
        if released {
            database.sync().await?;
        }
        let is_newer = |new: &Saved| news.is_at_rest || old.saved.as_ref().is_none_or(|old| old.at <= new.at);
        let saved = news.saved.clone().filter(is_newer).or(old.saved.clone());
        // Only the VM's present state may be offered.
        let released = released && (news.is_at_rest || old.released);
        let new = Lease { released, deleted: false, name: vm.name.clone(), saved, ..old.clone() };
        if (version.is_some() && new == old) || bucket.write_lease(&vm.id, &new, version.as_ref()).await? {
            let is_news = released && !(old.released && record.is_offered);
            return if is_news { note_offer(daemon, &vm.id, &record) } else { Ok(()) };
        }
    }
    Err(contested())
}

/// Records that the bucket offers the VM to other daemons.
fn note_offer(daemon: &Daemon, vm: &VmId, record: &LeaseRecord) -> Result<()> {
    let message = format!("it is in {}, and any daemon there may take it over", record.bucket);
    let event = daemon.event(EventKind::Moved, vm.as_str(), Some(&message), EventDetails::default());
    daemon.record(&[event], || daemon.database.mark_offered(vm))
}

/// For a VM that is no longer here. It leaves the bucket if it was deleted, unless it was pushed there
/// or another daemon has taken it.
pub(super) async fn forget(daemon: &Daemon, id: &VmId) -> Result<()> {
    let _right = daemon.right_to_lease(id).await;
    let (Some(record), None) = (daemon.database.lease(id)?, daemon.database.vm(id.as_str())?) else {
        return Ok(());
    };
    let stone = daemon.database.tombstone(Kind::Vm, id.as_str())?;
    let (was_evicted, is_rebuilt) =
        stone.map_or((false, false), |stone| (stone.eviction.is_some(), stone.record.is_some()));
    if record.standing != Standing::Held && is_rebuilt {
        // What is rebuilt under its id needs the lease too.
        return Ok(());
    }
    if record.standing != Standing::Lost
        && !record.is_pushed
        && !was_evicted
        && daemon.is_in_own_bucket(&record)
    {
        let bucket = daemon.own_bucket().await?;
        match promptly(daemon, read_own(daemon, &bucket, id, &record)).await {
            Ok((lease, Some(version))) => {
                let gone = Lease { deleted: true, saved: None, ..lease };
                if !promptly(daemon, async { Ok(bucket.write_lease(id, &gone, Some(&version)).await?) })
                    .await?
                {
                    return Err(contested());
                }
                if gone.epoch == 0 {
                    // No other host ever had a copy that could come back to life.
                    promptly(daemon, async { Ok(bucket.delete_lease(id).await?) }).await?;
                }
            }
            Err(error) if error.code != Code::WrongState => return Err(error),
            _ => {}
        }
    }
    daemon.database.forget_lease(id, &record)
}
