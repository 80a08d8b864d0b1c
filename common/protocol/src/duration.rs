//! Lengths of time as people write them.

use std::time::Duration;

/// Reads a number of seconds (`90`, `0.25`) or a time with units (`90s`, `10m`, `2h30m`, `7d`).
/// Zero is a duration. The caller checks the range, and says in its own error what it expected.
pub fn parse(text: &str) -> Option<Duration> {
    let text = text.trim();
    if let Ok(seconds) = text.parse::<u64>() {
        return Some(Duration::from_secs(seconds));
    }
    if let Ok(seconds) = text.parse::<f64>() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    // The library panics on some sums that overflow, so it gets one term at a time.
    let mut total = Duration::ZERO;
    let mut rest = text;
    loop {
        let unit = rest.find(char::is_alphabetic)?;
        let after = rest[unit..].trim_start_matches(char::is_alphabetic);
        let term = &rest[..rest.len() - after.len()];
        total = total.checked_add(humantime::parse_duration(term).ok()?)?;
        if after.is_empty() {
            return Some(total);
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_seconds_or_has_units() {
        for text in ["5400", "+5400", " 5400 ", "5400.0", "5.4e3", "5400s", "90m", "1h30m", "1h 30m", "1.5h"]
        {
            assert_eq!(parse(text), Some(Duration::from_secs(5400)), "{text}");
        }
        for text in ["0.25", ".25", "250ms"] {
            assert_eq!(parse(text), Some(Duration::from_millis(250)), "{text}");
        }
        assert_eq!(parse("0"), Some(Duration::ZERO));
        assert_eq!(parse("18446744073709551615"), Some(Duration::from_secs(u64::MAX)));
    }

    #[test]
    fn what_is_negative_too_large_or_no_time_is_refused() {
        for text in ["", "+", "-1", "-1s", "soon", "s", "NaN", "inf", "1e30", "999999999999years"] {
            assert_eq!(parse(text), None, "{text}");
        }
        assert_eq!(parse("1h30"), None);
        assert_eq!(parse("18446744073709551615s 1000ms"), None);
    }
}
