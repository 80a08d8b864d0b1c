//! The rule by which a VM runs on one host only: its daemon's record of the lease must say `Held`.
//!
//! That record says `Released` before the bucket does, and `Held` only after the bucket does. So a
//! held lease can be trusted without asking, and none has a time limit. Only force breaks one.

use std::time::Duration;

use ramet_bucket::{Bucket, Holder, Lease, Version};
use ramet_protocol::api::{Code, EventKind, VmId};
use ramet_protocol::limits::LEASE_GLANCE_MILLIS;

use super::{promptly, replicate, silence};
use crate::database::Urgency;
use crate::database::leases::{LeaseRecord, Standing};
use crate::database::{VmRecord, replicas::Wish};
use crate::error::{Error, Result};
use crate::queue::Alone;
use crate::{Daemon, log};

/// Of a write that another comes before.
pub(super) const TRIES: usize = 4;

impl Daemon {
    pub(super) fn holder(&self) -> Result<Holder> {
        Ok(Holder {
            id: self.database.holder_id()?,
            name: self.config.bucket.host_name.clone().unwrap_or_default(),
        })
    }

    /// The sole right to write a VM's lease. Whoever has it waits for no turn.
    pub(super) async fn right_to_lease(&self, vm: &VmId) -> Alone {
        self.queues.alone(&format!("lease {vm}")).await
    }

    pub(super) fn is_in_own_bucket(&self, record: &LeaseRecord) -> bool {
        self.config.bucket.url.as_ref().is_some_and(|own| own.to_string() == record.bucket)
    }
}

/// Comes before every start of a VM's process. The caller has its turn.
pub async fn claim(daemon: &Daemon, vm: &VmRecord) -> Result<()> {
    let Some(record) = daemon.database.lease(&vm.id)? else { return Ok(()) };
    if record.standing == Standing::Held && daemon.process(&vm.id).is_none() {
        glance(daemon, &vm.id, &record).await?;
    }
    if daemon.database.start_under_lease(&vm.id)? {
        return Ok(());
    }
    if !daemon.is_in_own_bucket(&record) {
        return Err(elsewhere(&vm.id, &record));
    }
    let regained = promptly(daemon, regain(daemon, vm)).await;
    regained.map_err(|error| {
        if error.code != Code::BucketFailed {
            return error;
        }
        // The write may have happened, and would keep the VM from every other daemon.
        replicate::queue(daemon, vm.id.as_str(), Wish::default());
        unconfirmed(daemon, &vm.id, error)
    })
}

/// Catches a take-over by force, as when this host comes back from the dead. No answer is no obstacle.
async fn glance(daemon: &Daemon, vm: &VmId, record: &LeaseRecord) -> Result<()> {
    if daemon.buckets.is_failing() || !daemon.is_in_own_bucket(record) {
        return Ok(());
    }
    let patience = Duration::from_millis(LEASE_GLANCE_MILLIS) * daemon.slowness();
    let look = async { read_own(daemon, &daemon.own_bucket().await?, vm, record).await };
    match tokio::time::timeout(patience, look).await.unwrap_or_else(|_| Err(silence(patience))) {
        Err(error) if error.code == Code::WrongState => return Err(error),
        Err(error) => daemon.buckets.doubt(error),
        Ok(_) => {}
    }
    Ok(())
}

/// It always writes, even over a lease that looks held: a release may still be on its way.
async fn regain(daemon: &Daemon, vm: &VmRecord) -> Result<()> {
    let (bucket, _right) = (daemon.own_bucket().await?, daemon.right_to_lease(&vm.id).await);
    let Some(record) = daemon.database.lease(&vm.id)? else { return Ok(()) };
    for _ in 0..TRIES {
        let (lease, version) = read_own(daemon, &bucket, &vm.id, &record).await?;
        let lease = Lease { released: false, deleted: false, name: vm.name.clone(), ..lease };
        if bucket.write_lease(&vm.id, &lease, version.as_ref()).await? {
            return daemon.database.hold_lease(&vm.id, &record.bucket, record.epoch);
        }
    }
    Err(contested())
}

/// The lease, or a blank one if the bucket has none. If another daemon has had it since `record`
/// was written, that is recorded, and is the error `WrongState`.
pub(super) async fn read_own(
    daemon: &Daemon,
    bucket: &Bucket,
    vm: &VmId,
    record: &LeaseRecord,
) -> Result<(Lease, Option<Version>)> {
    let holder = daemon.holder()?;
    match bucket.lease(vm).await? {
        Some((lease, version)) if is_own(&holder, record, &lease) => {
            Ok((Lease { holder, ..lease }, Some(version)))
        }
        Some((lease, _)) => lose(daemon, vm, record, &lease).and(Err(moved(vm, &lease))),
        None if record.standing == Standing::Lost => Err(Error::new(
            Code::WrongState,
            format!(
                "another daemon took it over, and {} no longer has it; `ramet vm start --force {vm}` runs the old copy that is here",
                record.bucket
            ),
        )),
        None => Ok((
            Lease { holder, epoch: record.epoch, released: false, deleted: false, name: None, saved: None },
            None,
        )),
    }
}

pub(super) fn is_own(holder: &Holder, record: &LeaseRecord, lease: &Lease) -> bool {
    record.standing != Standing::Lost && (&lease.holder.id, lease.epoch) == (&holder.id, record.epoch)
}

pub(super) fn lose(daemon: &Daemon, vm: &VmId, record: &LeaseRecord, lease: &Lease) -> Result<()> {
    let message = format!("{} took it over", shown(&lease.holder));
    daemon.database.transaction(Urgency::Urgent, || {
        if daemon.database.lose_lease(vm, record)? {
            log(format_args!("{vm}: {message}"));
            daemon.announce(EventKind::Moved, vm.as_str(), Some(&message));
            daemon.buckets.doubted.notify_one();
        }
        Ok(())
    })
}

pub(super) fn shown(holder: &Holder) -> String {
    let id: String = holder.id.chars().filter(char::is_ascii_hexdigit).take(8).collect();
    format!("{} ({id})", holder.name)
}

fn moved(vm: &VmId, lease: &Lease) -> Error {
    let holder = shown(&lease.holder);
    let next = match lease {
        Lease { deleted: true, .. } => {
            format!("it was deleted there; `ramet vm start --force {vm}` runs the old copy")
        }
        Lease { released: true, .. } => format!("`ramet vm start {vm}` takes it back"),
        _ => format!("run `ramet vm push {vm}` there, and then `ramet vm start {vm}` here"),
    };
    Error::new(
        Code::WrongState,
        format!("it has moved to {holder}, and the copy here is out of date; {next}"),
    )
}

pub(super) fn elsewhere(vm: &VmId, record: &LeaseRecord) -> Error {
    let message = format!(
        "its lease is in {}, which is not this daemon's bucket; set bucket.url to that, or run \
         `ramet vm start --force {vm}` if no other daemon has it",
        record.bucket
    );
    Error::new(Code::WrongState, message)
}

/// The one way in which a bucket holds a VM back.
pub(super) fn unconfirmed(daemon: &Daemon, vm: &VmId, cause: Error) -> Error {
    daemon.buckets.doubted.notify_one();
    let message = format!(
        "its lease was given up, so another daemon may have it, and {cause}; try again, or run \
         `ramet vm start --force {vm}` if you know that none has"
    );
    Error::new(cause.code, message)
}

pub(super) fn contested() -> Error {
    Error::new(Code::BucketFailed, "other daemons keep changing its lease; try again")
}
