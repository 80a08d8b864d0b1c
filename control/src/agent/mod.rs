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
use axum::middleware;

use crate::error::{Error, Result};
use crate::http::Routes;
use crate::http::extract::refuse_query;
pub use output::CollectedOutput;

const USER_HEADER: &str = "X-Freestyle-Vm-Linux-User-Id";

pub fn routes() -> Routes {
    commands::routes().merge(files::routes()).route_layer(middleware::from_fn(refuse_query))
}

/// The guest's user that a Freestyle client asks for.
struct AsUser(Option<String>);

impl<S: Sync> FromRequestParts<S> for AsUser {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let user = parts.headers.get(USER_HEADER).map(|user| user.to_str().map(str::to_owned));
        user.transpose().map(Self).map_err(|_| Error::bad_request(format!("{USER_HEADER} is not a user's name")))
    }
}
