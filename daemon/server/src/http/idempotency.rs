//! `Idempotency-Key`: a request takes effect once, however often it is sent.
//!
//! A key is recorded before its request does anything, in the same log as all that the request then
//! makes, so a power cut cannot keep a VM and lose its key. A try that leaves no reply, because it
//! failed or the daemon died, is followed by another with the same [`Attempt`] ids.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use ramet_access::ActiveGrant;
use ramet_base::actor::Actor;
use ramet_base::error::{Error, Result};
use ramet_base::locks::ExclusiveLock;
use ramet_protocol::api::{Code, Failure, UPDATES_TYPE, USER_HEADER, Update};
use ramet_protocol::limits::{MAX_API_BODY_BYTES, MAX_IDEMPOTENCY_KEY_BYTES};
use ramet_store::requests::RequestRecord;
use serde_json::Value;
use tokio::sync::mpsc;
use tracing::Instrument;

use super::auth::Rights;
use super::extract::{parse, read_body};
use super::guest::files::MAX_FILE_BODY_BYTES;
use super::replies::StoredReplies;
use super::updates::{accepts_updates, line};
use crate::idempotency::{KEY_HEADER, KeyedRequest};

pub const REPLAYED_HEADER: &str = "Idempotent-Replayed";
const JSON: &str = "application/json";
/// The POSTs that only wait or read.
const READ_ONLY_POSTS: [&str; 3] = ["/await", "/verify", "/watch-files"];
/// Its body is too large to hold, so its length is compared in its place.
const UPLOAD_ROUTE: &str = "/v1/images/import";
/// The routes that stream their updates to a client that accepts them.
const STREAMING_ROUTES: [&str; 4] = ["/v1/vms", "/v1/vms/snapshots", "/v1/images/pull", UPLOAD_ROUTE];
/// A repeat of these finds the VMs by their ids, so their replies do not wait for their copy to be durable.
const ROUTES_THAT_MAKE_VMS: [&str; 2] = ["/v1/vms", "/v1/vms/{id}/fork"];
/// How long a client that does not read a streamed reply can hold up its own repeat.
const READER_TIMEOUT: Duration = Duration::from_secs(60);

/// In a reply's extensions: it must not be stored.
#[derive(Clone)]
pub struct HoldsSecret;

pub fn takes_key(method: &Method, route: &str) -> bool {
    // A snapshot brings its own id, so a second import makes nothing.
    !method.is_safe()
        && route != super::export::IMPORT
        && !READ_ONLY_POSTS.iter().any(|end| route.ends_with(end))
}

pub async fn once(
    State(replies): State<Arc<StoredReplies>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let route = request.extensions().get().map_or("", MatchedPath::as_str);
    if !takes_key(request.method(), route) {
        return Ok(next.run(request).await);
    }
    let is_upload = route == UPLOAD_ROUTE;
    let streams = STREAMING_ROUTES.contains(&route);
    let needs_flush = !ROUTES_THAT_MAKE_VMS.contains(&route);
    let Some(key) = key_of(request.headers())? else { return Ok(next.run(request).await) };
    // A token may have many more other requests at once than file requests, so those must be smaller.
    let is_small = request.extensions().get::<ActiveGrant>().is_some() && !route.contains("/files/");
    let limit = if is_small { MAX_API_BODY_BYTES } else { MAX_FILE_BODY_BYTES };
    let (mut head, body) = request.into_parts();
    let Ok(rights) = Rights::from_request_parts(&mut head, &()).await;
    let (request, body) = if is_upload {
        let length = head.headers.get(CONTENT_LENGTH).map_or(&[][..], |length| length.as_bytes());
        (identify(&key, &head, length), body)
    } else {
        let bytes = read_body(body, limit).await?;
        (identify(&key, &head, &bytes), bytes.into())
    };

    // Another request with this key is refused at once, and the same one waits.
    replies.check(&request)?;
    let audience = replies.audiences.of(&request.key);
    let _attendance = audience.attend();
    let (lock, earlier) = replies.claim(&request).await?;
    // A reply that was not kept may hold a secret that has been changed since.
    let was_answered = earlier.as_ref().is_some_and(|record| record.status.is_some());
    let attempt = match earlier {
        Some(RequestRecord { status: Some(status), reply: Some(reply), .. }) => {
            return replay(&head.headers, status, reply, streams);
        }
        // A guest may still have a command's result. Nothing else can be asked for again.
        Some(RequestRecord { status: Some(status), sent: false, .. }) => {
            let message = format!("this request was answered with HTTP {status}, and that reply is not kept");
            return Err(Error::new(Code::KeyConflict, message));
        }
        Some(record) => replies.retry(&record),
        None => replies.begin(&request)?,
    };
    head.extensions.insert(attempt);
    // In a task of its own, so that the reply is stored even if the client leaves.
    let answer = async move {
        let reply = tokio::select! {
            biased;
            error = rights.revoked() => return Err(error),
            reply = audience.scope(next.run(Request::from_parts(head, body))) => reply,
        };
        if was_answered {
            Ok(reply)
        } else if reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == JSON) {
            store(&replies, &request.key, reply, needs_flush).await
        } else {
            Ok(reply.map(|body| drain(replies, request.key, body, lock, needs_flush)))
        }
    };
    tokio::spawn(Actor::current().scope(answer).in_current_span()).await.map_err(Error::internal)?
}

async fn store(replies: &StoredReplies, key: &str, reply: Response, needs_flush: bool) -> Result<Response> {
    let (head, body) = reply.into_parts();
    let body = to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
    if head.status.is_success() || is_lasting_failure(&body) {
        let is_kept = head.extensions.get::<HoldsSecret>().is_none();
        replies.finish(key, head.status, is_kept.then_some(&body), needs_flush).await;
    }
    Ok(Response::from_parts(head, body.into()))
}

/// A stream of updates is read to its end, with or without its client, and a repeat waits until
/// then. Only its result is stored.
fn drain(
    replies: Arc<StoredReplies>,
    key: String,
    body: Body,
    lock: ExclusiveLock,
    needs_flush: bool,
) -> Body {
    let (sender, mut receiver) = mpsc::channel(1);
    let drain = async move {
        let mut chunks = body.into_data_stream();
        let mut client = Some(sender);
        while let Some(Ok(chunk)) = chunks.next().await {
            let last_line = chunk.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
            if let Ok(Update::Done { result }) = serde_json::from_slice(last_line) {
                replies.finish(&key, StatusCode::OK, Some(result.to_string().as_bytes()), needs_flush).await;
            }
            if let Some(sender) = &client
                && sender.send_timeout(Ok::<_, Infallible>(chunk), READER_TIMEOUT).await.is_err()
            {
                client = None;
            }
        }
        drop(lock);
    };
    tokio::spawn(drain.in_current_span());
    Body::from_stream(stream::poll_fn(move |context| receiver.poll_recv(context)))
}

fn replay(request: &HeaderMap, status: u16, reply: Vec<u8>, can_stream: bool) -> Result<Response> {
    let status = StatusCode::from_u16(status).map_err(Error::internal)?;
    let (kind, reply) = if can_stream && status.is_success() && accepts_updates(request) {
        let result = serde_json::from_slice(&reply).map_err(Error::internal)?;
        (UPDATES_TYPE, line(&Update::Done { result }).into_bytes())
    } else {
        (JSON, reply)
    };
    Ok((status, [(CONTENT_TYPE.as_str(), kind), (REPLAYED_HEADER, "true")], reply).into_response())
}

fn key_of(headers: &HeaderMap) -> Result<Option<String>> {
    match headers.get_all(KEY_HEADER).iter().map(|key| key.to_str().ok()).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [Some(key)] if (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) => Ok(Some(key.to_owned())),
        _ => Err(Error::bad_request(format!(
            "give one {KEY_HEADER}, of 1 to {MAX_IDEMPOTENCY_KEY_BYTES} ASCII characters"
        ))),
    }
}

/// The spacing of a JSON body, and the order of its fields, make no difference.
fn identify(key: &str, head: &Parts, body: &[u8]) -> KeyedRequest {
    let json = (body.len() <= MAX_API_BODY_BYTES).then(|| parse::<Value>(body).ok());
    let sorted = json.flatten().map(|mut json| {
        json.sort_all_objects();
        json.to_string()
    });
    let body = sorted.as_ref().map_or(body, String::as_bytes);
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let start = format!("{key}\n{} {target}\n", head.method);
    let user = head.headers.get(USER_HEADER).map_or(&[][..], |user| user.as_bytes());
    // Each identity has keys of its own, and can neither read nor block another's request.
    let own_key = match head.extensions.get().and_then(ActiveGrant::identity) {
        Some(identity) => format!("{identity}\n{key}"),
        None => key.to_owned(),
    };
    KeyedRequest::new(&own_key, &[start.as_bytes(), user, b"\n", body])
}

/// Whether a failure is stored. Any other may be temporary, or else a repeat gets it again anyway, and it may quote a
/// secret of the request.
fn is_lasting_failure(body: &[u8]) -> bool {
    use Code::*;
    serde_json::from_slice(body).is_ok_and(|Failure { code, .. }| {
        matches!(code, Forbidden | NotFound | VmNotFound | SnapshotNotFound | Evicted | NameTaken)
    })
}
