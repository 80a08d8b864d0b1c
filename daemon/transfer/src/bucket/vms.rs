//! Writing a VM's lease and saved state to the daemon's own bucket.

use ramet_base::error::{Error, Result};
use ramet_bucket::{Bucket, Lease, Saved};
use ramet_protocol::api::{Code, EventDetails, EventKind, VmId};
use ramet_store::leases::{LeaseRecord, LeaseState};
use ramet_store::ledger::Statement;
use ramet_store::{Alarms, Published, RecordKind, Settings, VmRecord};
use serde::{Deserialize, Serialize};

use super::buckets::Buckets;
use super::lease::{TRIES, contested, elsewhere};

/// What a VM's record says that another host can use. A reader skips fields that it does not know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortableVm {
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

#[derive(Default)]
pub struct News {
    pub saved: Option<Saved>,
    /// Whether `saved` is the VM itself, and not a snapshot of it.
    pub is_at_rest: bool,
    pub hand_over: bool,
    pub is_push: bool,
}

impl Buckets {
    /// The local record of the VM's lease, which is created if there is none. The caller holds the VM's lock.
    pub fn enrol_lease(&self, bucket: &Bucket, id: &VmId) -> Result<LeaseRecord> {
        match self.database.lease(id)? {
            Some(record) if self.is_in_own_bucket(&record) => return Ok(record),
            Some(record) if record.standing != LeaseState::Held => return Err(elsewhere(id, &record)),
            _ => self.database.hold_lease(id, &bucket.location().to_string(), 0)?,
        }
        self.database.lease(id)?.ok_or_else(|| Error::internal("its lease was not recorded"))
    }

    /// Checks that this daemon still has the lease, so that no stale copy is sent. A VM that was rebuilt
    /// under an id whose lease this daemon held last continues that lease.
    pub async fn confirm_lease(
        &self,
        bucket: &Bucket,
        id: &VmId,
        mut seen: LeaseRecord,
    ) -> Result<LeaseRecord> {
        if (seen.epoch, seen.standing) == (0, LeaseState::Held)
            && let Some((lease, _)) = bucket.lease(id).await?
            && lease.epoch != 0
            && lease.holder.id == self.holder()?.id
        {
            self.database.carry_on_lease(id, lease.epoch)?;
            seen.epoch = lease.epoch;
        }
        self.read_own(bucket, id, &seen).await.map(|_| seen)
    }

    pub async fn publish_lease(
        &self,
        bucket: &Bucket,
        vm: &VmRecord,
        seen: &LeaseRecord,
        news: News,
    ) -> Result<()> {
        let database = &self.database;
        let _lock = self.lock_lease(&vm.id).await;
        for _ in 0..TRIES {
            // It may have been deleted, or replaced by a take-over.
            let Some(record) = database.lease(&vm.id)?.filter(|record| record.epoch == seen.epoch) else {
                return Ok(());
            };
            let (old, version) = self.read_own(bucket, &vm.id, &record).await?;
            let released = record.standing == LeaseState::Released
                || (news.is_at_rest
                    && news.hand_over
                    && database.release_lease(&vm.id, seen, news.is_push)?);
            if released {
                database.sync().await?;
            }
            let is_newer =
                |new: &Saved| news.is_at_rest || old.saved.as_ref().is_none_or(|old| old.at <= new.at);
            let saved = news.saved.clone().filter(is_newer).or(old.saved.clone());
            // Only the VM's present state may be offered.
            let released = released && (news.is_at_rest || old.released);
            let new = Lease { released, deleted: false, name: vm.name.clone(), saved, ..old.clone() };
            if (version.is_some() && new == old) || bucket.write_lease(&vm.id, &new, version.as_ref()).await?
            {
                let is_news = released && !(old.released && record.is_offered);
                return if is_news { self.note_offer(&vm.id, &record) } else { Ok(()) };
            }
        }
        Err(contested())
    }

    /// Records that the bucket offers the VM to other daemons.
    fn note_offer(&self, vm: &VmId, record: &LeaseRecord) -> Result<()> {
        let message = format!("it is in {}, and any daemon there may take it over", record.bucket);
        let event =
            self.journal.event(EventKind::Moved, vm.as_str(), Some(&message), EventDetails::default());
        self.journal.record(&[event], || self.database.mark_offered(vm))
    }

    /// For a VM that is no longer here. It leaves the bucket if it was deleted, unless it was pushed there
    /// or another daemon has taken it.
    pub async fn forget_vm(&self, id: &VmId) -> Result<()> {
        let _lock = self.lock_lease(id).await;
        let (Some(record), None) = (self.database.lease(id)?, self.database.vm(id.as_str())?) else {
            return Ok(());
        };
        let tombstone = self.database.tombstone(RecordKind::Vm, id.as_str())?;
        let was_evicted = tombstone.as_ref().is_some_and(|tombstone| tombstone.eviction.is_some());
        let is_rebuilt = tombstone.is_some_and(|tombstone| tombstone.record.is_some());
        if record.standing != LeaseState::Held && is_rebuilt {
            // What is rebuilt under its id needs the lease too.
            return Ok(());
        }
        if record.standing != LeaseState::Lost
            && !record.is_pushed
            && !was_evicted
            && self.is_in_own_bucket(&record)
        {
            let bucket = self.own_bucket().await?;
            match self.promptly(self.read_own(&bucket, id, &record)).await {
                Ok((lease, Some(version))) => {
                    let gone = Lease { deleted: true, saved: None, ..lease };
                    if !self
                        .promptly(async { Ok(bucket.write_lease(id, &gone, Some(&version)).await?) })
                        .await?
                    {
                        return Err(contested());
                    }
                    if gone.epoch == 0 {
                        // No other host ever had a copy that could come back to life.
                        self.promptly(async { Ok(bucket.delete_lease(id).await?) }).await?;
                    }
                }
                Err(error) if error.code != Code::WrongState => return Err(error),
                _ => {}
            }
        }
        self.database.forget_lease(id, &record)
    }
}
