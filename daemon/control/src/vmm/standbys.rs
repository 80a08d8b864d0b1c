//! Spare VMMs that have loaded a snapshot from which a VM is likely to start next. Their guests have not run.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::{SnapshotId, VmId};
use ramet_protocol::limits::{FIRST_COMMAND_TIME, MAX_STANDBYS, STANDBY_SECONDS};
use tokio::time::sleep;

use super::spares::{self, Spare};
use crate::database::VmRecord;
use crate::error::Result;
use crate::life::admission;
use crate::{Daemon, blocking, locked, random};

/// The oldest comes first.
#[derive(Default)]
pub struct Standbys(Mutex<Vec<Standby>>);

struct Standby {
    snapshot: PathBuf,
    spare: Spare,
}

impl Standbys {
    pub fn take(&self, snapshot: &Path) -> Option<Spare> {
        self.remove(|standby| standby.snapshot == snapshot).pop()
    }

    /// For a snapshot that is being removed, whose files the process would keep.
    pub async fn dismiss(&self, snapshot: &Path) {
        Spare::dismiss_all(self.remove(|standby| standby.snapshot == snapshot)).await;
    }

    pub async fn dismiss_all(&self) {
        Spare::dismiss_all(self.remove(|_| true)).await;
    }

    /// In the background, once the VM that has just started has had time for its first command.
    pub fn expect_start(daemon: &Arc<Daemon>, snapshot: SnapshotId) {
        if !daemon.config.start_ahead {
            return;
        }
        let daemon = daemon.clone();
        tokio::spawn(async move {
            sleep(FIRST_COMMAND_TIME).await;
            // If this fails, the start that needed it does the same work, and says why.
            if let Ok(Some(pid)) = daemon.carry_out(|daemon| prepare(daemon, snapshot)).await {
                sleep(Duration::from_secs(STANDBY_SECONDS)).await;
                Spare::dismiss_all(daemon.standbys.remove(|standby| standby.spare.process.id() == pid)).await;
            }
        });
    }

    fn remove(&self, mut is_meant: impl FnMut(&Standby) -> bool) -> Vec<Spare> {
        locked(&self.0).extract_if(.., |standby| is_meant(standby)).map(|standby| standby.spare).collect()
    }
}

/// Returns the process id of a new one, unless there is one already or no room for its VM.
async fn prepare(daemon: Arc<Daemon>, id: SnapshotId) -> Result<Option<u32>> {
    let (standbys, snapshot) = (&daemon.standbys.0, daemon.home.snapshot(&id));
    let Some(_alone) = daemon.queues.alone_if_free(&format!("standby {id}")) else { return Ok(None) };
    let (record, _held) = daemon.look_at_snapshot(id.as_str()).await?;
    let vm = VmRecord::new(VmId::from_random(random()?), None, record.settings);
    let has_one = locked(standbys).iter().any(|standby| standby.snapshot == snapshot);
    if has_one || !record.has_memory || !admission::has_room(&daemon, &vm) {
        return Ok(None);
    }
    let dir = daemon.home.scratch().join(format!("standby-{}", vm.id));
    let arguments = vec!["--standby".into(), snapshot.clone().into(), "--dir".into(), dir.into()];
    let spare = spares::start(&daemon, arguments).await?;
    if !says_ready(&spare, super::PATIENCE * daemon.slowness()).await.unwrap_or(false) {
        Spare::dismiss_all(vec![spare]).await;
        return Ok(None);
    }
    let pid = spare.process.id();
    let surplus = {
        let mut standbys = locked(standbys);
        standbys.push(Standby { snapshot, spare });
        (standbys.len() > MAX_STANDBYS).then(|| standbys.remove(0).spare)
    };
    Spare::dismiss_all(surplus.into_iter().collect()).await;
    Ok(Some(pid))
}

async fn says_ready(spare: &Spare, patience: Duration) -> Result<bool> {
    let link = spare.link.try_clone()?;
    link.set_read_timeout(Some(patience))?;
    blocking(move || Ok(BufReader::new(link).read_line(&mut String::new())? > 0)).await
}
