//! The header that names a user of the guest.

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::USER_HEADER;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::{IntoParams, PartialSchema};

/// The guest's user that a request asks for.
pub struct AsUser(pub Option<String>);

impl<S: Sync> FromRequestParts<S> for AsUser {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        named_user(&parts.headers).map(Self)
    }
}

pub fn named_user(headers: &HeaderMap) -> Result<Option<String>> {
    match headers.get_all(USER_HEADER).iter().map(|user| user.to_str().ok()).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [Some(user)] if !user.is_empty() => Ok(Some(user.to_owned())),
        _ => Err(Error::bad_request(format!("{USER_HEADER} is not one user's name"))),
    }
}

impl IntoParams for AsUser {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let header = ParameterBuilder::new().name(USER_HEADER).parameter_in(ParameterIn::Header);
        let header = header.description(Some("Act as this `USER[:GROUP]` of the guest."));
        vec![header.schema(Some(String::schema())).build()]
    }
}
