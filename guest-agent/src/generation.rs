//! Telling a guest that goes on from one that is a copy: a fork, or a snapshot come back to life.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use ramet_protocol::agent::{Hello, Origin};
use serde::{Deserialize, Serialize};

use crate::overwrite::overwrite;
use crate::{cannot, log, random};

/// The token alone, for programs that poll or watch.
const TOKEN_FILE: &str = "generation";
const STATUS_FILE: &str = "status.json";
/// Each status is padded to this, so that one write replaces the last.
const STATUS_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub vm_id: String,
    pub vm_instance_id: String,
    pub generation: String,
    pub origin: Origin,
    /// RFC 3339, in UTC.
    pub since: String,
}

impl Status {
    pub fn read(directory: &Path) -> io::Result<Self> {
        let text = fs::read(directory.join(STATUS_FILE));
        let status = text.and_then(|text| Ok(serde_json::from_slice(&text)?));
        status.map_err(cannot("read the generation, which the daemon sets after each boot"))
    }

    /// The status of the generation that `hello` begins. `None` if the guest just continues its last one.
    pub(crate) fn after(last: Option<&Self>, hello: &Hello) -> Option<Self> {
        let Hello { vm_id, instance, .. } = hello;
        let origin = match last {
            None => Origin::Booted,
            Some(last) if last.vm_id == *vm_id && last.vm_instance_id == instance.id => return None,
            Some(_) if instance.has_booted => Origin::Booted,
            Some(last) if instance.forked_from.as_ref() == Some(&last.vm_id) => Origin::Forked,
            Some(_) => Origin::Restored,
        };
        let now = SystemTime::UNIX_EPOCH + Duration::from_nanos(hello.unix_nanos);
        Some(Self {
            vm_id: vm_id.clone(),
            vm_instance_id: instance.id.clone(),
            generation: format!("{:016x}", random()),
            origin,
            since: humantime::format_rfc3339_seconds(now).to_string(),
        })
    }

    /// The token goes last, so that whoever sees it change finds the rest.
    pub(crate) fn write(&self, directory: &Path) {
        let json = serde_json::to_string(self).unwrap_or_default();
        overwrite(directory.join(STATUS_FILE), &format!("{json:STATUS_BYTES$}\n")).unwrap_or_else(log);
        overwrite(directory.join(TOKEN_FILE), &format!("{}\n", self.generation)).unwrap_or_else(log);
    }
}
