//! The loop that acts on VMs at times that the database holds, such as alarms and timeouts.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::warn;

use crate::error::Result;
use crate::util::locked;

/// Polling follows a wall clock that is stepped, which one long sleep would not.
const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(30);
const ACTIONS_AT_ONCE: usize = 8;

/// Asks `due` each second, and runs `act` for each VM that it names and that has no action under way.
///
/// An action should hold one of the semaphore's permits during its costly part. If it fails, its error is
/// logged and that VM is skipped for a while. This never returns.
pub async fn run_when_due<F>(due: impl Fn() -> Result<Vec<VmId>>, act: impl Fn(VmId, Arc<Semaphore>) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let under_way = Arc::new(Mutex::new(HashSet::new()));
    let permits = Arc::new(Semaphore::new(ACTIONS_AT_ONCE));
    loop {
        for id in due().unwrap_or_default() {
            if !locked(&under_way).insert(id.clone()) {
                continue;
            }
            let action = act(id.clone(), permits.clone());
            let under_way = under_way.clone();
            tokio::spawn(async move {
                if let Err(error) = action.await
                    && error.code != Code::ShuttingDown
                {
                    warn!("{error}");
                    sleep(RETRY).await;
                }
                locked(&under_way).remove(&id);
            });
        }
        sleep(TICK).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::error::Error;

    /// The seconds at which actions got a permit, in the first 40 seconds of VMs that stay due.
    async fn starts(vms: u8, seconds_each: u64, outcome: Result<()>) -> Vec<u64> {
        let began = Instant::now();
        let starts = Arc::new(Mutex::new(Vec::new()));
        let due = || Ok((0..vms).map(|number| VmId::from_random([number; 6])).collect());
        let act = |_, permits: Arc<Semaphore>| {
            let starts = starts.clone();
            let outcome = outcome.clone();
            async move {
                let _permit = permits.acquire().await;
                locked(&starts).push(began.elapsed().as_secs());
                // It ends between two ticks.
                sleep(Duration::from_secs(seconds_each) - TICK / 2).await;
                outcome
            }
        };
        timeout(Duration::from_secs(40) - TICK / 4, run_when_due(due, act)).await.unwrap_err();
        locked(&starts).clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_vm_has_one_action_at_a_time() {
        assert_eq!(starts(1, 15, Ok(())).await, [0, 15, 30]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_delays_the_next_try_unless_the_daemon_was_shutting_down() {
        assert_eq!(starts(1, 5, Err(Error::internal("no"))).await, [0, 35]);
        assert_eq!(starts(1, 15, Err(Error::new(Code::ShuttingDown, "no"))).await, [0, 15, 30]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_so_many_actions_get_a_permit_at_once() {
        assert_eq!(starts(20, 60, Ok(())).await, [0; ACTIONS_AT_ONCE]);
    }
}
