//! The wall clock. Timers use tokio's clock, which a test can pause; [`simulate`] makes this one follow it.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

thread_local! {
    /// The wall-clock time at which [`simulate`] was called, and tokio's time then.
    static SIMULATED: Cell<Option<(Duration, Instant)>> = const { Cell::new(None) };
}

/// The time since the Unix epoch.
pub fn since_epoch() -> Duration {
    match SIMULATED.get() {
        Some((wall_clock, at)) => wall_clock + at.elapsed(),
        None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

pub fn unix_millis() -> u64 {
    since_epoch().as_millis() as u64
}

pub fn unix_seconds() -> u64 {
    since_epoch().as_secs()
}

/// The present second, in RFC 3339.
pub fn now() -> String {
    rfc3339(since_epoch())
}

/// Formats a time to the second. One beyond the year 9999, which the format cannot write, is cut to that.
pub fn rfc3339(since_epoch: Duration) -> String {
    let time = SystemTime::UNIX_EPOCH + since_epoch.min(Duration::from_secs(LAST_SECOND));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// The last Unix second that RFC 3339 can name.
pub const LAST_SECOND: u64 = 253_402_300_799;

/// For tests on a single-threaded runtime: from now on, this thread's wall clock advances with tokio's.
pub fn simulate() {
    SIMULATED.set(Some((since_epoch(), Instant::now())));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_simulated_wall_clock_follows_the_timers_of_its_own_thread_only() {
        let day = Duration::from_secs(86_400);
        simulate();
        let start = since_epoch();
        tokio::time::advance(day).await;
        assert_eq!(since_epoch(), start + day);
        assert!(std::thread::spawn(since_epoch).join().unwrap() < start + day);
    }

    #[test]
    fn a_time_beyond_the_format_is_written_as_its_last_second() {
        assert_eq!(rfc3339(Duration::MAX), "9999-12-31T23:59:59Z");
    }
}
