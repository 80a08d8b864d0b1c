//! The rule by which a VM runs on one host only: its daemon's record of the lease must say `Held`.
//!
//! That record says `Released` before the bucket does, and `Held` only after the bucket does. So a
//! held lease can be trusted without asking, and none has a time limit. Only force breaks one.

use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::locks::ExclusiveLock;
use ramet_bucket::{Bucket, Holder, Lease, Version};
use ramet_protocol::api::{Code, EventKind, VmId};
use ramet_protocol::limits::LEASE_CHECK_MILLIS;
use ramet_store::leases::{LeaseRecord, LeaseState};
use ramet_store::replicas::ReplicaRequest;
use ramet_store::{Urgency, VmRecord};
use tracing::warn;

use super::buckets::{Buckets, no_answer};

/// How often a conditional write of a lease is tried, if another daemon keeps writing first.
pub const TRIES: usize = 4;

impl Buckets {
    pub fn holder(&self) -> Result<Holder> {
        Ok(Holder {
            id: self.database.holder_id()?,
            name: self.config.bucket.host_name.clone().unwrap_or_default(),
        })
    }

    /// Takes the lock for writing a VM's lease. Do not wait for a VM's lock while holding it.
    pub async fn lock_lease(&self, vm: &VmId) -> ExclusiveLock {
        self.leases.exclusive(vm).await
    }

    pub fn is_in_own_bucket(&self, record: &LeaseRecord) -> bool {
        self.config.bucket.url.as_ref().is_some_and(|own| own.to_string() == record.bucket)
    }
}

pub fn is_own(holder: &Holder, record: &LeaseRecord, lease: &Lease) -> bool {
    record.standing != LeaseState::Lost && (&lease.holder.id, lease.epoch) == (&holder.id, record.epoch)
}

pub fn shown(holder: &Holder) -> String {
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

pub fn elsewhere(vm: &VmId, record: &LeaseRecord) -> Error {
    let message = format!(
        "its lease is in {}, which is not this daemon's bucket; set bucket.url to that, or run \
         `ramet vm start --force {vm}` if no other daemon has it",
        record.bucket
    );
    Error::new(Code::WrongState, message)
}

pub fn contested() -> Error {
    Error::new(Code::BucketFailed, "other daemons keep changing its lease; try again")
}

impl Buckets {
    /// Call it before every start of a VM's process, with the VM's lock held.
    pub async fn claim_lease(&self, vm: &VmRecord, is_running: bool) -> Result<()> {
        let Some(record) = self.database.lease(&vm.id)? else { return Ok(()) };
        if record.standing == LeaseState::Held && !is_running {
            self.check_for_take_over(&vm.id, &record).await?;
        }
        if self.database.start_under_lease(&vm.id)? {
            return Ok(());
        }
        if !self.is_in_own_bucket(&record) {
            return Err(elsewhere(&vm.id, &record));
        }
        let regained = self.promptly(self.regain(vm)).await;
        regained.map_err(|error| {
            if error.code != Code::BucketFailed {
                return error;
            }
            // The write may have happened, and would keep the VM from every other daemon.
            self.queue.add(vm.id.as_str(), ReplicaRequest::default());
            self.unconfirmed(&vm.id, error)
        })
    }

    /// Detects a take-over by force, as when this host comes back after an outage. If the bucket does not
    /// answer, the start goes ahead.
    async fn check_for_take_over(&self, vm: &VmId, record: &LeaseRecord) -> Result<()> {
        if self.is_failing() || !self.is_in_own_bucket(record) {
            return Ok(());
        }
        let limit = self.host.time_scale().of(Duration::from_millis(LEASE_CHECK_MILLIS));
        let check = async { self.read_own(&self.own_bucket().await?, vm, record).await };
        match tokio::time::timeout(limit, check).await.unwrap_or_else(|_| Err(no_answer(limit))) {
            Err(error) if error.code == Code::WrongState => return Err(error),
            Err(error) => self.doubt(error),
            Ok(_) => {}
        }
        Ok(())
    }

    /// Takes back a lease that was released. It writes even if the bucket shows the lease as held, since a
    /// release may still be on its way there.
    async fn regain(&self, vm: &VmRecord) -> Result<()> {
        let bucket = self.own_bucket().await?;
        let _lock = self.lock_lease(&vm.id).await;
        let Some(record) = self.database.lease(&vm.id)? else { return Ok(()) };
        for _ in 0..TRIES {
            let (lease, version) = self.read_own(&bucket, &vm.id, &record).await?;
            let lease = Lease { released: false, deleted: false, name: vm.name.clone(), ..lease };
            if bucket.write_lease(&vm.id, &lease, version.as_ref()).await? {
                return self.database.hold_lease(&vm.id, &record.bucket, record.epoch);
            }
        }
        Err(contested())
    }

    /// The lease, or a blank one if the bucket has none. If another daemon has had it since `record`
    /// was written, that is recorded, and is the error `WrongState`.
    pub async fn read_own(
        &self,
        bucket: &Bucket,
        vm: &VmId,
        record: &LeaseRecord,
    ) -> Result<(Lease, Option<Version>)> {
        let holder = self.holder()?;
        match bucket.lease(vm).await? {
            Some((lease, version)) if is_own(&holder, record, &lease) => {
                Ok((Lease { holder, ..lease }, Some(version)))
            }
            Some((lease, _)) => self.lose_lease(vm, record, &lease).and(Err(moved(vm, &lease))),
            None if record.standing == LeaseState::Lost => Err(Error::new(
                Code::WrongState,
                format!(
                    "another daemon took it over, and {} no longer has it; `ramet vm start --force {vm}` runs the old copy that is here",
                    record.bucket
                ),
            )),
            None => Ok((
                Lease {
                    holder,
                    epoch: record.epoch,
                    released: false,
                    deleted: false,
                    name: None,
                    saved: None,
                },
                None,
            )),
        }
    }

    pub fn lose_lease(&self, vm: &VmId, record: &LeaseRecord, lease: &Lease) -> Result<()> {
        let message = format!("{} took it over", shown(&lease.holder));
        self.database.transaction(Urgency::Urgent, || {
            if self.database.lose_lease(vm, record)? {
                warn!("{vm}: {message}");
                self.journal.announce(EventKind::Moved, vm.as_str(), Some(&message));
                self.doubted.notify_one();
            }
            Ok(())
        })
    }

    /// The error for a VM whose released lease could not be taken back. This is the only case in which an
    /// unreachable bucket keeps a VM from starting.
    pub fn unconfirmed(&self, vm: &VmId, cause: Error) -> Error {
        self.doubted.notify_one();
        let message = format!(
            "its lease was given up, so another daemon may have it, and {cause}; try again, or run \
         `ramet vm start --force {vm}` if you know that none has"
        );
        Error::new(cause.code, message)
    }
}
