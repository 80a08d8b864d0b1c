//! VMMs that are started before there is a VM for them, so that no verb waits for two programs to load.

use std::ffi::OsString;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::limits::{FIRST_COMMAND_TIME, SPARE_VMMS};
use ramet_protocol::{environment, parts};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::error::{Context, Result};
use crate::home::open_log;
use crate::{Daemon, blocking, locked, log};

const END_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spares {
    ready: Mutex<Vec<Spare>>,
    taken: Notify,
}

/// It ends when `link` closes, unless it has been told its place.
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
                    link.shutdown(Shutdown::Write).and_then(|()| link.set_read_timeout(Some(END_PATIENCE)));
                let _ = (&link).read(&mut [0]);
                let _ = process.kill().and_then(|()| process.wait());
            }
            Ok(())
        });
        ended.await.unwrap_or_else(log);
    }
}

impl Spares {
    /// One that was started ahead, or else a new one.
    pub async fn take(daemon: &Daemon) -> Result<Spare> {
        daemon.spares.taken.notify_one();
        let ready = {
            let mut ready = locked(&daemon.spares.ready);
            ready.retain_mut(Spare::is_alive);
            ready.pop()
        };
        match ready {
            Some(spare) => Ok(spare),
            None => start(daemon, Vec::new()).await,
        }
    }

    /// So that nothing has a file of the data directory open once the daemon has ended.
    pub async fn dismiss(&self) {
        let ready = std::mem::take(&mut *locked(&self.ready));
        Spare::dismiss_all(ready).await;
    }

    /// Never returns.
    pub async fn keep_ready(daemon: Arc<Daemon>) {
        let spares = &daemon.spares;
        loop {
            while timeout(FIRST_COMMAND_TIME, spares.taken.notified()).await.is_ok() {}
            while locked(&spares.ready).len() < SPARE_VMMS {
                // The verb that needs one tries again, and says why.
                let Ok(spare) = start(&daemon, Vec::new()).await else { break };
                locked(&spares.ready).push(spare);
            }
            spares.taken.notified().await;
        }
    }
}

/// With nothing to do between fork and exec, the standard library does not copy this process's page tables.
/// The VMM leaves the session, the directory and the descriptors by itself.
pub(super) async fn start(daemon: &Daemon, arguments: Vec<OsString>) -> Result<Spare> {
    let (pool, errors, cgroup) = (daemon.home.pool(), daemon.home.vmm_log(), daemon.cgroup.get().cloned());
    blocking(move || {
        let (program, (link, its_end)) = (parts::vmm()?, UnixStream::pair()?);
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
