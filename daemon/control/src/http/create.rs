//! The routes that build: a VM, and a snapshot from a spec.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use ramet_protocol::api::{Failure, Snapshot, Spec, UPDATES_TYPE, Update, Vm};
use ramet_protocol::limits::MAX_SPEC_BYTES;
use serde::Serialize;
use tokio::sync::mpsc::Receiver;
use utoipa_axum::routes;

use super::Routes;
use super::extract::{parse, read_body};
use crate::Daemon;
use crate::attempt::Attempt;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::verbs::create::{self, Caller};

type Shared = State<Arc<Daemon>>;

/// Every request of Freestyle's clients has it.
const FREESTYLE_HEADER: &str = "x-freestyle-sdk";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_vm)).routes(routes!(create_snapshot))
}

/// Create a VM, building what its spec lacks. The reply comes when a command can run in it.
#[utoipa::path(
    post, path = "/v1/vms", request_body = Spec,
    responses((status = OK, content((Vm = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn create_vm(
    State(daemon): Shared,
    attempt: Attempt,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (spec, is_freestyle) = (read_spec(body).await?, is_freestyle(&headers));
    with_updates(daemon, &headers, move |daemon, progress| {
        create::vm(daemon, spec, Caller { attempt, progress, is_freestyle })
    })
    .await
}

/// Build a snapshot from a spec. The reply comes when it is safe on disk.
#[utoipa::path(
    post, path = "/v1/vms/snapshots", request_body = Spec,
    responses((status = OK, content((Snapshot = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn create_snapshot(
    State(daemon): Shared,
    attempt: Attempt,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (spec, is_freestyle) = (read_spec(body).await?, is_freestyle(&headers));
    with_updates(daemon, &headers, move |daemon, progress| {
        create::snapshot(daemon, spec, Caller { attempt, progress, is_freestyle })
    })
    .await
}

pub(crate) fn is_freestyle(headers: &HeaderMap) -> bool {
    headers.contains_key(FREESTYLE_HEADER)
}

async fn read_spec(body: Body) -> Result<Box<Spec>> {
    parse(&read_body(body, MAX_SPEC_BYTES).await?)
}

/// Carries out a verb, and streams its updates to a client that accepts them. A failure that comes
/// before any update is an ordinary error.
pub(super) async fn with_updates<T, F>(
    daemon: Arc<Daemon>,
    headers: &HeaderMap,
    verb: impl FnOnce(Arc<Daemon>, Progress) -> F + Send + 'static,
) -> Result<Response>
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (progress, mut updates) = Progress::watched();
    let mut result = async move { daemon.carry_out(|daemon| verb(daemon, progress)).await }.boxed();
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

pub(super) fn accepts_updates(headers: &HeaderMap) -> bool {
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

pub(super) fn line(update: &Update) -> String {
    serde_json::to_string(update).unwrap_or_default() + "\n"
}
