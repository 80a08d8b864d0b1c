//! Reading each kind of value in the file. A number may be in quotes or not.

use std::net::SocketAddr;

use ramet_protocol::api::{ChangeLife, Life};
use ramet_protocol::size::{MIB, Size};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::StorageLimit;
use super::suffix::Suffix;

/// Reads a string or an integer with `parse`, and says what was `expected` if that gives nothing.
fn read<'de, D: Deserializer<'de>, T>(
    from: D,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let (parsed, found) = match Value::deserialize(from)? {
        Value::String(text) => (parse(text.trim()), format!("{text:?}")),
        Value::Integer(number) => (parse(&number.to_string()), number.to_string()),
        other => (None, format!("this {}", other.type_str())),
    };
    parsed.ok_or_else(|| Error::custom(format!("expected {expected}, not {found}")))
}

pub fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    read(from, r#"an address like "127.0.0.1:7000""#, |text| text.parse().ok().map(Some))
}

pub fn suffix<'de, D: Deserializer<'de>>(from: D) -> Result<Suffix, D::Error> {
    String::deserialize(from)?.parse().map_err(Error::custom)
}

pub fn storage_limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<StorageLimit>, D::Error> {
    read(from, r#""1%" to "100%", or a size like "20G""#, |text| match text.strip_suffix('%') {
        Some(number) => {
            number.trim().parse().ok().filter(|n| (1..=100).contains(n)).map(StorageLimit::Percent)
        }
        None => parse_size(text).filter(|size| size.0 > 0).map(StorageLimit::Bytes),
    })
    .map(Some)
}

pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Size>, D::Error> {
    read(from, r#"a size like "512M" or "2G""#, |text| parse_size(text).map(Some))
}

/// Refuses a small number with no unit. Whoever writes `90` has left the unit out, and would lose every VM to
/// a limit of 90 bytes.
fn parse_size(text: &str) -> Option<Size> {
    let has_unit = text.ends_with(char::is_alphabetic);
    text.parse().ok().filter(|size: &Size| has_unit || !(1..MIB).contains(&size.0))
}

pub fn seconds<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    read(from, "a number of seconds", parse_seconds)
}

fn whole_seconds(text: &str) -> Option<u64> {
    ramet_protocol::duration::parse(text).filter(|time| time.subsec_nanos() == 0).map(|time| time.as_secs())
}

/// Bounded, so that no deadline that is made from it overflows.
fn parse_seconds(text: &str) -> Option<u64> {
    whole_seconds(text).filter(|seconds| u32::try_from(*seconds).is_ok())
}

pub fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    read(from, "a number of seconds, at least 5", |text| parse_seconds(text).filter(|seconds| *seconds >= 5))
}

pub fn idle_timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let seconds = read(from, r#"a number of seconds, or "never""#, |text| {
        if text.eq_ignore_ascii_case("never") { Some(None) } else { whole_seconds(text).map(Some) }
    })?;
    let change = ChangeLife { idle_timeout_seconds: Some(seconds), ..ChangeLife::default() };
    Life::default().with(&change).map(|_| seconds).map_err(Error::custom)
}

pub fn git_base<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    read(from, r#"a URL like "https://github.com""#, parse_url)
}

pub fn mirror<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    read(from, r#"a URL like "http://mirror.example.com/debian""#, |text| parse_url(text).map(Some))
}

fn parse_url(text: &str) -> Option<String> {
    let url = text.trim_end_matches('/');
    (url.contains("://") && is_one_word(url)).then(|| url.to_owned())
}

pub fn registries<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let hosts = Vec::<String>::deserialize(from)?;
    match hosts.iter().find(|host| !is_one_word(host) || host.contains('/')) {
        Some(host) => Err(Error::custom(format!("expected HOST or HOST:PORT, not {host:?}"))),
        None => Ok(hosts),
    }
}

pub fn origins<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let fault =
        |text| Error::custom(format!(r#"expected an origin like "https://app.example.com", not {text:?}"#));
    Vec::<String>::deserialize(from)?
        .into_iter()
        .map(|text| parse_origin(&text).ok_or_else(|| fault(text)))
        .collect()
}

/// A browser writes one in lower case, and without its scheme's own port.
fn parse_origin(text: &str) -> Option<String> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = text.split_once("://")?;
    let host = match scheme {
        "http" => host.trim_end_matches(":80"),
        "https" => host.trim_end_matches(":443"),
        _ => host,
    };
    let is_plain = |part: &str| {
        !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_:[]".contains(&b))
    };
    (is_plain(scheme) && is_plain(host)).then(|| format!("{scheme}://{host}"))
}

fn is_one_word(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control())
}
