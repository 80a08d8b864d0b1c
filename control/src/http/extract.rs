//! Reading a request, with every fault reported as the API's own error.

use axum::body::to_bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use ramet_protocol::api::Code;
use ramet_protocol::limits::MAX_API_BODY_BYTES;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

/// A JSON object, whatever the content type says. No body reads as `{}`, and a null field as absent.
pub struct Body<T>(pub T);

/// The parameters in a route's path.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = to_bytes(request.into_body(), MAX_API_BODY_BYTES).await.map_err(|error| {
            Error::new(
                Code::TooLarge,
                format!("cannot read a body of at most {MAX_API_BODY_BYTES} bytes: {error}"),
            )
        })?;
        parse(&bytes).map(Self)
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = if bytes.trim_ascii().is_empty() { b"{}" } else { bytes };
    let value = serde_json::from_slice(bytes)
        .map_err(|error| Error::bad_request(format!("the body is not valid JSON: {error}")))?;
    let Value::Object(mut fields) = value else {
        return Err(Error::bad_request("the body must be a JSON object"));
    };
    fields.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| {
        let (field, cause) = (error.path().to_string(), error.inner().to_string());
        if cause.starts_with("unknown field") {
            unsupported(&field)
        } else if field == "." {
            Error::bad_request(cause)
        } else {
            Error::bad_request(format!("{field}: {cause}"))
        }
    })
}

fn unsupported(option: &str) -> Error {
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
