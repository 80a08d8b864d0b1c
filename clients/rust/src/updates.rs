//! The reply to a long call, such as a build or a pull: one update a line, and then the result.

use std::io::BufRead;
use std::marker::PhantomData;

use anyhow::{Context, Result, bail};
use ramet_protocol::api::{UPDATES_TYPE, Update};
use serde::de::DeserializeOwned;

use crate::client::UNREADABLE;
use crate::http::connection::Reply;
use crate::http::request::Request;

/// A call that is under way, and ends with a `T`. Dropping it hangs up.
#[must_use]
pub struct Updates<T> {
    reply: Reply,
    result: PhantomData<T>,
}

/// A `POST` that asks for updates.
pub fn request(route: &str) -> Request {
    Request::new("POST", route).header("Accept", UPDATES_TYPE)
}

impl<T: DeserializeOwned> Updates<T> {
    pub(crate) fn new(reply: Reply) -> Self {
        Self { reply, result: PhantomData }
    }

    /// Passes each update but the last to `show`, and returns the result.
    pub fn follow(self, mut show: impl FnMut(Update)) -> Result<T> {
        for line in self.reply.lines() {
            let line = line.context(UNREADABLE)?;
            match serde_json::from_str(&line) {
                Ok(Update::Done { result }) => return serde_json::from_value(result).context(UNREADABLE),
                Ok(Update::Failed(failure)) => return Err(failure.into()),
                Ok(update) => show(update),
                Err(_) => {
                    // An older daemon sends only the result, and a newer one may have other updates.
                    if let Ok(result) = serde_json::from_str(&line) {
                        return Ok(result);
                    }
                }
            }
        }
        bail!("the daemon ended before it had finished")
    }
}
