//! What reaches into a running guest: commands, files and services.

mod archives;
pub(crate) mod background;
mod commands;
mod content;
mod files;
mod guarded;
mod journal;
pub(crate) mod link;
mod output;
pub(crate) mod paths;
pub(crate) mod run;
mod services;
mod socket;
mod stream;
mod systemd;
mod terminals;
#[cfg(test)]
mod tests;
mod unattended;
mod watch;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::{IntoParams, PartialSchema};

use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::http::Routes;
pub(crate) use archives::unpack;
pub(crate) use files::{MAX_FILE_BODY_BYTES, write_file};
pub(crate) use guarded::run_in;
pub(crate) use link::{ask, require_full};
pub use output::CollectedOutput;
pub(crate) use run::run_with;
pub(crate) use terminals::SHELL as TERMINAL_SHELL;

pub const USER_HEADER: &str = "X-Freestyle-Vm-Linux-User-Id";

pub(crate) fn routes() -> Routes {
    commands::routes()
        .merge(background::routes())
        .merge(terminals::routes())
        .merge(files::routes())
        .merge(archives::routes())
        .merge(watch::routes())
        .merge(services::routes())
}

pub(crate) fn routes_with_queries() -> Routes {
    files::routes_with_queries()
        .merge(journal::routes_with_queries())
        .merge(background::routes_with_queries())
        .merge(terminals::routes_with_queries())
}

/// The guest's user that a request asks for.
struct AsUser(Option<String>);

impl AsUser {
    /// For a file operation, in which an old agent would ignore the user and act as root.
    fn checked(self, guest: &Guest) -> Result<Option<String>> {
        if self.0.as_ref().is_some_and(|user| user != "root") {
            require_full(guest)?;
        }
        Ok(self.0)
    }
}

impl<S: Sync> FromRequestParts<S> for AsUser {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        named_user(&parts.headers).map(Self)
    }
}

pub(crate) fn named_user(headers: &HeaderMap) -> Result<Option<String>> {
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
