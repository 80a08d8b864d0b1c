//! Finding a VM or a snapshot by what a user called it, with an error that says what became of it.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, VmId};

use crate::database::Database;
use crate::deleted::RecordKind;
use crate::records::{SnapshotRecord, VmRecord};

impl Database {
    pub fn require_vm(&self, id_or_name: &str) -> Result<VmRecord> {
        match self.vm(id_or_name)? {
            Some(vm) => Ok(vm),
            None => Err(self.missing(RecordKind::Vm, id_or_name)?),
        }
    }

    pub fn require_snapshot(&self, id_or_name: &str) -> Result<SnapshotRecord> {
        match self.snapshot(id_or_name)? {
            Some(snapshot) => Ok(snapshot),
            None => Err(self.missing(RecordKind::Snapshot, id_or_name)?),
        }
    }

    /// Also finds a VM that its next use will rebuild.
    pub fn vm_id(&self, id_or_name: &str) -> Result<VmId> {
        self.require_vm(id_or_name).map(|vm| vm.id).or_else(|missing| {
            let tombstone =
                self.tombstone(RecordKind::Vm, id_or_name)?.filter(|tombstone| tombstone.record.is_some());
            tombstone.and_then(|tombstone| tombstone.id.parse().ok()).ok_or(missing)
        })
    }

    fn missing(&self, kind: RecordKind, id_or_name: &str) -> Result<Error> {
        let (code, noun) = match kind {
            RecordKind::Vm => (Code::VmNotFound, "VM"),
            RecordKind::Snapshot => (Code::SnapshotNotFound, "snapshot"),
        };
        let lack = format!("there is no {noun} {id_or_name:?}");
        let Some(tombstone) = self.tombstone(kind, id_or_name)? else {
            return Ok(Error::new(code, format!("{lack}; `ramet {} list` shows them", noun.to_lowercase())));
        };
        let next = if tombstone.record.is_some() { "; its next use rebuilds it" } else { "" };
        Ok(match tombstone.eviction {
            Some(why) => Error::new(Code::Evicted, format!("{lack}: it was evicted {why}{next}")),
            None => Error::new(code, format!("{lack}: it was deleted{next}")),
        })
    }
}
