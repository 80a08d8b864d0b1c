//! The routes that reach into a running guest: commands and files.

mod commands;
mod files;
mod link;
mod output;
mod stream;
#[cfg(test)]
mod tests;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::error::{Error, Result};
use crate::http::Routes;
pub(crate) use link::connect_to_port;
pub use output::CollectedOutput;

const USER_HEADER: &str = "X-Freestyle-Vm-Linux-User-Id";

pub(crate) fn routes() -> Routes {
    commands::routes().merge(files::routes())
}

/// The guest's user that a Freestyle client asks for.
struct AsUser(Option<String>);

impl<S: Sync> FromRequestParts<S> for AsUser {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let user = parts.headers.get(USER_HEADER).map(|user| user.to_str().map(str::to_owned));
        user.transpose()
            .map(Self)
            .map_err(|_| Error::bad_request(format!("{USER_HEADER} is not a user's name")))
    }
}
