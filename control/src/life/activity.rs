//! When a running VM was last in use.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::Traffic;
use ramet_protocol::limits::BUSY_CPU_PERCENT;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::locked;

pub struct Activity {
    state: Mutex<State>,
    /// Told when the VM's idle timeout has changed.
    pub rules_changed: Notify,
}

struct State {
    holds: usize,
    last: Instant,
}

/// The VM is in use for as long as this lives.
pub struct Hold(Arc<Activity>);

/// What a VM had done by one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub traffic: Traffic,
    /// How long its vCPUs have run, or waited to. A crowded host makes no guest look idle.
    pub cpu: Duration,
}

impl Default for Activity {
    fn default() -> Self {
        Self { state: Mutex::new(State { holds: 0, last: Instant::now() }), rules_changed: Notify::new() }
    }
}

impl Activity {
    pub fn hold(self: &Arc<Self>) -> Hold {
        locked(&self.state).holds += 1;
        Hold(self.clone())
    }

    pub fn touch(&self) {
        locked(&self.state).last = Instant::now();
    }

    /// Zero while it is held.
    pub fn quiet_for(&self) -> Duration {
        let state = locked(&self.state);
        if state.holds > 0 { Duration::ZERO } else { state.last.elapsed() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = locked(&self.0.state);
        *state = State { holds: state.holds - 1, last: Instant::now() };
    }
}

impl Sample {
    /// On an emulated host, even a guest's timer ticks take a good part of a CPU.
    pub fn shows_activity_since(&self, earlier: &Self, threshold_bytes: u64, emulated: bool) -> bool {
        let bytes = |traffic: &Traffic| traffic.sent_bytes.saturating_add(traffic.received_bytes);
        let moved = bytes(&self.traffic).saturating_sub(bytes(&earlier.traffic));
        let had_traffic = self.traffic.last_traffic_unix_millis != earlier.traffic.last_traffic_unix_millis;
        let percent = if emulated { 5 * BUSY_CPU_PERCENT } else { BUSY_CPU_PERCENT };
        had_traffic && moved > threshold_bytes
            || self.cpu.saturating_sub(earlier.cpu) * 100 > (self.at - earlier.at) * percent
    }
}

/// The time that a process's threads with this prefix to their names have run or been ready to.
/// Every kernel with KVM keeps these figures.
pub fn demanded_time(pid: u32, prefix: &str) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    let nanos = threads.filter(|thread| read(thread, "comm").starts_with(prefix)).map(|thread| {
        read(&thread, "schedstat").split(' ').take(2).filter_map(|word| word.parse::<u64>().ok()).sum::<u64>()
    });
    Duration::from_nanos(nanos.sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_quiet_begins_when_the_last_hold_ends() {
        let activity = Arc::new(Activity::default());
        let (first, second) = (activity.hold(), activity.hold());
        drop(first);
        tokio::time::advance(Duration::from_secs(9)).await;
        assert_eq!(activity.quiet_for(), Duration::ZERO);
        drop(second);
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(activity.quiet_for(), Duration::from_secs(2));
    }

    #[test]
    fn traffic_over_the_threshold_and_busy_vcpus_are_activity() {
        let start = Sample { at: Instant::now(), traffic: Traffic::default(), cpu: Duration::ZERO };
        let quiet = Sample { at: start.at + Duration::from_secs(1), cpu: Duration::from_millis(20), ..start };
        assert!(!quiet.shows_activity_since(&start, 0, false));
        assert!(Sample { cpu: Duration::from_millis(200), ..quiet }.shows_activity_since(&start, 0, false));
        let traffic = Traffic { sent_bytes: 100, last_traffic_unix_millis: Some(1), ..Traffic::default() };
        assert!(Sample { traffic, ..quiet }.shows_activity_since(&start, 99, false));
        assert!(!Sample { traffic, ..quiet }.shows_activity_since(&start, 100, false));
    }
}
