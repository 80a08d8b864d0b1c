//! Getting hold of a VMM: by starting it, or by finding one that an earlier daemon started.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use ramet_protocol::vmm::{self, Status};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::request::{connect, exchange, overtaken};
use super::spares::{Spare, Spares};
use super::{KILL_PATIENCE, Vmm};
use crate::error::{Context, Error, Result};
use crate::layout::Place;
use crate::{Daemon, blocking};

impl Vmm {
    /// A process that serves this place, and holds no VM yet. `snapshot` is what it will restore into a new folder.
    pub async fn spawn(
        daemon: &Daemon,
        vm: &VmId,
        place: Place,
        snapshot: Option<&Path>,
    ) -> Result<Arc<Self>> {
        if let Some(standby) = snapshot.and_then(|snapshot| daemon.standbys.take(snapshot)) {
            match Self::place(daemon, vm, standby, place.clone()).await {
                // It has died, or its directory is on another file system.
                Err(error) if error.code == Code::Internal => {}
                placed => return placed,
            }
        }
        Self::place(daemon, vm, Spares::take(daemon).await?, place).await
    }

    async fn place(
        daemon: &Daemon,
        vm: &VmId,
        Spare { mut process, link }: Spare,
        place: Place,
    ) -> Result<Arc<Self>> {
        // Until it listens, it cannot be asked about its progress.
        let patience = Duration::from_secs(daemon.config.vmm_timeout_seconds) * daemon.slowness();
        let overtaking = daemon.queues.overtaking(vm.as_str());
        let listens = tokio::select! {
            biased;
            listens = give_place(link, &place) => Ok(listens.unwrap_or(false)),
            () = overtaking.begun() => Err(overtaken()),
            () = sleep(patience) => {
                let message = format!("ramet-vmm has not started in {} seconds", patience.as_secs());
                Err(Error::new(Code::VmmStalled, message))
            }
        };
        let error = match listens {
            Ok(true) => match Self::watch(process.id(), place, daemon.slowness()) {
                Ok(vmm) => return Ok(vmm),
                Err(error) => Some(error),
            },
            Ok(false) => None,
            Err(error) => Some(error),
        };
        // It holds no VM yet.
        let status = blocking(move || Ok(process.kill().and_then(|()| process.wait())?)).await?;
        let log = daemon.home.vmm_log();
        Err(error.unwrap_or_else(|| {
            Error::internal(format!("ramet-vmm did not start ({status}); see {}", log.display()))
        }))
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

/// Returns whether the process then says that it listens.
async fn give_place(link: std::os::unix::net::UnixStream, place: &Place) -> io::Result<bool> {
    link.set_nonblocking(true)?;
    let mut link = BufReader::new(UnixStream::from_std(link)?);
    let place = vmm::Place { socket: place.socket.clone(), dir: Some(place.dir.clone()) };
    link.write_all(format!("{}\n", serde_json::to_string(&place)?).as_bytes()).await?;
    Ok(link.read_line(&mut String::new()).await? > 0)
}

/// The process that listens on a place's socket, which must be a VMM.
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
    match arguments.split(|byte| *byte == 0).any(|argument| argument == b"--pool") {
        true => Ok(Some(pid)),
        false if arguments.is_empty() => Ok(None),
        false => Err(io::Error::other("its process does not answer")),
    }
}
