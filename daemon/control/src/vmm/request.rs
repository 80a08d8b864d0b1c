//! Requests to a VMM, and giving up on them.
//!
//! No wait for a VMM has a fixed deadline, since a large VM on a slow disk may need minutes. It is given
//! up when the VMM has made no progress for a while, or when a kill or a delete wants the VM's turn. Either
//! fails the verb and leaves the VM alone. The VMM sees the connection close, and drops the request.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::VMM_TIMEOUT_SECONDS;
use ramet_protocol::unix;
use ramet_protocol::vmm::{Status, client};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use super::Vmm;
use crate::error::{Error, Result};
use crate::queue::Overtaking;
use crate::{Daemon, locked};

/// How often a VMM that keeps a verb waiting is asked whether it gets on.
pub(super) const LOOK: Duration = Duration::from_millis(500);
/// Each look takes CPU time from the VMs that are waited for. So the looks are a `LOOK` further apart for each
/// this many waits, and a crowd of stuck VMMs is given up on later than one.
const CROWD: usize = 8;
const LONGEST_LOOK: Duration = Duration::from_secs(4);
/// A VMM without progress for this long is probably stuck, and nothing else should wait behind it.
const SUSPECT: Duration = Duration::from_secs(3);
/// A wait that begins this soon after another goes on counting from where that one stopped.
const SAME_STALL: Duration = Duration::from_secs(5);

/// Each wait for a VMM holds a clone.
static WAITS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

pub(super) fn time_between_looks() -> Duration {
    look_among(Arc::strong_count(&WAITS))
}

fn look_among(waits: usize) -> Duration {
    LOOK.saturating_mul(u32::try_from(1 + waits / CROWD).unwrap_or(u32::MAX)).min(LONGEST_LOOK)
}

/// When to give up on one VM's process.
pub struct Supervision {
    timeout: Duration,
    overtaking: Overtaking,
}

/// For how long a VMM has been seen to make no progress.
#[derive(Default)]
pub struct Stall {
    progress: Option<u64>,
    length: Duration,
    counted_at: Option<Instant>,
}

impl Stall {
    /// A VMM that reports no progress at all is taken to make some, as long as it answers.
    fn note(&mut self, progress: Option<u64>) {
        if std::mem::replace(&mut self.progress, progress) != progress || progress.is_none() {
            self.length = Duration::ZERO;
        }
    }

    /// Time in which the daemon itself did not run is not held against the VMM.
    fn count(&mut self) -> Duration {
        self.length = match self.counted_at.replace(Instant::now()).map(|last| last.elapsed()) {
            Some(gap) if gap < SAME_STALL => self.length + gap.min(2 * LOOK),
            _ => Duration::ZERO,
        };
        self.length
    }
}

impl Vmm {
    /// Call it before the first request that may take long.
    pub fn supervise(&self, daemon: &Daemon, vm: &VmId) {
        self.supervision.get_or_init(|| Supervision {
            timeout: Duration::from_secs(daemon.config.vmm_timeout_seconds),
            overtaking: daemon.queues.overtaking(vm.as_str()),
        });
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: impl Serialize) -> Result<T> {
        self.request("POST", route, &body).await
    }

    pub(super) async fn request<T: DeserializeOwned>(
        &self,
        method: &str,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        match self.unless_stalled(Box::pin(exchange(&self.place.socket, method, route, body))).await? {
            Err(error @ client::Error::Unreachable(_)) => match timeout(self.patience(), self.gone()).await {
                Ok(why) => Err(Error::internal(format!("it {why}"))),
                Err(_) => Err(error.into()),
            },
            reply => {
                locked(&self.stall).length = Duration::ZERO;
                Ok(reply?)
            }
        }
    }

    /// It has no deadline of its own.
    pub(super) async fn status(&self) -> Result<Status> {
        let status: Status = exchange(&self.place.socket, "GET", "/vm", &()).await?;
        locked(&self.stall).note(status.progress);
        self.see(&status);
        Ok(status)
    }

    /// Waits for something that needs the VMM to work, such as an answer of its guest.
    pub async fn unless_stalled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let limit = self.supervision.get().map_or(Duration::from_secs(VMM_TIMEOUT_SECONDS), |it| it.timeout);
        let _waiting = WAITS.clone();
        // One pace for both, or a stall could be counted up between two looks.
        let pace = Mutex::new(time_between_looks());
        let rest = || sleep(*locked(&pace));
        let watch = async {
            loop {
                rest().await;
                *locked(&pace) = time_between_looks();
                // Boxed, as most waits never get here, and every verb's future would be this much larger.
                let _ = Box::pin(self.status()).await;
            }
        };
        let stalled = async {
            // The first look has time to be answered.
            rest().await;
            loop {
                rest().await;
                if locked(&self.stall).count() >= limit {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            done = self.unless_overtaken(work) => done,
            () = stalled => Err(stalled_for(limit, self.pid)),
            never = watch => never,
        }
    }

    /// Gives up if a kill or a delete wants the VM's turn.
    pub async fn unless_overtaken<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(supervision) = self.supervision.get() else { return Ok(work.await) };
        tokio::select! {
            biased;
            () = supervision.overtaking.begun() => Err(overtaken()),
            done = work => Ok(done),
        }
    }

    /// Whether a wait for it has just seen no progress for some seconds.
    pub fn seems_stuck(&self) -> bool {
        let stall = locked(&self.stall);
        stall.length >= SUSPECT && stall.counted_at.is_some_and(|last| last.elapsed() < SAME_STALL)
    }

    pub async fn until_it_seems_stuck(&self) {
        while !self.seems_stuck() {
            sleep(LOOK).await;
        }
    }
}

pub(super) fn overtaken() -> Error {
    Error::new(Code::VmGone, "it is being killed or deleted")
}

pub(super) fn stalled_for(time: Duration, pid: u32) -> Error {
    let message = format!(
        "its VMM (pid {pid}) has made no progress for {} seconds, and is left as it is; try again, or end it \
         with `ramet vm kill`",
        time.as_secs()
    );
    Error::new(Code::VmmStalled, message)
}

/// One request, with no deadline. Dropping it hangs up.
pub(super) async fn exchange<T: DeserializeOwned>(
    socket: &Path,
    method: &str,
    route: &str,
    body: &impl Serialize,
) -> Result<T, client::Error> {
    let body = serde_json::to_vec(body).map_err(io::Error::from)?;
    let mut stream = UnixStream::from_std(connect(socket)?)?;
    stream.write_all(&client::request(method, route, &body)).await?;
    let mut reply = Vec::new();
    // The VMM may close without reading a request that it refuses, which resets the connection.
    let read = stream.read_to_end(&mut reply).await;
    if reply.is_empty() {
        read?;
    }
    client::decode(client::read_reply(&reply[..])?)
}

/// Fails where a blocking connect would wait, as for a process that is stopped and has a full backlog.
pub(super) fn connect(socket: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    unix::with_short_path(socket, |path| Ok(rustix::net::connect(&stream, &SocketAddrUnix::new(path)?)?))?;
    Ok(stream.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count_after(stall: &mut Stall, time: Duration) -> Duration {
        tokio::time::advance(time).await;
        stall.count()
    }

    #[test]
    fn a_crowd_is_looked_at_less_often_but_its_stalls_still_add_up() {
        assert_eq!([1, CROWD, usize::MAX].map(look_among), [LOOK, 2 * LOOK, LONGEST_LOOK]);
        assert!(LONGEST_LOOK < SAME_STALL);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_lasts_while_the_progress_stays_the_same_and_somebody_waits() {
        let mut stall = Stall::default();
        stall.note(Some(7));
        stall.count();
        count_after(&mut stall, LOOK).await;
        stall.note(Some(7));
        assert_eq!(count_after(&mut stall, LOOK).await, 2 * LOOK);
        // The daemon was slow.
        assert_eq!(count_after(&mut stall, 8 * LOOK).await, 4 * LOOK);
        stall.note(Some(8));
        assert_eq!(count_after(&mut stall, LOOK).await, LOOK);
        assert_eq!(count_after(&mut stall, SAME_STALL).await, Duration::ZERO);
    }
}
