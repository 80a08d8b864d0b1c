//! Keeps the wall clock with the real host's, which NTP steers and a laptop's sleep moves on.

use std::time::{Duration, SystemTime};
use std::{io, thread};

use rustix::time::{ClockId, clock_gettime, clock_settime};

use crate::link::{Frame, Link, Message};

const INTERVAL: Duration = Duration::from_secs(2);
/// A smaller error is not worth a step.
const TOLERANCE: Duration = Duration::from_millis(20);

pub fn ask(link: &Link) -> io::Result<()> {
    link.send(&Frame::Message(Message::AskTime { asked: monotonic() }))
}

pub fn keep_asking(link: &Link) {
    while ask(link).is_ok() {
        thread::sleep(INTERVAL);
    }
}

/// Takes the supervisor's answer.
pub fn adjust(asked: Duration, told: Duration) {
    let own = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    if let Some(Ok(time)) = correction(own, told, monotonic().saturating_sub(asked)).map(TryInto::try_into) {
        let _ = clock_settime(ClockId::Realtime, time);
    }
}

/// The true time lies between `told` and one round trip later. A clock outside that span moves to
/// its nearer end, so a late answer can never make the clock worse.
fn correction(own: Duration, told: Duration, round_trip: Duration) -> Option<Duration> {
    let nearest = own.clamp(told, told.saturating_add(round_trip));
    (nearest.abs_diff(own) > TOLERANCE).then_some(nearest)
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clock_that_is_surely_wrong_is_stepped() {
        let ms = Duration::from_millis;
        assert_eq!(correction(ms(1000), ms(9000), ms(5)), Some(ms(9000)));
        assert_eq!(correction(ms(9000), ms(1000), ms(5)), Some(ms(1005)));
        assert_eq!(correction(ms(1010), ms(1000), ms(5)), None);
        assert_eq!(correction(ms(9000), ms(1000), ms(8000)), None);
    }
}
