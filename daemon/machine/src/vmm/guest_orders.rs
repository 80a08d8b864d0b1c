//! What the daemon asks of a guest before it ends its process: its wake requests, a flush, and a shutdown.

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::{Reply, Request, WakeRequests};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{GUEST_FLUSH_SECONDS, GUEST_STOP_SECONDS, MAX_WRITING_FACTOR};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Vmm;
use super::request::stalled_for;
use crate::guest::check_flushed;
use crate::presence::{Gone, Presence};

/// How long a guest that hangs can put off its suspend.
const WAKE_REQUESTS_SECONDS: u64 = 1;

/// How long a guest has to say that it has begun a flush.
const FLUSH_START_SECONDS: u64 = 2;

impl Vmm {
    /// Returns `None` if the guest does not answer in time.
    pub async fn wake_requests(&self) -> Option<WakeRequests> {
        let limit = self.scale.seconds(WAKE_REQUESTS_SECONDS);
        let asked = async { self.open_exchange(limit).await?.ask(&Request::WakeRequests).await };
        match timeout(limit, self.unless_stalled(asked)).await {
            Ok(Ok(Ok(Reply::WakeRequests(requests)))) => Some(requests),
            _ => None,
        }
    }

    /// Has the guest write its dirty pages to its disk, so that the disk is complete without the memory.
    /// A guest that fails to, or takes too long, is only logged: nothing may keep a VM from being suspended.
    /// In a hurry, one that is still writing gets no more time.
    pub async fn flush_guest(&self, is_in_a_hurry: bool) {
        let to_start = self.scale.seconds(FLUSH_START_SECONDS);
        let to_finish = self.scale.seconds(GUEST_FLUSH_SECONDS);
        let flush = async {
            timeout(to_start, self.until_greeted()).await.map_err(|_| self.silent(to_start))??;
            let request = Request::flush_for(self.agent_version());
            let flushed = self.unless_stalled(async {
                let mut agent = self.open_exchange(to_start).await?;
                agent.ask(&request).await?;
                agent.deadline += to_finish * MAX_WRITING_FACTOR;
                agent.next_reply().await
            });
            check_flushed(&flushed.await?.map_err(|error| Error::new(Code::GuestFailed, error))?)
        };
        let flushed = tokio::select! {
            biased;
            hold = self.until_held_up() => Err(hold),
            flushed = flush => flushed,
            () = sleep(to_finish), if is_in_a_hurry => Err(self.silent(to_finish)),
            () = self.until_time_is_up(to_finish) => Err(self.silent(to_finish)),
        };
        if let Err(error) = flushed {
            let folder = self.paths.dir.display();
            warn!(
                "the guest in {folder} has not flushed its disk, so its last writes are only in its memory: {error}"
            );
        }
    }

    /// Returns once the process has ended: true if the guest shut down, false if its power was cut. If it
    /// is the host that keeps the guest from shutting down, this fails, and cuts no power.
    pub async fn shut_down(&self) -> Result<bool> {
        self.intend(Presence::Leaving(Gone::Stopped));
        let limit = self.scale.seconds(GUEST_STOP_SECONDS);
        let asked =
            self.unless_stalled(async { self.open_exchange(limit).await?.ask(&Request::Shutdown).await });
        // The guest may power off before its reply arrives, so only the end of the process counts.
        let ended = async {
            tokio::select! {
                biased;
                _ = async { tokio::join!(asked, self.gone()) } => true,
                () = self.until_time_is_up(limit) => false,
            }
        };
        let (ended, hold) = self.noting_holds(self.unless_stalled(ended)).await;
        let in_time = ended.inspect_err(|_| self.stay())?;
        let obstacle = self.seems_stuck().then(|| stalled_for(limit, self.pid)).or(hold);
        if let Some(obstacle) = obstacle.filter(|_| !in_time) {
            self.stay();
            return Err(obstacle);
        }
        self.kill(Gone::Killed).await;
        Ok(in_time)
    }
}
