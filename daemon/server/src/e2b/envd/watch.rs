//! Changes in a directory, in E2B's terms.

use ramet_base::error::Error;
use ramet_machine::guest::{FileWatch, Guest, short, unexpected_reply};
use ramet_protocol::agent::{ChangeKind, FileChange};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::entries::find_entry;
use super::rpc::Replies;
use crate::e2b::fault::{Fault, Result};

pub const KEEP_ALIVE: &str = r#"{"keepalive":{}}"#;

/// A watched directory's path, and a path under it. The guest is not trusted to keep to this.
const MAX_NAME_BYTES: usize = 2 * libc::PATH_MAX as usize;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Asked {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

pub struct Watch {
    call: Call,
    guest: Guest,
    directory: String,
    changes: FileWatch,
}

impl Watch {
    /// A watch that `is_polled` has no client between two polls, so it does not keep its VM from idling.
    pub async fn open(call: Call, asked: Asked, is_polled: bool) -> Result<Self> {
        if asked.include_entry || asked.allow_network_mounts {
            return Err(Fault::unsupported(if asked.include_entry {
                "includeEntry"
            } else {
                "allowNetworkMounts"
            }));
        }
        let mut guest = call.guest().await?;
        if is_polled {
            guest.let_idle();
        }
        let directory = call.resolve(&guest, &asked.path).await?;
        if find_entry(&call, &guest, &directory).await?.is_some_and(|entry| !entry.status.is_directory) {
            return Err(Fault::invalid(format!("{directory:?} is not a directory")));
        }
        let changes = guest.watch(&directory, Some(&call.user), asked.recursive).await?;
        Ok(Self { call, guest, directory, changes })
    }

    /// The events for the next change, or nothing once the directory has gone.
    pub async fn next(&mut self) -> Result<Option<Vec<Value>>> {
        let Some(FileChange { event_type, filename }) = self.changes.next().await? else { return Ok(None) };
        if filename.len() > MAX_NAME_BYTES {
            return Err(unexpected_reply().into());
        }
        let entry = async || find_entry(&self.call, &self.guest, &filename).await.ok().flatten();
        let kinds: &[_] = match event_type {
            // A file that was uploaded appears whole, and programs wait for its write.
            ChangeKind::Create
                if entry().await.is_some_and(|new| new.status.is_file && new.status.size > 0) =>
            {
                &["CREATE", "WRITE"]
            }
            ChangeKind::Create => &["CREATE"],
            ChangeKind::Modify => &["WRITE"],
            ChangeKind::Remove => &["REMOVE"],
            // E2B reports a rename for the old name only.
            ChangeKind::Rename if entry().await.is_some() => &["CREATE"],
            ChangeKind::Rename => &["RENAME"],
            ChangeKind::Overflow => {
                return Err(Error::internal(format!("changes in {:?} were missed", short(&filename))).into());
            }
        };
        let name = filename.strip_prefix(&self.directory).unwrap_or(&filename).trim_start_matches('/');
        let name = if name.is_empty() { "." } else { name };
        Ok(Some(
            kinds.iter().map(|kind| json!({ "name": name, "type": format!("EVENT_TYPE_{kind}") })).collect(),
        ))
    }
}

pub async fn stream(call: Call, asked: Asked, replies: Replies) -> Result<()> {
    let mut watch = Watch::open(call, asked, false).await?;
    replies.send(json!({ "start": {} })).await;
    while let Some(events) = watch.next().await? {
        for event in events {
            replies.send(json!({ "filesystem": event })).await;
        }
    }
    Ok(())
}
