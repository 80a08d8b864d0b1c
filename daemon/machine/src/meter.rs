//! The traffic of one VM's process. Its VMM counts and limits what passes the network device; what
//! passes published ports and the gateway goes by vsock, and is counted and limited here.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::api::Traffic;
use ramet_protocol::limits::MAX_PORT_CONNECTIONS;
use ramet_protocol::net::{RateLimits, counter};
use ramet_protocol::vmm::Status;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};

use crate::conversations::Conversations;

/// A limited direction may run ahead by a tenth of a second's bytes, and moves that much at a time.
const BURSTS_PER_SECOND: u32 = 10;

/// The budget that a process's use is charged to.
pub trait Budgeted: Send + Sync {
    /// Charges the use since the last call. `runner` has the VMM's status and its runner's CPU time, or is
    /// `None` if the VMM did not answer.
    fn charge(&self, runner: Option<(&Status, u64)>, port_bytes: u64);

    /// The last charge, for a process that has ended. `network_bytes` is the total that it recorded for its
    /// network device.
    fn charge_last(&self, network_bytes: Option<u64>, port_bytes: u64);

    /// Whether the guest is paused because the budget is used up and the VM could not be suspended.
    fn is_paused(&self) -> bool;

    /// The error for each request once the budget is used up and its grace period is over.
    fn overdue(&self) -> Option<Error>;
}

pub struct Meter {
    /// One permit for each tunnel. The limit leaves some of vsock's connections free for commands.
    pub connections: Arc<Semaphore>,
    /// Set if the VM has a budget.
    pub budget: OnceLock<Arc<dyn Budgeted>>,
    /// Tunnels wait once [`Self::port_bytes`] has reached this count.
    allowance: watch::Sender<u64>,
    /// Zero means no limit.
    bytes_per_second: AtomicU64,
    sent: Direction,
    received: Direction,
    last_unix_millis: AtomicU64,
    /// What the VMM last reported.
    device: Mutex<Traffic>,
    device_awaits_answer: AtomicBool,
    pub conversations: Conversations,
}

#[derive(Default)]
struct Direction {
    bytes: AtomicU64,
    /// The time at which the bytes so far would have finished moving at the limited rate.
    paid_until: Mutex<Option<Instant>>,
}

/// One direction of all of a VM's connections.
pub(crate) struct Throttle<'a>(&'a Meter, &'a Direction);

impl Default for Meter {
    fn default() -> Self {
        Self {
            connections: Arc::new(Semaphore::new(MAX_PORT_CONNECTIONS)),
            budget: OnceLock::new(),
            allowance: watch::Sender::new(u64::MAX),
            bytes_per_second: AtomicU64::new(0),
            sent: Direction::default(),
            received: Direction::default(),
            last_unix_millis: AtomicU64::new(0),
            device: Mutex::default(),
            device_awaits_answer: AtomicBool::new(false),
            conversations: Conversations::default(),
        }
    }
}

impl Meter {
    /// See [`Budgeted::is_paused`].
    pub(crate) fn is_paused_by_budget(&self) -> bool {
        self.budget.get().is_some_and(|budget| budget.is_paused())
    }

    /// Fails with [`Budgeted::overdue`].
    pub fn check_budget(&self) -> Result<()> {
        match self.budget.get().and_then(|budget| budget.overdue()) {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    pub fn limit(&self, limits: &RateLimits) {
        self.bytes_per_second.store(limits.network_bytes_per_second.0, Relaxed);
        for direction in [&self.sent, &self.received] {
            *locked(&direction.paid_until) = None;
        }
    }

    pub fn allow(&self, port_bytes: Option<u64>) {
        self.allowance.send_replace(port_bytes.unwrap_or(u64::MAX));
    }

    /// What has been counted here, in both directions.
    pub fn port_bytes(&self) -> u64 {
        self.sent.bytes.load(Relaxed) + self.received.bytes.load(Relaxed)
    }

    pub(crate) fn to_guest(&self) -> Throttle<'_> {
        Throttle(self, &self.received)
    }

    pub(crate) fn to_client(&self) -> Throttle<'_> {
        Throttle(self, &self.sent)
    }

    pub fn touch(&self) {
        self.last_unix_millis.store(unix_millis(), Relaxed);
    }

    pub(crate) fn update(&self, counters: &BTreeMap<String, u64>) {
        let count = |key| counters.get(key).copied().unwrap_or(0);
        self.device_awaits_answer.store(count(counter::AWAITING) > 0, Relaxed);
        *locked(&self.device) = Traffic {
            sent_bytes: count(counter::SENT_BYTES),
            received_bytes: count(counter::RECEIVED_BYTES),
            refusals: count(counter::REFUSED),
            last_traffic_unix_millis: Some(count(counter::LAST_TRAFFIC_UNIX_MILLIS)).filter(|time| *time > 0),
        };
    }

    /// Whether a request from the guest or to it may be unanswered.
    pub fn awaits_answer(&self) -> bool {
        self.device_awaits_answer.load(Relaxed) || self.conversations.any_awaits_answer()
    }

    pub fn traffic(&self) -> Traffic {
        locked(&self.device).plus(Traffic {
            sent_bytes: self.sent.bytes.load(Relaxed),
            received_bytes: self.received.bytes.load(Relaxed),
            refusals: 0,
            last_traffic_unix_millis: Some(self.last_unix_millis.load(Relaxed)).filter(|time| *time > 0),
        })
    }
}

impl Throttle<'_> {
    /// The most bytes to move at a time.
    pub fn max_chunk(&self) -> u64 {
        match self.0.bytes_per_second.load(Relaxed) {
            0 => u64::MAX,
            rate => rate.div_ceil(BURSTS_PER_SECOND.into()),
        }
    }

    /// Counts some bytes, and returns when the limit lets them go on.
    pub async fn admit(&self, bytes: usize) {
        let Self(meter, direction) = self;
        if meter.budget.get().is_some() {
            let _ = meter.allowance.subscribe().wait_for(|allowance| meter.port_bytes() < *allowance).await;
        }
        direction.bytes.fetch_add(bytes as u64, Relaxed);
        meter.touch();
        let rate = meter.bytes_per_second.load(Relaxed);
        if rate == 0 {
            return;
        }
        let due = {
            let now = Instant::now();
            let mut paid_until = locked(&direction.paid_until);
            let earliest = now.checked_sub(Duration::from_secs(1) / BURSTS_PER_SECOND).unwrap_or(now);
            let start = paid_until.map_or(earliest, |paid| paid.max(earliest));
            *paid_until.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64))
        };
        if due > Instant::now() {
            sleep_until(due).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use ramet_protocol::size::Size;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn connections_share_the_limit_of_their_direction() {
        let meter = Meter::default();
        meter.limit(&RateLimits { network_bytes_per_second: Size(1000), ..RateLimits::default() });
        let send = async |throttle: Throttle| {
            for _ in 0..20 {
                throttle.admit(throttle.max_chunk() as usize).await;
            }
        };
        let start = Instant::now();
        tokio::join!(send(meter.to_guest()), send(meter.to_guest()), send(meter.to_client()));
        assert_eq!(start.elapsed().as_millis() / 100, 39);
        let traffic = meter.traffic();
        assert_eq!((traffic.received_bytes, traffic.sent_bytes), (4000, 2000));
    }
}
