//! Requests to a VMM, and giving up on them.
//!
//! No wait for a VMM has a fixed deadline, since a large VM on a slow disk may need minutes. A wait is given
//! up when the VMM has made no progress for a while, or when a kill or a delete wants the VM's lock. Either
//! fails the verb and leaves the VM as it is. The VMM sees the connection close, and drops the request.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_base::locks::Overtaking;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::vmm::{Status, client};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::Vmm;

/// How often a VMM that keeps a verb waiting is polled for its progress.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Polling takes CPU time from the VMs that are waited for, so the interval grows by [`POLL_INTERVAL`] for
/// each this many waits. Many stuck VMMs are therefore given up on later than one.
const WAITS_PER_STEP: usize = 8;
const LONGEST_POLL_INTERVAL: Duration = Duration::from_secs(4);
/// A VMM without progress for this long is probably stuck, and nothing else should wait behind it.
const STUCK_AFTER: Duration = Duration::from_secs(3);
/// A wait that begins this soon after another goes on counting from where that one stopped.
const SAME_STALL: Duration = Duration::from_secs(5);

/// Counts the waits for all VMMs: each holds a clone.
static WAITS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

pub(super) fn poll_interval() -> Duration {
    poll_interval_among(Arc::strong_count(&WAITS))
}

fn poll_interval_among(waits: usize) -> Duration {
    POLL_INTERVAL
        .saturating_mul(u32::try_from(1 + waits / WAITS_PER_STEP).unwrap_or(u32::MAX))
        .min(LONGEST_POLL_INTERVAL)
}

/// For how long a VMM has been seen to make no progress.
#[derive(Default)]
pub(super) struct Stall {
    progress: Option<u64>,
    length: Duration,
    counted_at: Option<Instant>,
}

impl Stall {
    /// Resets the stall if the progress counter has moved. For a VMM that has no such counter, any answer
    /// resets it.
    fn note(&mut self, progress: Option<u64>) {
        if std::mem::replace(&mut self.progress, progress) != progress || progress.is_none() {
            self.length = Duration::ZERO;
        }
    }

    /// Adds the time since the last call, and returns the stall's length. A long gap means that the daemon
    /// itself did not run, and is not counted in full.
    fn count(&mut self) -> Duration {
        self.length = match self.counted_at.replace(Instant::now()).map(|last| last.elapsed()) {
            Some(gap) if gap < SAME_STALL => self.length + gap.min(2 * POLL_INTERVAL),
            _ => Duration::ZERO,
        };
        self.length
    }
}

impl Vmm {
    /// From now on, each wait for this process ends when a kill or a delete overtakes its VM's lock.
    pub fn give_way_to(&self, overtaking: Overtaking<VmId>) {
        self.overtaking.get_or_init(|| overtaking);
    }

    /// One request, with no deadline. Dropping it hangs up.
    pub(super) async fn exchange<T: DeserializeOwned>(
        &self,
        method: &str,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, client::Error> {
        let body = serde_json::to_vec(body).map_err(io::Error::from)?;
        client::decode(self.process.request(method, route, body).await?)
    }

    pub(super) async fn post<T: DeserializeOwned>(&self, route: &str, body: impl Serialize) -> Result<T> {
        self.request("POST", route, &body).await
    }

    pub(super) async fn request<T: DeserializeOwned>(
        &self,
        method: &str,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        match self.unless_stalled(Box::pin(self.exchange(method, route, body))).await? {
            Err(error @ client::Error::Unreachable(_)) => {
                match timeout(self.answer_timeout(), self.gone()).await {
                    Ok(why) => Err(Error::internal(format!("it {why}"))),
                    Err(_) => Err(error.into()),
                }
            }
            reply => {
                locked(&self.stall).length = Duration::ZERO;
                Ok(reply?)
            }
        }
    }

    /// It has no deadline of its own.
    pub(super) async fn status(&self) -> Result<Status> {
        let status: Status = self.exchange("GET", "/vm", &()).await?;
        locked(&self.stall).note(status.progress);
        self.note_status(&status);
        Ok(status)
    }

    /// Waits for something that needs the VMM to work, such as an answer of its guest.
    pub async fn unless_stalled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let limit = self.stall_timeout;
        let _waiting = WAITS.clone();
        // Both loops share one interval. Otherwise the stall could reach its limit between two polls.
        let pace = Mutex::new(poll_interval());
        let rest = || sleep(*locked(&pace));
        let watch = async {
            loop {
                rest().await;
                *locked(&pace) = poll_interval();
                // Boxed, as most waits never get here, and every verb's future would be this much larger.
                let _ = Box::pin(self.status()).await;
            }
        };
        let stalled = async {
            // Give the first poll time to be answered.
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

    /// Runs `work`, but gives up if a kill or a delete wants the VM's lock.
    pub async fn unless_overtaken<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(overtaking) = self.overtaking.get() else { return Ok(work.await) };
        tokio::select! {
            biased;
            () = overtaking.begun() => Err(overtaken()),
            done = work => Ok(done),
        }
    }

    /// Whether a wait for it has just seen no progress for some seconds.
    pub fn seems_stuck(&self) -> bool {
        let stall = locked(&self.stall);
        stall.length >= STUCK_AFTER && stall.counted_at.is_some_and(|last| last.elapsed() < SAME_STALL)
    }

    pub async fn until_it_seems_stuck(&self) {
        while !self.seems_stuck() {
            sleep(POLL_INTERVAL).await;
        }
    }
}

pub(crate) fn overtaken() -> Error {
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

#[cfg(test)]
mod tests {
    use super::*;

    async fn count_after(stall: &mut Stall, time: Duration) -> Duration {
        tokio::time::advance(time).await;
        stall.count()
    }

    #[test]
    fn a_crowd_is_looked_at_less_often_but_its_stalls_still_add_up() {
        assert_eq!(
            [1, WAITS_PER_STEP, usize::MAX].map(poll_interval_among),
            [POLL_INTERVAL, 2 * POLL_INTERVAL, LONGEST_POLL_INTERVAL]
        );
        assert!(LONGEST_POLL_INTERVAL < SAME_STALL);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_lasts_while_the_progress_stays_the_same_and_somebody_waits() {
        let mut stall = Stall::default();
        stall.note(Some(7));
        stall.count();
        count_after(&mut stall, POLL_INTERVAL).await;
        stall.note(Some(7));
        assert_eq!(count_after(&mut stall, POLL_INTERVAL).await, 2 * POLL_INTERVAL);
        // The daemon was slow.
        assert_eq!(count_after(&mut stall, 8 * POLL_INTERVAL).await, 4 * POLL_INTERVAL);
        stall.note(Some(8));
        assert_eq!(count_after(&mut stall, POLL_INTERVAL).await, POLL_INTERVAL);
        assert_eq!(count_after(&mut stall, SAME_STALL).await, Duration::ZERO);
    }
}
