//! Sums of money and lengths of time as people write them. Both are whole numbers inside.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::duration;

const MONEY_PLACES: i32 = 9;

/// Billionths of whichever currency the operator thinks in. In JSON it is a number or a string, and
/// is written as a string, which no reader rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub u64);

/// Milliseconds. In JSON it is a number of seconds or a string like `2h30m`, and is written as the number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub u64);

impl FromStr for Money {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        decimal(text.trim(), MONEY_PLACES).map(Self).ok_or_else(|| {
            format!("{:?} is not an amount; write one from 0 to 18000000000, like 5 or 0.25", short(text))
        })
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nearest_millis = |length: Duration| ((length.as_nanos() + 500_000) / 1_000_000).try_into().ok();
        duration::parse(text).and_then(nearest_millis).map(Self).ok_or_else(|| {
            format!("{:?} is not a length of time; write one like 90s, 30m or 2h", short(text))
        })
    }
}

fn short(text: &str) -> String {
    text.chars().take(40).collect()
}

/// The number times ten to the `places`, to the nearest whole. Programs print `1.5e-05` too.
fn decimal(text: &str, places: i32) -> Option<u64> {
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let before_point = whole.len() as i64 + i64::from(exponent.parse::<i16>().ok()?) + i64::from(places);
    let digit = |index: i64| {
        let byte = usize::try_from(index).ok().and_then(|index| digits.as_bytes().get(index));
        byte.map_or(0, |byte| u64::from(byte - b'0'))
    };
    let value =
        (0..before_point).try_fold(0u64, |sum, index| sum.checked_mul(10)?.checked_add(digit(index)))?;
    value.checked_add((digit(before_point) >= 5).into())
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.0 / 1_000_000_000;
        let fraction = format!("{:09}", self.0 % 1_000_000_000);
        write!(f, "{whole}.{:0<2}", fraction.trim_end_matches('0'))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hours = self.0 / 3_600_000;
        let minutes = self.0 / 60_000 % 60;
        let millis = self.0 % 60_000;
        for (count, unit) in [(hours, 'h'), (minutes, 'm')].into_iter().filter(|(count, _)| *count > 0) {
            write!(f, "{count}{unit}")?;
        }
        if millis > 0 || self.0 == 0 { write!(f, "{}s", millis as f64 / 1000.0) } else { Ok(()) }
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 % 1000 {
            0 => serializer.serialize_u64(self.0 / 1000),
            _ => serializer.serialize_f64(self.0 as f64 / 1000.0),
        }
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AsText(r#"an amount like "0.25""#, PhantomData))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AsText(r#"a number of seconds, or a time like "30m""#, PhantomData))
    }
}

/// Reads a number by its shortest spelling, so that 0.1 is a tenth.
struct AsText<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for AsText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_amount_reads_the_same() {
        for text in ["0.3", ".3", " 0.300 ", "3e-1", "0.03E+1", "0.30000000000000004", "0.29999999999"] {
            assert_eq!(text.parse(), Ok(Money(300_000_000)), "{text}");
        }
        let read: Vec<Money> = serde_json::from_str(r#"[0.1, "0.000000001", 5]"#).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), r#"["0.10","0.000000001","5.00"]"#);
        assert_eq!(Money(u64::MAX).to_string().parse(), Ok(Money(u64::MAX)));
    }

    #[test]
    fn what_is_negative_too_large_or_no_number_is_refused() {
        for text in
            ["", ".", "-1", "-0.01", "+1", "$5", "1,5", "1.2.3", "NaN", "inf", "1e", "2e10", "1e99999"]
        {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
        for text in ["", "-1", "-1s", "soon", "1e30", "999999999999years"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_span_is_seconds_or_has_units_and_prints_as_it_reads() {
        let read: Vec<Span> = serde_json::from_str(r#"[5400, "5400", "1h30m", "90m", "1.5h"]"#).unwrap();
        assert_eq!(read, [Span(5_400_000); 5]);
        for text in ["0s", "0.25s", "2h", "1h30m", "100h1.5s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
    }
}
