//! When a request to a registry is tried again, and how long after.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, thread};

use anyhow::{Error, Result, ensure};
use ramet_protocol::fetch::Progress;
use ramet_protocol::limits::{MAX_REGISTRY_RETRIES, MAX_REGISTRY_WAIT};
use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::stream::Watcher;

/// It doubles with each retry.
const FIRST_DELAY: Duration = Duration::from_millis(500);

/// A failure that may pass. No other error is retried.
#[derive(Debug)]
pub struct Transient {
    pub message: String,
    /// How long the registry asked us to wait.
    pub retry_after: Option<Duration>,
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Transient {}

/// The retries of one manifest or blob, including those of the login that it needs.
pub struct Retries<'a> {
    watcher: Watcher<'a>,
    count: u32,
    waited: Duration,
}

impl<'a> Retries<'a> {
    pub fn new(watcher: Watcher<'a>) -> Self {
        Self { watcher, count: 0, waited: Duration::ZERO }
    }

    pub fn run<T>(&mut self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => self.wait_after(error)?,
            }
        }
    }

    /// Sleeps until the next try is due, or fails if there is to be none.
    pub fn wait_after(&mut self, error: Error) -> Result<()> {
        let delay = self.next_delay(error.downcast()?)?;
        let message = format!("trying the registry again in {}", roughly(delay));
        (self.watcher)(Progress { message, ..Progress::default() });
        thread::sleep(delay);
        Ok(())
    }

    fn next_delay(&mut self, failure: Transient) -> Result<Duration> {
        ensure!(self.count < MAX_REGISTRY_RETRIES, "{failure}; gave up after {} tries", self.count + 1);
        let delay = failure.retry_after.unwrap_or_else(|| with_jitter(FIRST_DELAY * (1 << self.count)));
        self.count += 1;
        self.waited = self.waited.saturating_add(delay);
        ensure!(self.waited <= MAX_REGISTRY_WAIT, "{failure}; try again in {}", roughly(delay));
        Ok(delay)
    }
}

/// The header holds seconds or a date. A date that has passed is ignored, since the clocks may differ.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}

/// Adds up to a quarter, so that hosts that failed together do not come back together.
fn with_jitter(delay: Duration) -> Duration {
    let noise = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_micros() % 250;
    delay + delay * noise / 1000
}

fn roughly(time: Duration) -> String {
    match time.as_secs_f64().ceil() as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} minutes", seconds.div_ceil(60)),
        seconds => format!("{} hours", seconds.div_ceil(3600)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(retry_after: Option<Duration>) -> Transient {
        Transient { message: "busy".into(), retry_after }
    }

    #[test]
    fn delays_double_until_the_retries_run_out() {
        let mut retries = Retries::new(&|_| ());
        for least in [500, 1000, 2000, 4000, 8000] {
            let delay = retries.next_delay(busy(None)).unwrap();
            assert!((least..least * 5 / 4).contains(&delay.as_millis()), "{delay:?}");
        }
        assert_eq!(retries.next_delay(busy(None)).unwrap_err().to_string(), "busy; gave up after 6 tries");
    }

    #[test]
    fn the_waits_that_a_registry_asks_for_are_limited_in_sum() {
        let minute = Duration::from_secs(60);
        for last in [minute, Duration::MAX] {
            let mut retries = Retries::new(&|_| ());
            assert_eq!(retries.next_delay(busy(Some(minute))).unwrap(), minute);
            assert_eq!(retries.next_delay(busy(Some(minute))).unwrap(), minute);
            assert!(retries.next_delay(busy(Some(last))).unwrap_err().to_string().contains("try again in"));
        }
    }

    #[test]
    fn a_retry_after_that_makes_no_sense_is_ignored() {
        for text in
            ["", "-1", "soon", "1e99", "Thu, 01 Jan 1970 00:00:00 GMT", "Mon, 99 Jan 9999 00:00:00 GMT"]
        {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(retry_after(&headers), None, "{text}");
        }
    }
}
