//! Rate limits. A request is never cut up: it passes whole, and those after it wait until it is paid for.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::Error;

/// How much unused time can be saved up.
const BURST: Duration = Duration::from_millis(100);

/// A token bucket, kept as the time up to which its tokens are spent. So it needs no refilling.
#[derive(Default)]
pub struct Bucket {
    /// Zero means no limit.
    per_second: u64,
    spent_until: Option<Instant>,
}

impl Bucket {
    /// A new rate forgives the debt, which a very low one may have made hours long.
    pub fn set_rate(&mut self, per_second: u64) {
        if per_second != self.per_second {
            *self = Self { per_second, spent_until: None };
        }
    }

    pub fn spend(&mut self, amount: u64, now: Instant) {
        if let Some(nanos) = amount.saturating_mul(1_000_000_000).checked_div(self.per_second) {
            let full = now.checked_sub(BURST).unwrap_or(now);
            self.spent_until =
                Some(self.spent_until.map_or(full, |time| time.max(full)) + Duration::from_nanos(nanos));
        }
    }

    /// How long until the next request may pass, if it may not now.
    pub fn wait(&self, now: Instant) -> Option<Duration> {
        self.spent_until.filter(|time| *time > now).map(|time| time - now)
    }
}

/// Gives a device its next turn. It runs only while a request waits.
pub struct Timer {
    timer: OwnedFd,
    pub waits: u64,
}

impl Timer {
    pub fn new() -> Result<Self, Error> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Self {
            timer: timer.map_err(|error| Error::host("create a device's timer")(error.into()))?,
            waits: 0,
        })
    }

    pub fn event(&self) -> RawFd {
        self.timer.as_raw_fd()
    }

    pub fn wake_after(&mut self, wait: Duration) {
        self.waits += 1;
        self.set(wait);
    }

    /// As [`Self::wake_after`], for a wait that no rate limit caused.
    pub fn set(&self, wait: Duration) {
        // A turn for each small request would cost more than the requests.
        let it_value = wait.max(BURST / 20).try_into().unwrap_or_default();
        let time = Itimerspec { it_interval: Default::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)
            .expect("a timer takes any valid time");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_passes_its_rate_and_saves_up_one_burst() {
        let mut bucket = Bucket::default();
        let start = Instant::now();
        bucket.set_rate(1000);
        for idle_seconds in [0, 3600] {
            let mut passed = 0;
            for now in (0..=2000).map(|millis| start + Duration::from_millis(idle_seconds * 1000 + millis)) {
                while bucket.wait(now).is_none() {
                    bucket.spend(10, now);
                    passed += 10;
                }
            }
            assert_eq!(passed, 2000 + 100 + 10);
        }
    }

    #[test]
    fn lifting_a_limit_ends_the_wait() {
        let mut bucket = Bucket::default();
        let now = Instant::now();
        bucket.set_rate(1);
        bucket.spend(u64::MAX, now);
        assert!(bucket.wait(now).is_some());
        bucket.set_rate(0);
        bucket.spend(u64::MAX, now);
        assert_eq!(bucket.wait(now), None);
    }
}
