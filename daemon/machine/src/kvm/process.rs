//! One `ramet-vmm`: a socket to drive it by, and a pidfd to know when it ends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_base::proc::{ProcessMemory, cpu_millis, demanded_time};
use ramet_protocol::unix;
use ramet_protocol::vmm::{client, vsock_path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, pidfd_send_signal, waitid,
};
use serde::de::DeserializeOwned;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::vsock::Vsock;
use crate::connector::{Connection, Connector};
use crate::hypervisor::VmmProcess;

pub(super) struct KvmProcess {
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    socket: PathBuf,
    vsock: Vsock,
}

impl KvmProcess {
    pub fn open(pid: u32, socket: &Path) -> Result<Self> {
        let what = format!("cannot watch the VM's process {pid}");
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(|| Error::internal(&what))?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).context(&what)?;
        let pidfd = ramet_base::process::watch(pidfd).context(what)?;
        Ok(Self { pid, pidfd, socket: socket.to_owned(), vsock: Vsock::at(vsock_path(socket)) })
    }
}

impl Connector for KvmProcess {
    fn connect(&self) -> BoxFuture<'_, io::Result<Connection>> {
        self.vsock.connect()
    }
}

impl VmmProcess for KvmProcess {
    fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    fn request<'a>(
        &'a self,
        method: &'a str,
        route: &'a str,
        body: Vec<u8>,
    ) -> BoxFuture<'a, io::Result<(u16, Vec<u8>)>> {
        Box::pin(async move { send(&self.socket, method, route, &body).await })
    }

    fn connect_ahead(&self) {
        self.vsock.dial_ahead();
    }

    fn has_ended(&self) -> bool {
        let mut pidfd = [PollFd::new(&self.pidfd, PollFlags::IN)];
        poll(&mut pidfd, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if self.pidfd.readable().await.is_err() {
                // The runtime is ending, and the process is not.
                std::future::pending::<()>().await;
            }
            // This fails for a fork or an adopted process, which has another parent to reap it.
            let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        })
    }

    fn end_by_force(&self) {
        if !self.has_ended() {
            // Its runner is in its process group, and may be the one that does not obey.
            let _ = kill_process_group(self.pid, Signal::KILL);
        }
        // This fails if it has ended after all.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    fn runner_memory(&self, runner: u32) -> Option<ProcessMemory> {
        ProcessMemory::of(runner)
    }

    fn runner_cpu_millis(&self, runner: u32) -> Option<u64> {
        cpu_millis(runner)
    }

    fn vcpu_demand(&self, runner: u32) -> BoxFuture<'_, Option<Duration>> {
        Box::pin(async move { blocking(move || Ok(demanded_time(runner, "vcpu"))).await.ok() })
    }
}

/// One request, with no deadline. Dropping it hangs up.
pub(super) async fn exchange<T: DeserializeOwned>(
    socket: &Path,
    method: &str,
    route: &str,
    body: &[u8],
) -> Result<T, client::Error> {
    client::decode(send(socket, method, route, body).await?)
}

/// Returns the reply's status and body.
async fn send(socket: &Path, method: &str, route: &str, body: &[u8]) -> io::Result<(u16, Vec<u8>)> {
    let mut stream = UnixStream::from_std(connect(socket)?)?;
    stream.write_all(&client::request(method, route, body)).await?;
    let mut reply = Vec::new();
    // The VMM may close without reading a request that it refuses, which resets the connection.
    let read = stream.read_to_end(&mut reply).await;
    if reply.is_empty() {
        read?;
    }
    client::read_reply(&reply[..])
}

/// Fails where a blocking connect would wait, as for a process that is stopped and has a full backlog.
pub(super) fn connect(socket: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    unix::with_short_path(socket, |path| Ok(rustix::net::connect(&stream, &SocketAddrUnix::new(path)?)?))?;
    Ok(stream.into())
}
