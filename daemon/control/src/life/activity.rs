//! When a running VM was last in use.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::Traffic;
use ramet_protocol::limits::{BUSY_CPU_PERCENT, MAX_ANSWER_WAIT};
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
    /// As of the last idle check.
    awaits_answer: bool,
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
        let state = State { holds: 0, last: Instant::now(), awaits_answer: false };
        Self { state: Mutex::new(state), rules_changed: Notify::new() }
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

    /// Records whether a request is unanswered. The end of a wait is activity, as the guest may act on it.
    pub fn set_awaits_answer(&self, awaits_answer: bool) {
        let mut state = locked(&self.state);
        if state.is_waiting() && !awaits_answer {
            state.last = Instant::now();
        }
        state.awaits_answer = awaits_answer;
    }

    /// Zero while it is held, or a request is unanswered.
    pub fn quiet_for(&self) -> Duration {
        let state = locked(&self.state);
        if state.holds > 0 || state.is_waiting() { Duration::ZERO } else { state.last.elapsed() }
    }
}

impl State {
    /// The bound counts from the last activity, so heartbeats below the VM's threshold do not renew it.
    fn is_waiting(&self) -> bool {
        self.awaits_answer && self.last.elapsed() < MAX_ANSWER_WAIT
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = locked(&self.0.state);
        state.holds -= 1;
        state.last = Instant::now();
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

    #[tokio::test(start_paused = true)]
    async fn an_unanswered_request_is_activity_up_to_its_bound() {
        let (activity, second) = (Activity::default(), Duration::from_secs(1));
        activity.set_awaits_answer(true);
        tokio::time::advance(MAX_ANSWER_WAIT - second).await;
        assert_eq!(activity.quiet_for(), Duration::ZERO);
        activity.set_awaits_answer(false);
        tokio::time::advance(second).await;
        assert_eq!(activity.quiet_for(), second);

        activity.set_awaits_answer(true);
        tokio::time::advance(MAX_ANSWER_WAIT).await;
        assert_eq!(activity.quiet_for(), MAX_ANSWER_WAIT + second);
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
