//! Saving a VM in the daemon's bucket, and giving up its lease.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::blocking;
use ramet_base::clock::rfc3339;
use ramet_base::error::{Context, Error, Result};
use ramet_bucket::{Push, Saved};
use ramet_protocol::api::{Code, PushVm, Pushed, SnapshotId, VmId, VmState};
use ramet_snapshot::Folder;
use ramet_store::leases::LeaseState;
use ramet_store::replicas::ReplicaRequest;
use ramet_store::{Settings, SuspendCause, VmRecord};
use ramet_transfer::Outgoing;
use ramet_transfer::bucket::{News, PortableVm};

use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::storage::export;
use crate::vm_lock::VmLock;

#[derive(Clone, Debug, Default)]
pub(super) struct SaveOptions {
    /// The snapshot to send in place of the VM, if that is running.
    pub snapshot: Option<SnapshotId>,
    pub hand_over: bool,
    /// Whether `vm push` asks for it, and not replication.
    pub is_push: bool,
    pub resend: bool,
}

/// `vm push`. The VM is suspended only once the bucket has answered.
pub async fn push(core: &Arc<Core>, vm: &str, request: PushVm) -> Result<Pushed> {
    let vm = core.database.require_vm(vm)?;
    let core = core.clone();
    let what = format!("cannot push {}", vm.label());
    let id = vm.id;
    let pushed = async move {
        core.buckets
            .promptly(async { Ok(core.buckets.own_bucket().await?.check_conditions().await?) })
            .await?;
        let target = id.clone();
        let rested = core.spawn(|core| async move {
            let mut lock = VmLock::acquire(&core, target.as_str()).await?;
            lock.wait_for_wake_requests().await;
            put_to_sleep(&mut lock, Some(SuspendCause::Pushed)).await
        });
        rested.await?;
        let saved = save(
            &core,
            &id,
            SaveOptions { snapshot: None, hand_over: true, is_push: true, resend: request.resend },
        )
        .await;
        let is_released = core.database.mark_pushed(&id)?;
        core.database.sync().await?;
        match saved {
            Ok(_) if !is_released => {
                Err(Error::new(Code::WrongState, "it was woken meanwhile, so its lease stays here"))
            }
            Err(error) if is_released => {
                core.buckets.queue.add(id.as_str(), ReplicaRequest::default());
                Err(error)
            }
            saved => saved,
        }
    };
    // In a task of its own, so that it finishes even if its client leaves.
    tokio::spawn(pushed).await.map_err(Error::internal)?.context(what)
}

/// Brings the bucket up to date with a VM. It holds the VM's lock only while it opens its layers.
pub(super) async fn save(core: &Arc<Core>, id: &VmId, options: SaveOptions) -> Result<Pushed> {
    let bucket = core.buckets.own_bucket().await?;
    // Without this, an older state could overtake a newer one.
    let _push_lock = core.locks.pushes.exclusive(id).await;
    let lock = VmLock::acquire(core, id.as_str()).await?;
    let vm = lock.vm.clone();
    let seen = core.buckets.enrol_lease(&bucket, id)?;
    let dir = lock.dir();
    // The disk of a VM that has crashed is worth less than its last checkpoint.
    let is_leaving = options.hand_over || seen.standing == LeaseState::Released;
    let is_at_rest = vm.state != VmState::Running && (is_leaving || !vm.interrupted);
    let capture =
        if is_at_rest { Some(blocking(move || Ok(Folder::open(&dir)?.load()?)).await?) } else { None };
    drop(lock);

    let seen = core.buckets.promptly(core.buckets.confirm_lease(&bucket, id, seen)).await?;
    let found = match (capture, &options.snapshot) {
        (Some(capture), _) => {
            let content = blocking(move || Outgoing::of(&capture));
            let at = rfc3339(Duration::from_millis(vm.used_at));
            Some((content.await?, at, vm.settings.clone()))
        }
        (None, Some(snapshot)) if seen.standing == LeaseState::Held => {
            match export::open(core, snapshot.as_str()).await {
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
        let push = Push::begin(&bucket, options.resend).await?;
        let state = core.buckets.send_state(&push, id, &content).await?;
        let VmRecord { created_at, parent_id, ports, alarms, .. } = vm.clone();
        let data_bytes = content.data_bytes;
        let budget = core.budgets.statement(id)?;
        let signals = core.database.untaken_signals(id)?;
        let record =
            PortableVm { settings, created_at, parent_id, ports, alarms, data_bytes, budget, signals };
        let saved = Saved { state, at, record: serde_json::to_string(&record).map_err(Error::internal)? };
        let news =
            News { saved: Some(saved), is_at_rest, hand_over: options.hand_over, is_push: options.is_push };
        core.buckets.promptly(core.buckets.publish_lease(push.bucket(), &vm, &seen, news)).await?;
        pushed = push.end().await;
    } else {
        core.buckets.promptly(core.buckets.publish_lease(&bucket, &vm, &seen, News::default())).await?;
    }
    let url = bucket.location().to_string();
    let encrypted = bucket.is_encrypted();
    Ok(Pushed {
        id: id.to_string(),
        url,
        sent_bytes: pushed.sent_bytes,
        skipped_bytes: pushed.skipped_bytes,
        encrypted,
    })
}
