//! Parsers of the values of options.

use std::time::Duration;

use ramet_protocol::duration;

/// `None` is never. A bare `Option` would mean to clap that the option's value may be left out.
#[derive(Clone, Copy)]
pub struct SecondsOrNever(pub Option<u64>);

pub fn parse_seconds_or_never(text: &str) -> Result<SecondsOrNever, &'static str> {
    if text == "never" {
        return Ok(SecondsOrNever(None));
    }
    let seconds = whole_seconds(text).ok_or("write seconds, from 1 up, or never")?;
    Ok(SecondsOrNever(Some(seconds)))
}

/// A duration of a second or more, rounded down.
pub fn whole_seconds(text: &str) -> Option<u64> {
    duration::parse(text).map(|duration| duration.as_secs()).filter(|seconds| *seconds > 0)
}

/// Reads a number of seconds, with no unit, and returns milliseconds.
pub fn parse_wait(text: &str) -> Result<u64, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.and_then(|duration| duration.as_millis().try_into().ok()).ok_or("write a number of seconds")
}

/// As [`parse_wait`], but not zero.
pub fn parse_timeout(text: &str) -> Result<u64, &'static str> {
    parse_wait(text)
        .ok()
        .filter(|milliseconds| *milliseconds > 0)
        .ok_or("write a number of seconds above zero")
}

pub fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_timeout_is_a_positive_number_of_seconds() {
        assert_eq!(super::parse_timeout("1.5"), Ok(1500));
        for text in ["0", "-1", "nan", "inf", "1e30", "2s", ""] {
            assert!(super::parse_timeout(text).is_err(), "{text}");
        }
    }
}
