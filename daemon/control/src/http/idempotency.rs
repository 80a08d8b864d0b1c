//! `Idempotency-Key`: a request is carried out once, however often it is sent.
//!
//! A key is recorded before its request does anything, in the same log as all that the request then
//! makes, so a power cut cannot keep a VM and lose its key. A try that leaves no reply, because it
//! failed or the daemon died, is followed by another with the same [`Attempt`] ids.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use ramet_protocol::api::{Code, Failure, UPDATES_TYPE, Update};
use ramet_protocol::limits::{
    MAX_API_BODY_BYTES, MAX_IDEMPOTENCY_KEY_BYTES, MAX_STORED_REPLIES_BYTES, MAX_STORED_REPLY_BYTES,
};
use serde_json::Value;
use tokio::sync::mpsc;

use super::Rights;
use super::create::{accepts_updates, line};
use super::extract::{parse, read_body};
use crate::access::Pass;
use crate::actor::Actor;
use crate::agent::{MAX_FILE_BODY_BYTES, USER_HEADER};
use crate::attempt::Attempt;
use crate::audience::Audiences;
use crate::database::requests::RequestRecord;
use crate::error::{Context, Error, Result};
use crate::queue::Alone;
use crate::{Daemon, log, random};

pub const KEY_HEADER: &str = "Idempotency-Key";
pub const REPLAYED_HEADER: &str = "Idempotent-Replayed";
const JSON: &str = "application/json";
/// The POSTs that only wait or read.
const READERS: [&str; 3] = ["/await", "/verify", "/watch-files"];
/// Its body is too large to hold, so its length stands for it.
const UPLOAD: &str = "/v1/images/import";
/// The routes that stream their updates to a client that accepts them.
const STREAMERS: [&str; 4] = ["/v1/vms", "/v1/vms/snapshots", "/v1/images/pull", UPLOAD];
/// A repeat of these finds the VMs by their ids, so their replies do not wait for their copy to be durable.
const MAKERS_OF_VMS: [&str; 2] = ["/v1/vms", "/v1/vms/{id}/fork"];
/// Old replies are dropped each time that this much has been stored.
const TRIM_STEP_BYTES: usize = MAX_STORED_REPLIES_BYTES / 8;
/// How long a client that does not read a streamed reply can hold up its own repeat.
const READER_PATIENCE: Duration = Duration::from_secs(60);

/// In a reply's extensions: it must not be stored.
#[derive(Clone)]
pub struct HoldsSecret;

pub struct Keys {
    daemon: Arc<Daemon>,
    audiences: Audiences,
    untrimmed_bytes: AtomicUsize,
}

pub fn takes_key(method: &Method, route: &str) -> bool {
    // A snapshot brings its own id, so a second import makes nothing.
    !method.is_safe() && route != super::export::IMPORT && !READERS.iter().any(|end| route.ends_with(end))
}

pub async fn once(State(keys): State<Arc<Keys>>, request: Request, next: Next) -> Result<Response> {
    let route = request.extensions().get().map_or("", MatchedPath::as_str);
    if !takes_key(request.method(), route) {
        return Ok(next.run(request).await);
    }
    let (is_upload, streams) = (route == UPLOAD, STREAMERS.contains(&route));
    let needs_flush = !MAKERS_OF_VMS.contains(&route);
    let Some(key) = key_of(request.headers())? else { return Ok(next.run(request).await) };
    // A token's other requests are many more at once than those for files.
    let is_small = request.extensions().get::<Pass>().is_some() && !route.contains("/files/");
    let limit = if is_small { MAX_API_BODY_BYTES } else { MAX_FILE_BODY_BYTES };
    let (mut head, body) = request.into_parts();
    let Ok(rights) = Rights::from_request_parts(&mut head, &()).await;
    // Only hashes are stored, so that a guess at a secret in the body cannot be checked without the key.
    let (fingerprint, body) = if is_upload {
        let length = head.headers.get(CONTENT_LENGTH).map_or(&[][..], |length| length.as_bytes());
        (fingerprint(&key, &head, length), body)
    } else {
        let bytes = read_body(body, limit).await?;
        (fingerprint(&key, &head, &bytes), bytes.into())
    };
    // Each identity has keys of its own, and can neither read nor block another's request.
    let owner = head.extensions.get().and_then(Pass::identity).map(|identity| format!("{identity}\n"));
    let key = blake3::hash((owner.unwrap_or_default() + &key).as_bytes()).to_string();

    let daemon = &keys.daemon;
    // Another request with this key is refused at once, and the same one waits.
    keys.find(&key, &fingerprint)?;
    let audience = keys.audiences.of(&key);
    let _attendance = audience.attend();
    let turn = daemon.queues.alone(&format!("request {key}")).await;
    let earlier = keys.find(&key, &fingerprint)?;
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
        Some(record) => Attempt::keyed(daemon.clone(), &record, true),
        None => {
            let record = daemon.database.begin_request(key.clone(), fingerprint, random()?, now())?;
            Attempt::keyed(daemon.clone(), &record, false)
        }
    };
    head.extensions.insert(attempt);
    // In a task of its own, so that the reply is stored even if the client leaves.
    let task = tokio::spawn(Actor::current().does(async move {
        let reply = tokio::select! {
            biased;
            error = rights.revoked() => return Err(error),
            reply = audience.awaits(next.run(Request::from_parts(head, body))) => reply,
        };
        if was_answered {
            Ok(reply)
        } else if reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == JSON) {
            keys.store(&key, reply, needs_flush).await
        } else {
            Ok(reply.map(|body| keys.drain(key, body, turn, needs_flush)))
        }
    }));
    task.await.map_err(Error::internal)?
}

impl Keys {
    pub fn new(daemon: Arc<Daemon>) -> Self {
        // What earlier runs left untrimmed is not known.
        Self { daemon, audiences: Audiences::default(), untrimmed_bytes: AtomicUsize::new(TRIM_STEP_BYTES) }
    }

    fn find(&self, key: &str, fingerprint: &str) -> Result<Option<RequestRecord>> {
        match self.daemon.database.request(key, now())? {
            Some(record) if record.fingerprint != fingerprint => Err(Error::new(
                Code::KeyConflict,
                format!("this {KEY_HEADER} belongs to another request; use a new key for each"),
            )),
            found => Ok(found),
        }
    }

    async fn store(&self, key: &str, reply: Response, needs_flush: bool) -> Result<Response> {
        let (head, body) = reply.into_parts();
        let body = to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
        if head.status.is_success() || is_lasting_failure(&body) {
            let is_kept = head.extensions.get::<HoldsSecret>().is_none();
            self.finish(key, head.status, is_kept.then_some(&body), needs_flush).await;
        }
        Ok(Response::from_parts(head, body.into()))
    }

    /// A stream of updates is read to its end, with or without its client, and a repeat waits until
    /// then. Only its result is stored.
    fn drain(self: Arc<Self>, key: String, body: Body, turn: Alone, needs_flush: bool) -> Body {
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let (mut chunks, mut client) = (body.into_data_stream(), Some(sender));
            while let Some(Ok(chunk)) = chunks.next().await {
                let last_line =
                    chunk.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
                if let Ok(Update::Done { result }) = serde_json::from_slice(last_line) {
                    self.finish(&key, StatusCode::OK, Some(result.to_string().as_bytes()), needs_flush).await;
                }
                if let Some(sender) = &client
                    && sender.send_timeout(Ok::<_, Infallible>(chunk), READER_PATIENCE).await.is_err()
                {
                    client = None;
                }
            }
            drop(turn);
        });
        Body::from_stream(stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    /// The work is done, so the client gets its reply whatever becomes of this copy.
    async fn finish(&self, key: &str, status: StatusCode, reply: Option<&[u8]>, needs_flush: bool) {
        let database = &self.daemon.database;
        let reply = reply.filter(|reply| reply.len() <= MAX_STORED_REPLY_BYTES);
        let store = async {
            database.finish_request(key, status.as_u16(), reply)?;
            if self.untrimmed_bytes.fetch_add(reply.map_or(0, <[u8]>::len), Ordering::Relaxed)
                >= TRIM_STEP_BYTES
            {
                self.untrimmed_bytes.store(0, Ordering::Relaxed);
                database.trim_replies(MAX_STORED_REPLIES_BYTES)?;
            }
            if needs_flush {
                return database.sync().await;
            }
            database.sync_in_background();
            Ok(())
        };
        store.await.context(format!("cannot store the reply to an {KEY_HEADER}")).unwrap_or_else(log);
    }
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
fn fingerprint(key: &str, head: &Parts, body: &[u8]) -> String {
    let json = (body.len() <= MAX_API_BODY_BYTES).then(|| parse::<Value>(body).ok());
    let sorted = json.flatten().map(|mut json| {
        json.sort_all_objects();
        json.to_string()
    });
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let user = head.headers.get(USER_HEADER).map_or(&[][..], |user| user.as_bytes());
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{key}\n{} {target}\n", head.method).as_bytes()).update(user).update(b"\n");
    hasher.update(sorted.as_ref().map_or(body, String::as_bytes)).finalize().to_string()
}

/// Any other failure may pass, or comes again by itself and may quote a secret in the request.
fn is_lasting_failure(body: &[u8]) -> bool {
    use Code::*;
    serde_json::from_slice(body).is_ok_and(|Failure { code, .. }| {
        matches!(code, Forbidden | NotFound | VmNotFound | SnapshotNotFound | Evicted | NameTaken)
    })
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
