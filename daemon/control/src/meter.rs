//! The traffic of one VM's process. Its VMM counts and limits what passes the network device; what
//! passes published ports and the gateway goes by vsock, and is counted and limited here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ramet_protocol::api::Traffic;
use ramet_protocol::limits::MAX_PORT_CONNECTIONS;
use ramet_protocol::net::{RateLimits, counter};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};

use crate::budgets::Tab;
use crate::database::unix_millis;
use crate::locked;
use crate::ports::awaiting::Conversations;

/// A limited direction may run ahead by a tenth of a second's bytes, and moves that much at a time.
const BURSTS_PER_SECOND: u32 = 10;

pub struct Meter {
    /// One for each connection. It leaves vsock connections over for commands.
    pub places: Arc<Semaphore>,
    /// Set if the VM has a budget.
    pub tab: OnceLock<Tab>,
    /// The count of [`Self::port_bytes`] at which they wait.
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
    /// When the limit will have caught up with the bytes so far.
    paid_until: Mutex<Option<Instant>>,
}

/// One direction of all of a VM's connections.
pub struct Lane<'a>(&'a Meter, &'a Direction);

impl Default for Meter {
    fn default() -> Self {
        Self {
            places: Arc::new(Semaphore::new(MAX_PORT_CONNECTIONS)),
            tab: OnceLock::new(),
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

    pub fn to_guest(&self) -> Lane<'_> {
        Lane(self, &self.received)
    }

    pub fn to_client(&self) -> Lane<'_> {
        Lane(self, &self.sent)
    }

    pub fn touch(&self) {
        self.last_unix_millis.store(unix_millis(), Relaxed);
    }

    pub fn take_in(&self, counters: &BTreeMap<String, u64>) {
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

impl Lane<'_> {
    /// The most bytes to move at a time.
    pub fn portion(&self) -> u64 {
        match self.0.bytes_per_second.load(Relaxed) {
            0 => u64::MAX,
            rate => rate.div_ceil(BURSTS_PER_SECOND.into()),
        }
    }

    /// Counts some bytes, and returns when the limit lets them go on.
    pub async fn pass(&self, bytes: usize) {
        let Self(meter, direction) = self;
        if meter.tab.get().is_some() {
            let _ = meter.allowance.subscribe().wait_for(|allowance| meter.port_bytes() < *allowance).await;
        }
        direction.bytes.fetch_add(bytes as u64, Relaxed);
        meter.touch();
        let rate = meter.bytes_per_second.load(Relaxed);
        if rate == 0 {
            return;
        }
        let due = {
            let (now, mut paid_until) = (Instant::now(), locked(&direction.paid_until));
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
        let send = async |lane: Lane| {
            for _ in 0..20 {
                lane.pass(lane.portion() as usize).await;
            }
        };
        let start = Instant::now();
        tokio::join!(send(meter.to_guest()), send(meter.to_guest()), send(meter.to_client()));
        assert_eq!(start.elapsed().as_millis() / 100, 39);
        let traffic = meter.traffic();
        assert_eq!((traffic.received_bytes, traffic.sent_bytes), (4000, 2000));
    }
}
