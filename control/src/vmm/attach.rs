//! Getting hold of a VMM: by starting it, or by finding one that an earlier daemon started.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use ramet_protocol::vmm::{Status, client};
use ramet_protocol::{environment, parts, unix};
use tokio::time::timeout;

use super::{PATIENCE, Vmm};
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::home::{Home, open_log};
use crate::layout::Place;
use crate::process::detach;

impl Vmm {
    /// Starts a process that holds no VM yet.
    pub async fn spawn(
        home: &Home,
        cgroup: Option<PathBuf>,
        place: Place,
        slowness: u32,
    ) -> Result<Arc<Self>> {
        let (pool, log) = (home.pool(), home.vmm_log());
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
            let said = child.stdout.take().map(|stdout| BufReader::new(stdout).read_line(&mut String::new()));
            if !matches!(said, Some(Ok(1..))) {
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
        let socket = place.socket.clone();
        let asked = blocking(move || Ok(client::get::<Status>(&socket, "/vm")));
        let pid = match timeout(PATIENCE * slowness, asked).await {
            Ok(Ok(Ok(status))) => Some(status.pid),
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

/// The process that listens on a place's socket and was started for it.
fn listener(place: &Place) -> io::Result<Option<u32>> {
    let stream = match unix::connect(&place.socket) {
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
