//! The time between the exit of a command's process and the end of the command, in which the processes that
//! it left behind pass on the rest of its output.

use std::time::{Duration, Instant};

use ramet_protocol::limits::{BACKGROUND_OUTPUT_SECONDS, FILTER_IDLE_SECONDS, FILTER_SECONDS};

use crate::process::Expectation;

const FIRST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);
/// More than a chain of pipes holds. What comes after this much is a background job's own output.
const BACKGROUND_OUTPUT_BYTES: usize = 1 << 20;

/// The wait for a command's remaining output after its process has exited. Its clocks stop while a slow
/// client holds the output back.
pub struct Drain {
    last_look: Instant,
    interval: Duration,
    expectation: Option<Expectation>,
    total: Duration,
    /// The time since there was last any output, or a filter at work.
    idle: Duration,
    /// The time since a filter was last seen, and the output in that time.
    unsure: Duration,
    unsure_bytes: usize,
}

impl Drain {
    pub fn new(now: Instant) -> Self {
        Self {
            last_look: now,
            interval: Duration::ZERO,
            expectation: None,
            total: Duration::ZERO,
            idle: Duration::ZERO,
            unsure: Duration::ZERO,
            unsure_bytes: 0,
        }
    }

    pub fn next_look(&self) -> Instant {
        self.last_look + self.interval
    }

    pub fn has_filter(&self) -> bool {
        self.expectation >= Some(Expectation::Filter)
    }

    pub fn on_output(&mut self, bytes: usize) {
        self.idle = Duration::ZERO;
        self.unsure_bytes += bytes;
    }

    /// Takes the result of a check of the remaining processes, and returns whether the command is to end now.
    pub fn is_over(&mut self, now: Instant, expectation: Expectation, is_held: bool) -> bool {
        if !is_held {
            let passed = now - self.last_look;
            self.total += passed;
            self.idle += passed;
            self.unsure += passed;
        }
        self.last_look = now;
        self.interval = (self.interval * 2).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
        // Output that is held back may wait in a pipe that no process is seen to be busy with.
        let expectation = if is_held { expectation.max(Expectation::Possible) } else { expectation };
        let before = self.expectation.replace(expectation);
        match expectation {
            // One check can miss data that moves between two processes during it, so two must agree.
            Expectation::Nothing if before == Some(Expectation::Nothing) => return true,
            Expectation::Nothing => self.interval = FIRST_INTERVAL,
            Expectation::Possible => {}
            Expectation::Filter | Expectation::WorkingFilter => {
                self.unsure = Duration::ZERO;
                self.unsure_bytes = 0;
            }
        }
        if expectation == Expectation::WorkingFilter {
            self.idle = Duration::ZERO;
        }
        self.total.as_secs() >= FILTER_SECONDS
            || self.idle.as_secs() >= FILTER_IDLE_SECONDS
            || self.unsure.as_secs() >= BACKGROUND_OUTPUT_SECONDS
            || self.unsure_bytes > BACKGROUND_OUTPUT_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many checks, one a second, the command ends.
    fn seconds(expectation: Expectation, held_seconds: u64) -> u64 {
        let start = Instant::now();
        let mut drain = Drain::new(start);
        let is_over = |second: &u64| {
            drain.is_over(start + Duration::from_secs(*second), expectation, *second <= held_seconds)
        };
        (1..1000).find(is_over).unwrap()
    }

    #[test]
    fn each_wait_has_its_limit_and_a_slow_client_uses_none_of_it() {
        assert_eq!(seconds(Expectation::Nothing, 0), 2);
        assert_eq!(seconds(Expectation::Possible, 0), BACKGROUND_OUTPUT_SECONDS);
        assert_eq!(seconds(Expectation::Filter, 0), FILTER_IDLE_SECONDS);
        assert_eq!(seconds(Expectation::WorkingFilter, 0), FILTER_SECONDS);
        assert_eq!(seconds(Expectation::Nothing, 500), 502);
        assert_eq!(seconds(Expectation::Filter, 500), 500 + FILTER_IDLE_SECONDS);
    }
}
