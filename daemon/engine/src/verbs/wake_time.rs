//! Reading the time at which a user wants a VM to wake.

use std::time::Duration;

use ramet_base::clock::{LAST_SECOND, unix_millis};
use ramet_base::error::{Error, Result};

/// The Unix second of a time in RFC 3339, or of `+` and a duration. `None` for `never`.
pub fn parse_alarm(text: &str) -> Result<Option<u64>> {
    if text == "never" {
        return Ok(None);
    }
    let since_epoch = match text.strip_prefix('+') {
        Some(delay) => ramet_protocol::duration::parse(delay)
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

#[cfg(test)]
mod tests {
    use ramet_base::clock::unix_seconds;
    use ramet_protocol::api::{Code, VmState};
    use ramet_store::Alarms;

    use super::*;

    #[test]
    fn a_time_is_absolute_with_any_offset_or_relative() {
        for text in ["2030-01-01T00:00:00Z", "2030-01-01T05:30:00+05:30", "2029-12-31T23:59:59.5Z"] {
            assert_eq!(parse_alarm(text).unwrap(), Some(1_893_456_000), "{text}");
        }
        let before = unix_seconds();
        let second = parse_alarm("+1h").unwrap().unwrap();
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
