//! Reading a request of the control API.

use ramet_protocol::limits::{DEFAULT_SANDBOX_SECONDS, MAX_SANDBOX_SECONDS};

use crate::e2b::fault::{Fault, Result};
use crate::http::extract::{Body, Params, Query};

/// These three hand their error to the handler, which puts it in E2B's shape.
pub type Id = ramet_base::error::Result<Params<String>>;

pub type Asked<T> = ramet_base::error::Result<Body<T>>;

pub type Filter<T> = ramet_base::error::Result<Query<T>>;

pub fn timeout(seconds: Option<u64>) -> Result<u64> {
    match seconds.unwrap_or(DEFAULT_SANDBOX_SECONDS) {
        seconds @ ..=MAX_SANDBOX_SECONDS => Ok(seconds),
        seconds => Err(Fault::invalid(format!("timeout is at most {MAX_SANDBOX_SECONDS} s, not {seconds}"))),
    }
}
