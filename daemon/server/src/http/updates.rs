//! Replies that stream the progress of a build, a pull or an import.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use ramet_base::error::{Error, Result};
use ramet_base::progress::Progress;
use ramet_protocol::api::{Failure, UPDATES_TYPE, Update};
use serde::Serialize;
use tokio::sync::mpsc::Receiver;

/// How long any stream is silent at most, so that no proxy ends it and a client that died is noticed.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Runs a verb, and streams its updates to a client that accepts them. A failure that comes
/// before any update is an ordinary error.
pub async fn with_updates<T, F>(headers: &HeaderMap, verb: impl FnOnce(Progress) -> F) -> Result<Response>
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (progress, mut updates) = Progress::watched();
    let mut result = verb(progress).boxed();
    if !accepts_updates(headers) {
        return Ok(Json(result.await?).into_response());
    }
    let first = tokio::select! {
        biased;
        Some(update) = updates.recv() => update,
        result = &mut result => {
            let result = if updates.is_empty() { Ok(result?) } else { result };
            return Ok(([(CONTENT_TYPE, UPDATES_TYPE)], last_lines(updates, result)).into_response());
        }
    };
    let rest = stream::unfold(Some((updates, result)), |state| async {
        let (mut updates, mut result) = state?;
        Some(tokio::select! {
            biased;
            result = &mut result => (last_lines(updates, result), None),
            Some(update) = updates.recv() => (line(&update), Some((updates, result))),
        })
    });
    let lines = stream::iter([line(&first)]).chain(rest).map(Ok::<_, Infallible>);
    Ok(([(CONTENT_TYPE, UPDATES_TYPE)], Body::from_stream(lines)).into_response())
}

pub fn accepts_updates(headers: &HeaderMap) -> bool {
    headers.get_all(ACCEPT).iter().any(|value| value.to_str().is_ok_and(|types| types.contains(UPDATES_TYPE)))
}

fn last_lines(mut updates: Receiver<Update>, result: Result<impl Serialize>) -> String {
    let last = match result.and_then(|result| serde_json::to_value(result).map_err(Error::internal)) {
        Ok(result) => Update::Done { result },
        Err(Error { code, message }) => {
            Update::Failed(Failure { code, message: message.replace(char::is_control, " ") })
        }
    };
    std::iter::from_fn(|| updates.try_recv().ok()).chain([last]).map(|update| line(&update)).collect()
}

pub fn line(update: &Update) -> String {
    serde_json::to_string(update).unwrap_or_default() + "\n"
}
