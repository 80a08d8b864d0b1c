//! `s3://BUCKET/PREFIX`, and the URL of a snapshot under it.

use std::fmt;
use std::str::FromStr;

use ramet_protocol::api::SnapshotId;
use ramet_protocol::limits::MAX_BUCKET_URL_BYTES;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    bucket: String,
    /// With no slash at either end. It may be empty.
    prefix: String,
}

impl Location {
    pub fn bucket(&self) -> &str {
        &self.bucket
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn of_snapshot(&self, id: &SnapshotId) -> String {
        format!("{self}/snapshots/{id}")
    }

    /// Reads what [`Self::of_snapshot`] wrote, or a bare location.
    pub fn with_snapshot(url: &str) -> Result<(Self, Option<SnapshotId>)> {
        let named = url.trim_end_matches('/').rsplit_once('/').and_then(|(rest, id)| {
            Some((
                rest.strip_suffix("/snapshots").filter(|rest| *rest != "s3:/").unwrap_or(rest),
                id.parse().ok()?,
            ))
        });
        match named {
            Some((rest, id)) if rest != "s3:/" => Ok((rest.parse()?, Some(id))),
            _ => Ok((url.parse()?, None)),
        }
    }
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let bad = |fault: &str| {
            // What comes before an `@` would be a password.
            let shown = url.rsplit('@').next().unwrap_or_default();
            Error::Misused(format!("{shown:?} {fault}; write one like s3://my-bucket/ramet"))
        };
        let rest = url.strip_prefix("s3://").ok_or_else(|| bad("is not a bucket's URL"))?;
        let rest = rest.trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |part: &str, others: &str| {
            !matches!(part, "" | "." | "..")
                && part.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        if url.len() > MAX_BUCKET_URL_BYTES {
            Err(bad(&format!("is longer than {MAX_BUCKET_URL_BYTES} bytes")))
        } else if !is_plain(bucket, ".-_") {
            Err(bad("does not begin with a bucket's name"))
        } else if !prefix.is_empty() && !prefix.split('/').all(|part| is_plain(part, ".-_=+,:@() ")) {
            Err(bad(
                "has a prefix with an empty part, or with other than letters, digits, spaces and .-_=+,:@()",
            ))
        } else {
            Ok(Self { bucket: bucket.to_owned(), prefix: prefix.to_owned() })
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}{}{}", self.bucket, if self.prefix.is_empty() { "" } else { "/" }, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshots_url_leads_back_to_its_location() {
        let id = SnapshotId::from_random([1; 6]);
        for url in ["s3://b", "s3://snapshots", "s3://b/x/y", "s3://b/snapshots"] {
            let location: Location = format!("{url}/").parse().unwrap();
            assert_eq!(location.to_string(), url);
            assert_eq!(Location::with_snapshot(url).unwrap(), (location.clone(), None));
            let named = Location::with_snapshot(&location.of_snapshot(&id)).unwrap();
            assert_eq!(named, (location, Some(id.clone())));
        }
        assert_eq!(Location::with_snapshot(&format!("s3://b/x/{id}")).unwrap().1, Some(id));
    }

    #[test]
    fn other_urls_are_refused_and_no_password_is_repeated() {
        let long = format!("s3://b/{}", "x".repeat(600));
        for url in ["", "b", "http://b", "s3://", "s3:///x", "s3://b//x", "s3://b/../x", "s3://b/x?y", &long]
        {
            assert!(url.parse::<Location>().is_err(), "{url}");
        }
        assert!(!"s3://me:hunter2@b".parse::<Location>().unwrap_err().to_string().contains("hunter2"));
    }
}
