//! A message and its signature, as <https://www.standardwebhooks.com> specifies them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use percent_encoding::percent_decode_str;
use ramet_base::clock::unix_seconds;
use ramet_base::error::{Error, Result};
use ramet_base::random;
use ramet_protocol::api::EventKind;
use ramet_protocol::limits::{MAX_WEBHOOK_URL_BYTES, WEBHOOK_KEY_BYTES};
use ramet_store::Message;
use reqwest::Url;
use ring::hmac;
use serde_json::json;
use utoipa::PartialSchema;

const SECRET_PREFIX: &str = "whsec_";

/// The request that delivers a message, signed as of now.
pub fn request(message: &Message, url: &str, secret: &str) -> Result<Request<String>> {
    let mut url = parse_url(url)?;
    let time = unix_seconds();
    let signature = hmac::sign(&key(secret)?, format!("{}.{time}.{}", message.id, message.body).as_bytes());
    let mut request = Request::builder()
        .method("POST")
        .header(CONTENT_TYPE, "application/json")
        .header("webhook-id", &message.id)
        .header("webhook-timestamp", time)
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
    if !url.username().is_empty() || url.password().is_some() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
        request = request.header(AUTHORIZATION, format!("Basic {login}"));
        // An HTTP URL can do without both.
        let _ = (url.set_username(""), url.set_password(None));
    }
    request
        .uri(url.as_str())
        .body(message.body.clone())
        .map_err(|error| Error::bad_request(format!("url: {error}")))
}

/// The name of every kind of event.
pub fn kinds() -> Vec<String> {
    let mut schema = json!(EventKind::schema());
    serde_json::from_value(schema["enum"].take()).unwrap_or_default()
}

/// No error quotes the text, which may hold credentials.
pub fn parse_url(text: &str) -> Result<Url> {
    let refuse = |why: &dyn std::fmt::Display| {
        Error::bad_request(format!("url: {why}; expected one like https://example.com/hook"))
    };
    let url = Url::parse(text).map_err(|error| refuse(&error))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(refuse(&"it is neither HTTP nor HTTPS"));
    }
    if url.as_str().len() > MAX_WEBHOOK_URL_BYTES {
        return Err(refuse(&format_args!("it is over {MAX_WEBHOOK_URL_BYTES} bytes long")));
    }
    Ok(url)
}

pub(crate) fn new_secret() -> Result<String> {
    Ok(format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(random::<32>()?)))
}

fn key(secret: &str) -> Result<hmac::Key> {
    match secret.strip_prefix(SECRET_PREFIX).and_then(|text| BASE64_STANDARD.decode(text).ok()) {
        Some(key) if WEBHOOK_KEY_BYTES.contains(&key.len()) => Ok(hmac::Key::new(hmac::HMAC_SHA256, &key)),
        _ => {
            let (least, most) = WEBHOOK_KEY_BYTES.into_inner();
            Err(Error::bad_request(format!(
                "secret: expected {SECRET_PREFIX} and then {least} to {most} bytes in base64"
            )))
        }
    }
}
