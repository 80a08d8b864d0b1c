//! VMMs that are started before there is a VM for them, so that no verb waits for two programs to load.

use std::ffi::OsString;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::Duration;

use ramet_base::error::{Context, Result};
use ramet_base::home::{Home, open_log};
use ramet_base::{blocking, locked};
use ramet_protocol::limits::{FIRST_COMMAND_TIME, SPARE_VMMS};
use ramet_protocol::{environment, parts};
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::warn;

const END_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Spares {
    pub home: Home,
    cgroup: Option<PathBuf>,
    ready: Mutex<Vec<Spare>>,
    taken: Notify,
}

/// A VMM with no VM. It ends when `link` closes, unless it has been given a VM's paths.
pub struct Spare {
    pub process: Child,
    /// Its standard input and output.
    pub link: UnixStream,
}

impl Spare {
    pub(super) fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Returns once they have ended.
    pub(super) async fn dismiss_all(spares: Vec<Self>) {
        if spares.is_empty() {
            return;
        }
        let ended = blocking(move || {
            for Spare { mut process, link } in spares {
                // It removes its cgroup and its directory, and its end of the link closes as it ends.
                let _ =
                    link.shutdown(Shutdown::Write).and_then(|()| link.set_read_timeout(Some(END_TIMEOUT)));
                let _ = (&link).read(&mut [0]);
                let _ = process.kill().and_then(|()| process.wait());
            }
            Ok(())
        });
        ended.await.unwrap_or_else(|error| warn!("{error}"));
    }
}

impl Spares {
    pub fn new(home: Home, cgroup: Option<PathBuf>) -> Self {
        Self { home, cgroup, ready: Mutex::default(), taken: Notify::new() }
    }

    /// One that was started ahead, or else a new one.
    pub async fn take(&self) -> Result<Spare> {
        self.taken.notify_one();
        let ready = {
            let mut ready = locked(&self.ready);
            ready.retain_mut(Spare::is_alive);
            ready.pop()
        };
        match ready {
            Some(spare) => Ok(spare),
            None => self.start(Vec::new()).await,
        }
    }

    /// Ends the spares, so that nothing has a file of the data directory open once the daemon has ended.
    pub async fn dismiss(&self) {
        let ready = std::mem::take(&mut *locked(&self.ready));
        Spare::dismiss_all(ready).await;
    }

    /// The command has no `pre_exec` hook, so the standard library can start it without copying this
    /// process's page tables. The VMM itself starts a new session, changes its directory and closes inherited
    /// descriptors.
    pub(super) async fn start(&self, arguments: Vec<OsString>) -> Result<Spare> {
        let pool = self.home.pool();
        let errors = self.home.vmm_log();
        let cgroup = self.cgroup.clone();
        blocking(move || {
            let program = parts::vmm()?;
            let (link, its_end) = UnixStream::pair()?;
            let mut command = Command::new(&program);
            command.arg("--spare").arg("--pool").arg(pool).args(arguments);
            if let Some(cgroup) = cgroup {
                command.arg("--cgroup").arg(cgroup);
            }
            environment::restrict(&mut command, environment::VMM);
            let its_end = OwnedFd::from(its_end);
            command.stdin(its_end.try_clone()?).stdout(its_end).stderr(open_log(&errors)?);
            Ok(Spare { process: command.spawn().context(format!("cannot run {}", program.display()))?, link })
        })
        .await
    }

    /// Replaces the spares that are taken, once starts have paused for a moment. Never returns.
    pub async fn keep_ready(&self) {
        loop {
            while timeout(FIRST_COMMAND_TIME, self.taken.notified()).await.is_ok() {}
            while locked(&self.ready).len() < SPARE_VMMS {
                // The verb that needs one tries again, and says why.
                let Ok(spare) = self.start(Vec::new()).await else { break };
                locked(&self.ready).push(spare);
            }
            self.taken.notified().await;
        }
    }
}
