//! What a snapshot's record says that another host can use.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, Name, SnapshotId, VmId};
use ramet_protocol::limits::MAX_DESCRIPTION_BYTES;
use ramet_store::{Settings, SnapshotRecord};
use serde::{Deserialize, Serialize};

use crate::outgoing::Outgoing;

const FORMAT: u32 = 1;

/// A reader skips fields that it does not know, so one that must not be skipped needs a new format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    format: u32,
    pub id: SnapshotId,
    pub name: Option<Name>,
    pub source_vm_id: VmId,
    pub created_at: String,
    /// As its sender had them. Use those of [`crate::Checked`].
    pub settings: Settings,
    /// No less than all pieces unpack to.
    pub data_bytes: u64,
}

impl Description {
    pub fn of(record: &SnapshotRecord, content: &Outgoing) -> Self {
        let SnapshotRecord { id, name, source_vm_id, created_at, settings, .. } = record.clone();
        Self { format: FORMAT, id, name, source_vm_id, created_at, settings, data_bytes: content.data_bytes }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(Error::internal)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        if bytes.len() > MAX_DESCRIPTION_BYTES {
            return Err(Error::new(
                Code::TooLarge,
                format!("its description is over {MAX_DESCRIPTION_BYTES} bytes"),
            ));
        }
        let invalid = |error| Error::damaged(format_args!("its description is not valid: {error}"));
        let Version { format } = serde_json::from_slice(bytes).map_err(invalid)?;
        if format != FORMAT {
            return Err(Error::damaged(format_args!(
                "its description has format {format}, and this Ramet reads {FORMAT}; upgrade Ramet"
            )));
        }
        let description: Self = serde_json::from_slice(bytes).map_err(invalid)?;
        let time = humantime::parse_rfc3339(&description.created_at);
        let time = time.map_err(|_| Error::damaged("its description is not valid: createdAt is no time"))?;
        Ok(Self { created_at: humantime::format_rfc3339_seconds(time).to_string(), ..description })
    }
}
