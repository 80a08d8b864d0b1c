//! Counts every refusal, and reports as many as a reader can use.

use std::time::{Duration, Instant, SystemTime};

use ramet_protocol::limits::MAX_LOGGED_REFUSALS_PER_SECOND;
use ramet_protocol::net::Refusal;

pub struct Refusals {
    pub count: u64,
    report: Box<dyn FnMut(Refusal) + Send>,
    second_ends: Instant,
    in_this_second: u32,
    skipped: u64,
}

impl Refusals {
    pub fn new(report: Box<dyn FnMut(Refusal) + Send>, now: Instant) -> Self {
        Self { count: 0, report, second_ends: now, in_this_second: 0, skipped: 0 }
    }

    pub fn add(
        &mut self,
        protocol: &str,
        destination: String,
        name: Option<&str>,
        reason: String,
        now: Instant,
    ) {
        self.count += 1;
        if now >= self.second_ends {
            self.second_ends = now + Duration::from_secs(1);
            self.in_this_second = 0;
        }
        if self.in_this_second == MAX_LOGGED_REFUSALS_PER_SECOND {
            self.skipped += 1;
            return;
        }
        self.in_this_second += 1;
        (self.report)(Refusal {
            unix_millis: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            protocol: protocol.to_owned(),
            destination,
            name: name.map(str::to_owned),
            reason,
            skipped: std::mem::take(&mut self.skipped),
        });
    }
}
