//! Getting hold of a VMM: by starting it, or by finding one that an earlier daemon started.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ramet_protocol::api::{Code, VmId};
use ramet_protocol::vmm::Status;
use ramet_protocol::{environment, parts};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::time::timeout;

use super::request::{LOOK, connect, exchange, overtaken};
use super::{KILL_PATIENCE, Vmm};
use crate::error::{Context, Error, Result};
use crate::home::open_log;
use crate::layout::Place;
use crate::process::detach;
use crate::{Daemon, blocking};

impl Vmm {
    /// Starts a process that holds no VM yet.
    pub async fn spawn(daemon: &Daemon, vm: &VmId, place: Place) -> Result<Arc<Self>> {
        let (pool, log) = (daemon.home.pool(), daemon.home.vmm_log());
        let (cgroup, slowness) = (daemon.cgroup.get().cloned(), daemon.slowness());
        // Until it listens, it cannot be asked about its progress.
        let patience = Duration::from_secs(daemon.config.vmm_timeout_seconds) * slowness;
        let overtaking = daemon.queues.overtaking(vm.as_str());
        blocking(move || {
            let program = parts::vmm()?;
            let mut command = Command::new(&program);
            command.arg("--socket").arg(&place.socket).arg("--dir").arg(&place.dir).arg("--pool").arg(pool);
            if let Some(cgroup) = cgroup {
                command.arg("--cgroup").arg(cgroup);
            }
            environment::restrict(&mut command, environment::VMM);
            detach(&mut command).stdout(Stdio::piped()).stderr(open_log(&log)?);
            let mut child = command.spawn().context(format!("cannot run {}", program.display()))?;
            let output = child.stdout.take().ok_or_else(|| Error::internal("ramet-vmm has no output"))?;
            let began = Instant::now();
            while !stirs_within(&output, LOOK) {
                if began.elapsed() < patience && !overtaking.has_begun() {
                    continue;
                }
                // It holds no VM yet.
                child.kill().and_then(|()| child.wait())?;
                if overtaking.has_begun() {
                    return Err(overtaken());
                }
                let message = format!("ramet-vmm has not started in {} seconds", patience.as_secs());
                return Err(Error::new(Code::VmmStalled, message));
            }
            if !matches!(BufReader::new(output).read_line(&mut String::new()), Ok(1..)) {
                let status = child.wait()?;
                return Err(Error::internal(format!(
                    "ramet-vmm did not start ({status}); see {}",
                    log.display()
                )));
            }
            Self::watch(child.id(), place, slowness)
                .inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))
        })
        .await
    }

    /// The process that serves this place, if one does.
    pub async fn find(place: Place, slowness: u32) -> Result<Option<Arc<Self>>> {
        let asked = exchange::<Status>(&place.socket, "GET", "/vm", &());
        let pid = match timeout(KILL_PATIENCE * slowness, asked).await {
            Ok(Ok(status)) => Some(status.pid),
            // There is none, or it is ending, busy or hung.
            _ => listener(&place).context(format!("cannot reach {}", place.socket.display()))?,
        };
        let Some(pid) = pid else { return Ok(None) };
        match Self::watch(pid, place.clone(), slowness) {
            Err(_) if listener(&place)?.is_none() => Ok(None),
            vmm => vmm.map(Some),
        }
    }
}

fn stirs_within(output: &ChildStdout, patience: Duration) -> bool {
    let wait = || poll(&mut [PollFd::new(output, PollFlags::IN)], patience.try_into().ok().as_ref());
    rustix::io::retry_on_intr(wait) != Ok(0)
}

/// The process that listens on a place's socket and was started for it.
fn listener(place: &Place) -> io::Result<Option<u32>> {
    let stream = match connect(&place.socket) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        stream => stream?,
    };
    let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_nonzero().get().unsigned_abs();
    // A process that is ending has no command line.
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let name = place.socket.file_name().unwrap_or_default().as_bytes();
    match arguments.split(|byte| *byte == 0).any(|argument| argument.ends_with(name)) {
        true => Ok(Some(pid)),
        false if arguments.is_empty() => Ok(None),
        false => Err(io::Error::other("its process does not answer")),
    }
}
