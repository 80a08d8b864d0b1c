//! The real hypervisor: `ramet-vmm` processes on this host.

mod process;
mod spares;
mod standbys;
mod vsock;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::blocking;
use ramet_base::config::Config;
use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::host::{Host, TimeScale};
use ramet_base::layout::VmPaths;
use ramet_base::locks::Overtaking;
use ramet_base::proc::HostMemory;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::vmm::{self, Status};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use self::process::{KvmProcess, connect, exchange};
use self::spares::{Spare, Spares};
use self::standbys::Standbys;
use crate::hypervisor::{Hypervisor, VmmProcess};
use crate::vmm::overtaken;

pub use vsock::Vsock;

/// How long a running VMM has to report its pid, before that is read from its socket's credentials instead.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Kvm {
    home: Home,
    scale: TimeScale,
    start_timeout: Duration,
    spares: Spares,
    standbys: Standbys,
}

impl Kvm {
    /// With a `cgroup`, each VM gets one of its own under that.
    pub fn new(home: Home, host: &Host, config: &Config, cgroup: Option<PathBuf>) -> Self {
        let scale = host.time_scale();
        Self {
            spares: Spares::new(home.clone(), cgroup),
            standbys: Standbys::default(),
            start_timeout: scale.seconds(config.vmm_timeout_seconds),
            home,
            scale,
        }
    }

    /// Tells a spare which VM's paths to serve, and waits until it does.
    async fn assign(
        &self,
        Spare { mut process, link }: Spare,
        paths: &VmPaths,
        overtaking: &Overtaking<VmId>,
    ) -> Result<Arc<dyn VmmProcess>> {
        let listens = tokio::select! {
            biased;
            listens = send_paths(link, paths) => Ok(listens.unwrap_or(false)),
            () = overtaking.begun() => Err(overtaken()),
            // Until it listens, it cannot be asked about its progress.
            () = sleep(self.start_timeout) => {
                let message = format!("ramet-vmm has not started in {} seconds", self.start_timeout.as_secs());
                Err(Error::new(Code::VmmStalled, message))
            }
        };
        let error = match listens {
            Ok(true) => match self.attach(process.id(), paths) {
                Ok(attached) => return Ok(attached),
                Err(error) => Some(error),
            },
            Ok(false) => None,
            Err(error) => Some(error),
        };
        // It holds no VM yet, so killing it loses nothing.
        let status = blocking(move || Ok(process.kill().and_then(|()| process.wait())?)).await?;
        let log = self.home.vmm_log();
        Err(error.unwrap_or_else(|| {
            Error::internal(format!("ramet-vmm did not start ({status}); see {}", log.display()))
        }))
    }
}

impl Hypervisor for Kvm {
    fn spawn<'a>(
        &'a self,
        paths: &'a VmPaths,
        snapshot: Option<&'a Path>,
        overtaking: &'a Overtaking<VmId>,
    ) -> BoxFuture<'a, Result<Arc<dyn VmmProcess>>> {
        Box::pin(async move {
            if let Some(standby) = snapshot.and_then(|snapshot| self.standbys.take(snapshot)) {
                match self.assign(standby, paths, overtaking).await {
                    // The standby has died, or its directory is on another file system. Fall back to a spare.
                    Err(error) if error.code == Code::Internal => {}
                    assigned => return assigned,
                }
            }
            self.assign(self.spares.take().await?, paths, overtaking).await
        })
    }

    fn find<'a>(&'a self, paths: &'a VmPaths) -> BoxFuture<'a, Result<Option<Arc<dyn VmmProcess>>>> {
        Box::pin(async move {
            let asked = exchange::<Status>(&paths.socket, "GET", "/vm", b"null");
            let pid = match timeout(self.scale.of(STATUS_TIMEOUT), asked).await {
                Ok(Ok(status)) => Some(status.pid),
                // There is none, or it is ending, busy or hung.
                _ => listener(paths).context(format!("cannot reach {}", paths.socket.display()))?,
            };
            let Some(pid) = pid else { return Ok(None) };
            match self.attach(pid, paths) {
                Err(_) if listener(paths)?.is_none() => Ok(None),
                attached => attached.map(Some),
            }
        })
    }

    fn attach(&self, pid: u32, paths: &VmPaths) -> Result<Arc<dyn VmmProcess>> {
        Ok(Arc::new(KvmProcess::open(pid, &paths.socket)?))
    }

    fn host_memory(&self) -> Option<HostMemory> {
        HostMemory::read()
    }

    fn keep_spares(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.spares.keep_ready())
    }

    fn prepare_standby(&self, snapshot: PathBuf) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.standbys.prepare(&self.spares, snapshot, self.scale))
    }

    fn dismiss_standby<'a>(&'a self, snapshot: &'a Path) -> BoxFuture<'a, ()> {
        Box::pin(self.standbys.dismiss(snapshot))
    }

    fn dismiss_all(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            tokio::join!(self.spares.dismiss(), self.standbys.dismiss_all());
        })
    }
}

/// Returns whether the process then says that it listens.
async fn send_paths(link: std::os::unix::net::UnixStream, paths: &VmPaths) -> io::Result<bool> {
    link.set_nonblocking(true)?;
    let mut link = BufReader::new(UnixStream::from_std(link)?);
    let paths = vmm::Place { socket: paths.socket.clone(), dir: Some(paths.dir.clone()) };
    link.write_all(format!("{}\n", serde_json::to_string(&paths)?).as_bytes()).await?;
    Ok(link.read_line(&mut String::new()).await? > 0)
}

/// The process that listens on a VM's socket, which must be a VMM.
fn listener(paths: &VmPaths) -> io::Result<Option<u32>> {
    let stream = match connect(&paths.socket) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        stream => stream?,
    };
    let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_nonzero().get().unsigned_abs();
    // A process that is ending has no command line.
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    if arguments.split(|byte| *byte == 0).any(|argument| argument == b"--pool") {
        Ok(Some(pid))
    } else if arguments.is_empty() {
        Ok(None)
    } else {
        Err(io::Error::other("its process does not answer"))
    }
}
