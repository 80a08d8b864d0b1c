//! Changes of a guest's files, as lines of JSON.

use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::body::Body as Stream;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::{FileWatch, Guest};
use ramet_protocol::api::{WatchFiles, WatchLine};
use ramet_protocol::limits::{DEFAULT_WATCH_SECONDS, MAX_WATCH_SECONDS};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::Instrument;
use utoipa_axum::routes;

use crate::http::extract::{Body, Params};
use crate::http::updates::KEEP_ALIVE;
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(watch_files))
}

/// Watch files for changes
///
/// The reply begins when the watch is in force. Each line is a change, or is empty; the last says
/// why the watch ended. It keeps the VM awake until then.
#[utoipa::path(post, path = "/v1/vms/{id}/watch-files", params(AsUser), request_body = WatchFiles,
    responses((status = OK, content_type = "application/x-ndjson", body = WatchLine)))]
async fn watch_files(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    Body(asked): Body<WatchFiles>,
) -> Result<Response> {
    if asked.timeout_seconds.is_some_and(|seconds| !(1..=MAX_WATCH_SECONDS).contains(&seconds)) {
        return Err(Error::bad_request(format!(
            "timeoutSeconds: a watch lasts 1 to {MAX_WATCH_SECONDS} seconds"
        )));
    }
    let action = "watch files in";
    let guest = server.engine.guest(&vm, action).await?;
    let lines = watch(&guest, user, asked).await.context(format!("cannot {action} {}", guest.label))?;
    let text = stream::unfold(lines, |mut lines| async {
        let line = match timeout(KEEP_ALIVE, lines.recv()).await {
            Ok(line) => serde_json::to_string(&line?),
            Err(_) => Ok(String::new()),
        };
        Some((line.map(|line| line + "\n"), lines))
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Stream::from_stream(text)).into_response())
}

/// The guest is held by a task and not by the reply, so a client that stops reading cannot keep it
/// awake beyond the timeout.
pub(super) async fn watch(
    guest: &Guest,
    user: Option<String>,
    asked: WatchFiles,
) -> Result<mpsc::Receiver<WatchLine>> {
    let path = guest.resolve(user.as_deref(), asked.path.as_deref().unwrap_or_default()).await?;
    // It begins each change's name, so it should have no `./` in it.
    let path = Path::new(&path).components().collect::<PathBuf>().display().to_string();
    let watch = guest.watch(&path, user.as_deref(), asked.recursive.unwrap_or(true)).await?;
    let seconds = asked.timeout_seconds.unwrap_or(DEFAULT_WATCH_SECONDS);
    let (client, lines) = mpsc::channel(1);
    let follow = async move {
        let (code, message) = tokio::select! {
            () = client.closed() => return,
            () = sleep(Duration::from_secs(seconds)) => (None, format!("its {seconds} s are over")),
            ended = forward(watch, &client) => match ended {
                Ok(()) => (None, "the path is gone".into()),
                Err(error) => (Some(error.code), error.message),
            },
        };

        let _ = client.send(WatchLine::End { event_type: "end".into(), filename: path, code, message }).await;
    };
    tokio::spawn(follow.in_current_span());
    Ok(lines)
}

/// Returns when the watched path is gone.
async fn forward(mut watch: FileWatch, client: &mpsc::Sender<WatchLine>) -> Result<()> {
    while let Some(change) = watch.next().await? {
        client.send(WatchLine::Change(change)).await.map_err(Error::bad_request)?;
    }
    Ok(())
}
