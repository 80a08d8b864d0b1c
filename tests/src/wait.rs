//! Waiting for a condition, with a timeout.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long any one step may take. It only tells a hang from a busy emulated host, and asserts no speed.
pub const TIMEOUT: Duration = Duration::from_secs(400);

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    let mut interval = Duration::from_millis(5);
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(interval);
        interval = (interval * 2).min(Duration::from_millis(500));
    }
}
