//! Reaching an S3 service.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::client::{HttpClient, HttpConnector};
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use ramet_protocol::api::BucketAccess;
use url::Url;

use crate::{Error, Location, Result, Role};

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

/// Sends nothing yet. `role` is used only if `access` has no keys. With neither, no cloud is asked for any.
pub fn connect(
    location: &Location,
    access: &BucketAccess,
    role: Option<&Role>,
    http: HttpClient,
) -> Result<Arc<dyn ObjectStore>> {
    let retry =
        RetryConfig { backoff: BackoffConfig::default(), max_retries: RETRIES, retry_timeout: RETRY_TIME };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(location.bucket())
        .with_http_connector(Given(http))
        // Not every service has S3's bulk call, and Ramet deletes one object at a time anyway.
        .with_disable_bulk_delete(true)
        .with_retry(retry);
    if let Some(endpoint) = &access.endpoint {
        let endpoint = checked_endpoint(endpoint)?;
        builder = match virtual_host(&endpoint, location.bucket()) {
            Some(endpoint) => builder.with_endpoint(endpoint).with_virtual_hosted_style_request(true),
            None => builder.with_endpoint(endpoint),
        };
    }
    if let Some(region) = &access.region {
        builder = builder
            .with_region(checked(region, "the region", |c| c.is_ascii_alphanumeric() || "-_".contains(c))?);
    }
    let is_visible = |c: char| c.is_ascii_graphic();
    match (&access.access_key_id, &access.secret_access_key, role) {
        (Some(id), Some(secret), _) => {
            builder = builder.with_access_key_id(checked(id, "AWS_ACCESS_KEY_ID", is_visible)?);
            builder = builder.with_secret_access_key(secret);
            if let Some(token) = &access.session_token {
                builder = builder.with_token(checked(token, "AWS_SESSION_TOKEN", is_visible)?);
            }
        }
        (None, None, Some(role)) => {
            let credentials = role.credentials(builder.clone())?;
            builder = builder.with_credentials(credentials);
        }
        _ => {
            return Err(Error::Misused(format!(
                "there are no credentials for {location}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )));
        }
    }
    Ok(Arc::new(builder.build().map_err(|error| Error::Misused(error.to_string()))?))
}

/// The endpoint with the bucket in its host name, if it is one of Alibaba's, which refuse it in the path.
fn virtual_host(endpoint: &str, bucket: &str) -> Option<String> {
    let (scheme, host) = endpoint.split_once("://")?;
    let is_alibaba =
        host.ends_with(".aliyuncs.com") && (host.starts_with("oss-") || host.starts_with("s3.oss-"));
    if !is_alibaba {
        return None;
    }
    checked_endpoint(&format!("{scheme}://{bucket}.{host}")).ok()
}

/// The library panics on a value that no header or host name can hold.
pub(crate) fn checked<'a>(value: &'a str, what: &str, allows: impl Fn(char) -> bool) -> Result<&'a str> {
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
    // The error does not quote the URL, which may hold a password.
    let url = Url::parse(text).ok().filter(is_plain).ok_or_else(|| {
        Error::Misused(
            "the endpoint is not a URL like https://s3.example.com or http://127.0.0.1:8333".into(),
        )
    })?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_alibaba_gets_the_bucket_in_the_host_name() {
        let named = "https://b.oss-cn-beijing.aliyuncs.com";
        assert_eq!(virtual_host("https://oss-cn-beijing.aliyuncs.com", "b").as_deref(), Some(named));
        assert_eq!(virtual_host(named, "b"), None);
        assert_eq!(virtual_host("https://oss-1.example.com", "b"), None);
    }
}
