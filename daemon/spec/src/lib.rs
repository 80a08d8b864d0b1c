//! Reads specs, and turns them into build steps. It touches no file and no guest.

mod accounts;
mod dockerfile;
mod files;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod layer;
mod levels;
mod locate;
mod options;
mod packages;
mod parse;
mod plan;
mod repos;
mod services;
mod size;
mod text;
pub mod unit;

pub use layer::{Checkout, GitCredentials, Layer, Step};
pub use options::sizes;
pub use parse::parse;
pub use plan::{Base, DEBIAN_IMAGE, Defaults, Plan, plan};
use ramet_protocol::api::Code;
pub use text::check_env;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// `BadRequest` or `UnsupportedOption`.
    pub code: Code,
    /// One line.
    pub message: String,
}

impl Error {
    fn bad(message: impl Into<String>) -> Self {
        Self { code: Code::BadRequest, message: message.into() }
    }

    fn unsupported(message: impl Into<String>) -> Self {
        Self { code: Code::UnsupportedOption, message: message.into() }
    }

    fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

type Result<T> = std::result::Result<T, Error>;
