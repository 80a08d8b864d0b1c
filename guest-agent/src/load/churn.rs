//! Rewriting the same memory again and again, as fast as the guest can.

use std::io;
use std::time::{Duration, Instant};

use super::memory::{Memory, PAGE_BYTES};

/// What is rewritten between two readings of the clock.
const STEP_BYTES: u64 = 32 * PAGE_BYTES;
/// How long an order may have to wait.
const SLICE: Duration = Duration::from_millis(5);

pub struct Churn {
    bytes: u64,
    /// How long a pass over all the bytes takes when nothing is in its way.
    pace: Duration,
    start: Instant,
    last_step: Instant,
    done_bytes: u64,
}

impl Churn {
    /// Makes two passes first: one takes the page faults, and the other sets the pace.
    pub fn start(memory: &mut Memory, bytes: u64) -> io::Result<Self> {
        memory.rewind().dirty(bytes)?;
        let mut trial = Self::new(bytes, Duration::ZERO);
        trial.pass(memory)?;
        Ok(Self::new(bytes, trial.start.elapsed()))
    }

    fn new(bytes: u64, pace: Duration) -> Self {
        let start = Instant::now();
        Self { bytes: bytes.next_multiple_of(STEP_BYTES), pace, start, last_step: start, done_bytes: 0 }
    }

    /// Works for a moment. Returns the longest gap between two steps.
    pub fn slice(&mut self, memory: &mut Memory) -> io::Result<Duration> {
        let end = Instant::now() + SLICE;
        self.work_while(memory, |churn| churn.last_step < end)
    }

    /// Rewrites all the bytes once. Returns the longest gap between two steps.
    pub fn pass(&mut self, memory: &mut Memory) -> io::Result<Duration> {
        let end = self.done_bytes + self.bytes;
        self.work_while(memory, |churn| churn.done_bytes < end)
    }

    /// How much longer the work has taken than it would have at the first pace.
    pub fn lost(&self) -> Duration {
        let passes = self.done_bytes as f64 / self.bytes as f64;
        (self.last_step - self.start).saturating_sub(self.pace.mul_f64(passes))
    }

    fn work_while(&mut self, memory: &mut Memory, goes_on: impl Fn(&Self) -> bool) -> io::Result<Duration> {
        let mut longest_gap = Duration::ZERO;
        while goes_on(self) {
            if self.done_bytes.is_multiple_of(self.bytes) {
                memory.rewind();
            }
            memory.dirty(STEP_BYTES)?;
            self.done_bytes += STEP_BYTES;
            let now = Instant::now();
            longest_gap = longest_gap.max(now - self.last_step);
            self.last_step = now;
        }
        Ok(longest_gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_time_is_what_the_work_done_does_not_account_for() {
        let mut churn = Churn::new(2 * STEP_BYTES, Duration::from_secs(2));
        churn.done_bytes = 3 * STEP_BYTES;
        churn.last_step = churn.start + Duration::from_secs(10);
        assert_eq!(churn.lost(), Duration::from_secs(7));
    }
}
