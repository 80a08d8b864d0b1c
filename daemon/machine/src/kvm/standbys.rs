//! Spare VMMs that have loaded a snapshot from which a VM is likely to start next. Their guests have not run.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::error::Result;
use ramet_base::host::TimeScale;
use ramet_base::{blocking, locked, random};
use ramet_protocol::api::VmId;
use ramet_protocol::limits::{MAX_STANDBYS, STANDBY_SECONDS};
use tokio::time::sleep;

use super::spares::{Spare, Spares};

/// How long a standby has to load its snapshot.
const LOAD_TIMEOUT: Duration = Duration::from_secs(5);

/// The oldest comes first.
#[derive(Clone, Default)]
pub struct Standbys(Arc<Mutex<Vec<Standby>>>);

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

    /// Starts one for this snapshot, unless there is one. It is dismissed if no VM needs it soon.
    pub async fn prepare(&self, spares: &Spares, snapshot: PathBuf, scale: TimeScale) -> Result<()> {
        if locked(&self.0).iter().any(|standby| standby.snapshot == snapshot) {
            return Ok(());
        }
        let dir = spares.home.scratch().join(format!("standby-{}", VmId::from_random(random()?)));
        let spare = spares
            .start(vec!["--standby".into(), snapshot.clone().into(), "--dir".into(), dir.into()])
            .await?;
        if !says_ready(&spare, scale.of(LOAD_TIMEOUT)).await.unwrap_or(false) {
            Spare::dismiss_all(vec![spare]).await;
            return Ok(());
        }
        let pid = spare.process.id();
        let surplus = {
            let mut standbys = locked(&self.0);
            standbys.push(Standby { snapshot, spare });
            (standbys.len() > MAX_STANDBYS).then(|| standbys.remove(0).spare)
        };
        Spare::dismiss_all(surplus.into_iter().collect()).await;

        let standbys = self.clone();
        tokio::spawn(async move {
            sleep(Duration::from_secs(STANDBY_SECONDS)).await;
            Spare::dismiss_all(standbys.remove(|standby| standby.spare.process.id() == pid)).await;
        });
        Ok(())
    }

    fn remove(&self, mut is_meant: impl FnMut(&Standby) -> bool) -> Vec<Spare> {
        locked(&self.0).extract_if(.., |standby| is_meant(standby)).map(|standby| standby.spare).collect()
    }
}

async fn says_ready(spare: &Spare, limit: Duration) -> Result<bool> {
    let link = spare.link.try_clone()?;
    link.set_read_timeout(Some(limit))?;
    blocking(move || Ok(BufReader::new(link).read_line(&mut String::new())? > 0)).await
}
