//! Reaching an S3 service.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::client::{HttpClient, HttpConnector};
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use ramet_protocol::api::BucketAccess;
use url::Url;

use crate::{Error, Location, Result};

/// Enough to ride out a dropped connection. A longer outage is the caller's to wait for.
const RETRIES: usize = 3;
const RETRY_TIME: Duration = Duration::from_secs(20);

#[derive(Debug)]
struct Given(HttpClient);

impl HttpConnector for Given {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

/// Sends nothing yet. Without keys the library would ask the cloud's metadata service for some,
/// which only `use_instance_role` allows.
pub fn connect(
    location: &Location,
    access: &BucketAccess,
    use_instance_role: bool,
    http: HttpClient,
) -> Result<Arc<dyn ObjectStore>> {
    let retry =
        RetryConfig { backoff: BackoffConfig::default(), max_retries: RETRIES, retry_timeout: RETRY_TIME };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(location.bucket())
        .with_http_connector(Given(http))
        .with_retry(retry);
    if let Some(endpoint) = &access.endpoint {
        builder = builder.with_endpoint(checked_endpoint(endpoint)?);
    }
    if let Some(region) = &access.region {
        builder = builder
            .with_region(checked(region, "the region", |c| c.is_ascii_alphanumeric() || "-_".contains(c))?);
    }
    let is_visible = |c: char| c.is_ascii_graphic();
    match (&access.access_key_id, &access.secret_access_key) {
        (Some(id), Some(secret)) => {
            builder = builder.with_access_key_id(checked(id, "AWS_ACCESS_KEY_ID", is_visible)?);
            builder = builder.with_secret_access_key(secret);
            if let Some(token) = &access.session_token {
                builder = builder.with_token(checked(token, "AWS_SESSION_TOKEN", is_visible)?);
            }
        }
        (None, None) if use_instance_role => {}
        _ => {
            return Err(Error::Misused(format!(
                "there are no credentials for {location}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )));
        }
    }
    Ok(Arc::new(builder.build().map_err(|error| Error::Misused(error.to_string()))?))
}

/// The library panics on a value that no header or host name can hold.
fn checked<'a>(value: &'a str, what: &str, allows: impl Fn(char) -> bool) -> Result<&'a str> {
    let longest = if what == "the region" { 40 } else { 16 << 10 };
    if (1..=longest).contains(&value.len()) && value.chars().all(allows) {
        Ok(value)
    } else {
        Err(Error::Misused(format!("{what} is too long, or has a character that it cannot have")))
    }
}

pub fn checked_endpoint(text: &str) -> Result<String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.as_str().len() <= 1024
            && url.as_str().chars().all(|c| c.is_ascii_alphanumeric() || ":/.-_[]".contains(c))
    };
    // It is not repeated, as it may hold a password.
    let url = Url::parse(text).ok().filter(is_plain).ok_or_else(|| {
        Error::Misused(
            "the endpoint is not a URL like https://s3.example.com or http://127.0.0.1:8333".into(),
        )
    })?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}
