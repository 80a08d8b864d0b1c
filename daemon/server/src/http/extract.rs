//! Reading a request, with every fault reported as the API's own error.

use axum::body::{Bytes, to_bytes};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::Code;
use ramet_protocol::json::count_values;
use ramet_protocol::limits::{MAX_API_BODY_BYTES, MAX_JSON_VALUES};
use ramet_protocol::text::decode_utf8;
use ramet_store::Attempt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The fields whose null means never.
const NULL_IS_NEVER: [&str; 3] = ["idleTimeoutSeconds", "everySeconds", "maxAgeSeconds"];
/// The field in which every null takes a limit away.
const BUDGET: &str = "budget";
/// How much of a request an error repeats.
const MAX_QUOTED_CHARS: usize = 500;

/// A JSON object, whatever the content type says. No body reads as `{}`, and a null field as absent.
pub struct Body<T>(pub T);

/// As [`Body`], for a type that gives each null a meaning.
pub struct BodyWithNulls<T>(pub T);

/// The parameters in a route's path.
pub struct Params<T>(pub T);

/// The query. `T` denies unknown fields, and a `Vec` in it takes a name that repeats.
pub struct Query<T>(pub T);

/// This try of the request. With an `Idempotency-Key`, all tries give the same ids to what they make.
pub struct CurrentAttempt(pub Attempt);

impl<S: Sync> FromRequestParts<S> for CurrentAttempt {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().map_or_else(Attempt::fresh, Ok).map(Self)
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read_body(request.into_body(), MAX_API_BODY_BYTES).await?).map(Self)
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for BodyWithNulls<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        deserialize(object(&read_body(request.into_body(), MAX_API_BODY_BYTES).await?)?).map(Self)
    }
}

pub async fn read_body(body: axum::body::Body, limit: usize) -> Result<Bytes> {
    to_bytes(body, limit).await.map_err(|error| {
        Error::new(Code::TooLarge, format!("cannot read a body of at most {limit} bytes: {error}"))
    })
}

/// Reads bytes as [`Body`] does.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut value = object(bytes)?;
    drop_nulls(&mut value);
    deserialize(value)
}

fn object(bytes: &[u8]) -> Result<Value> {
    // The parser says where a body is not UTF-8.
    let bytes = decode_utf8(bytes).map_or(bytes, str::as_bytes);
    let bytes = if bytes.trim_ascii().is_empty() { b"{}" } else { bytes };
    if count_values(bytes) > MAX_JSON_VALUES {
        return Err(Error::new(Code::TooLarge, format!("a body holds at most {MAX_JSON_VALUES} values")));
    }
    let value: Value = serde_json::from_slice(bytes)
        .map_err(|error| Error::bad_request(format!("the body is not valid JSON: {error}")))?;
    if !value.is_object() {
        return Err(Error::bad_request("the body must be a JSON object"));
    }
    Ok(value)
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| !value.is_null() || NULL_IS_NEVER.contains(&name.as_str()));
            fields.iter_mut().filter(|(name, _)| *name != BUDGET).for_each(|(_, value)| drop_nulls(value));
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn deserialize<'de, T: Deserialize<'de>>(from: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let field = error.path().to_string();
        let cause = error.inner().to_string();
        match cause.strip_prefix("unknown field `").and_then(|rest| rest.split('`').next()) {
            Some(name) if field.ends_with(name) => unsupported(&field),
            // The path stops at a tagged enum.
            Some(name) => unsupported(format!("{field}.{name}").trim_start_matches('.')),
            None if field == "." => Error::bad_request(format!("{cause:.MAX_QUOTED_CHARS$}")),
            None => Error::bad_request(format!("{field:.MAX_QUOTED_CHARS$}: {cause:.MAX_QUOTED_CHARS$}")),
        }
    })
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = parts.uri.query().unwrap_or_default();
        deserialize(serde_html_form::Deserializer::from_bytes(query.as_bytes())).map(Self)
    }
}

fn unsupported(option: &str) -> Error {
    let option = format!("{option:.MAX_QUOTED_CHARS$}");
    Error::new(Code::UnsupportedOption, format!("the option {option:?} is not supported here; leave it out"))
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(params)| Self(params)).map_err(|fault| Error::bad_request(fault.body_text()))
    }
}

/// For routes that take no query, so that a filter is never silently dropped.
pub async fn refuse_query(request: Request, next: Next) -> Result<Response> {
    match request.uri().query().and_then(|query| query.split(['&', '=']).find(|name| !name.is_empty())) {
        Some(name) => Err(unsupported(name)),
        None => Ok(next.run(request).await),
    }
}
