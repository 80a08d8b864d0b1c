//! When a running VM was last in use.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::locked;
use ramet_protocol::api::Traffic;
use ramet_protocol::limits::MAX_ANSWER_WAIT;
use tokio::sync::Notify;
use tokio::time::Instant;

pub struct Activity {
    state: Mutex<State>,
    /// Notified when the VM's idle timeout has changed.
    pub rules_changed: Notify,
}

struct State {
    holds: usize,
    last: Instant,
    /// Whether a request was unanswered at the last idle check.
    awaits_answer: bool,
}

/// The VM is in use for as long as this lives.
pub struct Hold(Arc<Activity>);

/// What a VM had done by one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub traffic: Traffic,
    /// How long its vCPUs have run or been runnable. Counting both keeps a busy guest on a crowded host from
    /// seeming idle.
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

    /// How long the VM has been unused. Zero while it is held, or a request is unanswered.
    pub fn quiet_for(&self) -> Duration {
        let state = locked(&self.state);
        if state.holds > 0 || state.is_waiting() { Duration::ZERO } else { state.last.elapsed() }
    }
}

impl State {
    /// Whether an unanswered request still counts as activity. The time limit runs from the last activity, so
    /// heartbeats below the VM's traffic threshold do not renew it.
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
    /// Whether the guest has moved more than `threshold_bytes`, or wanted more than `percent` of a CPU.
    pub fn shows_activity_since(&self, earlier: &Self, threshold_bytes: u64, percent: u32) -> bool {
        let bytes = |traffic: &Traffic| traffic.sent_bytes.saturating_add(traffic.received_bytes);
        let moved = bytes(&self.traffic).saturating_sub(bytes(&earlier.traffic));
        let had_traffic = self.traffic.last_traffic_unix_millis != earlier.traffic.last_traffic_unix_millis;

        had_traffic && moved > threshold_bytes
            || self.cpu.saturating_sub(earlier.cpu) * 100 > (self.at - earlier.at) * percent
    }
}

#[cfg(test)]
mod tests {
    use ramet_protocol::limits::BUSY_CPU_PERCENT;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_quiet_begins_when_the_last_hold_ends() {
        let activity = Arc::new(Activity::default());
        let first = activity.hold();
        let second = activity.hold();
        drop(first);
        tokio::time::advance(Duration::from_secs(9)).await;
        assert_eq!(activity.quiet_for(), Duration::ZERO);
        drop(second);
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(activity.quiet_for(), Duration::from_secs(2));
    }

    #[tokio::test(start_paused = true)]
    async fn an_unanswered_request_is_activity_up_to_its_bound() {
        let activity = Activity::default();
        let second = Duration::from_secs(1);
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
        assert!(!quiet.shows_activity_since(&start, 0, BUSY_CPU_PERCENT));
        assert!(Sample { cpu: Duration::from_millis(200), ..quiet }.shows_activity_since(
            &start,
            0,
            BUSY_CPU_PERCENT
        ));
        let traffic = Traffic { sent_bytes: 100, last_traffic_unix_millis: Some(1), ..Traffic::default() };
        assert!(Sample { traffic, ..quiet }.shows_activity_since(&start, 99, BUSY_CPU_PERCENT));
        assert!(!Sample { traffic, ..quiet }.shows_activity_since(&start, 100, BUSY_CPU_PERCENT));
    }
}
