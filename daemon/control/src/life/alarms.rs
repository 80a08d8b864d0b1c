//! Wakes at a set time. They are in the database, so they outlast the daemon.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use ramet_protocol::api::{Code, VmId, VmState};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::admission;
use crate::database::unix_millis;
use crate::error::{Error, Result};
use crate::verbs::power;
use crate::{Daemon, locked, log};

/// Polling follows a wall clock that is stepped, which one long sleep would not.
const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(30);
const WAKES_AT_ONCE: usize = 8;
/// The last second that RFC 3339 can name.
const LAST_SECOND: u64 = 253_402_300_799;

/// Times are in Unix seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Alarms {
    pub outside: Option<u64>,
    /// As the guest said when it was last suspended.
    pub guest: Option<u64>,
    /// It was not idle for long enough to sleep, and runs again as soon as there is room.
    pub at_once: bool,
}

impl Alarms {
    pub fn first(&self) -> Option<u64> {
        let first = [self.outside, self.guest, self.at_once.then_some(0)].into_iter().flatten().min();
        first.map(|second| second.min(LAST_SECOND))
    }

    /// The alarms that are still to come, for a VM that is awake now.
    pub fn ahead(&self) -> Self {
        let is_ahead = |second: &u64| *second > unix_seconds();
        Self { outside: self.outside.filter(is_ahead), guest: self.guest.filter(is_ahead), at_once: false }
    }

    pub fn describe(&self, state: VmState) -> Option<String> {
        let alarms =
            if state == VmState::Suspended { Self { at_once: false, ..*self } } else { self.ahead() };
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(alarms.first()?);
        Some(humantime::format_rfc3339_seconds(time).to_string())
    }
}

fn unix_seconds() -> u64 {
    unix_millis() / 1000
}

/// The Unix second of a time in RFC 3339, or of `+` and a duration. Nothing for `never`.
pub fn parse_alarm(text: &str) -> Result<Option<u64>> {
    if text == "never" {
        return Ok(None);
    }
    let since_epoch = match text.strip_prefix('+') {
        Some(delay) => humantime::parse_duration(delay)
            .ok()
            .or_else(|| delay.parse().ok().map(Duration::from_secs))
            .and_then(|delay| delay.checked_add(Duration::from_millis(unix_millis()))),
        None => parse_time(text),
    };
    let second = since_epoch.map(|time| time.as_secs().saturating_add((time.subsec_nanos() > 0).into()));
    second.filter(|second| *second <= LAST_SECOND).map(Some).ok_or_else(|| {
        Error::bad_request(format!(
            "{text:?} is no time to wake at; write one like 2030-01-31T09:00:00Z, +30m or never"
        ))
    })
}

fn parse_time(text: &str) -> Option<Duration> {
    let time = time::OffsetDateTime::parse(text, &time::format_description::well_known::Rfc3339).ok()?;
    Some(Duration::new(time.unix_timestamp().try_into().ok()?, time.nanosecond()))
}

pub(super) async fn ring(daemon: Arc<Daemon>) {
    let (ringing, places) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(Semaphore::new(WAKES_AT_ONCE)));
    loop {
        for id in daemon.database.due_vms(unix_seconds()).unwrap_or_default() {
            if !locked(&ringing).insert(id.clone()) {
                continue;
            }
            let (daemon, ringing, place) =
                (daemon.clone(), ringing.clone(), places.clone().acquire_owned().await);
            tokio::spawn(async move {
                let woken = daemon.carry_out(|daemon| wake(daemon, id.clone())).await;
                drop(place);
                if let Some(error) = woken.err().filter(|error| error.code != Code::ShuttingDown) {
                    log(format_args!("cannot wake {id} at its time: {error}"));
                    sleep(RETRY).await;
                }
                locked(&ringing).remove(&id);
            });
        }
        sleep(TICK).await;
    }
}

/// The alarm stays set only if the host was short of something.
async fn wake(daemon: Arc<Daemon>, id: VmId) -> Result<()> {
    let mut turn = daemon.turn(id.as_str()).await?;
    let alarms = turn.vm.alarms;
    let waits_for_room = Alarms { at_once: false, ..alarms } == alarms.ahead();
    if waits_for_room && !(alarms.at_once && admission::has_room(&daemon, &turn.vm)) {
        return Ok(());
    }
    let woken = power::wake(&mut turn).await;
    if let Err(error) = &woken {
        turn.vm.alarms = if matches!(error.code, Code::NoMemory | Code::NoSpace | Code::BucketFailed) {
            alarms
        } else {
            alarms.ahead()
        };
        turn.save()?;
        if error.code == Code::BudgetExceeded {
            // It wakes when the budget is raised.
            return daemon.database.set_held(&id, true);
        }
    }
    woken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_absolute_with_any_offset_or_relative() {
        for text in ["2030-01-01T00:00:00Z", "2030-01-01T05:30:00+05:30", "2029-12-31T23:59:59.5Z"] {
            assert_eq!(parse_alarm(text).unwrap(), Some(1_893_456_000), "{text}");
        }
        let (before, second) = (unix_seconds(), parse_alarm("+1h").unwrap().unwrap());
        assert!((before..=unix_seconds() + 1).contains(&(second - 3600)));
        assert_eq!(parse_alarm("never").unwrap(), None);
        for text in ["", "+", "soon", "2030-01-01", "+18446744073709551615", "+9000years"] {
            assert_eq!(parse_alarm(text).unwrap_err().code, Code::BadRequest, "{text}");
        }
    }

    #[test]
    fn a_wake_uses_up_only_the_alarms_that_are_due() {
        let alarms = Alarms { outside: Some(1), guest: Some(u64::MAX), at_once: true };
        assert_eq!(alarms.first(), Some(0));
        assert_eq!(alarms.ahead(), Alarms { guest: Some(u64::MAX), ..Alarms::default() });
        assert_eq!(alarms.describe(VmState::Running).unwrap(), "9999-12-31T23:59:59Z");
    }
}
