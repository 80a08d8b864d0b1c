//! The Connect protocol, with the JSON codec and no compression, which is all that the packages use.
//!
//! A unary call is plain JSON each way. In a stream, each message is in an envelope: a byte of flags
//! and a length. The reply's last envelope holds the error, if there was one.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use ramet_protocol::limits::MAX_RPC_MESSAGE_BYTES;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;
use tracing::Instrument;

use super::call::Call;
use crate::e2b::fault::{Fault, Result};
use crate::http::extract::{parse, read_body};
use crate::http::updates::KEEP_ALIVE;
use crate::state::Server;

const UNARY_TYPE: &str = "application/json";
const STREAM_TYPE: &str = "application/connect+json";
/// The flags of an envelope.
const MESSAGE: u8 = 0;
const END: u8 = 2;

/// The messages of a request's stream.
pub struct Messages(StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>);

/// Takes the messages of a reply's stream, as fast as the client reads them.
pub struct Replies(mpsc::Sender<Bytes>);

pub fn unary<T, F>(handler: fn(Call, T) -> F) -> MethodRouter<Arc<Server>>
where
    T: DeserializeOwned + Send + 'static,
    F: Future<Output = Result<Value>> + Send + 'static,
{
    let serve = move |call: Call, headers: HeaderMap, body: Body| async move {
        let reply = call.limit(async {
            check_codec(&headers, UNARY_TYPE)?;
            let asked = parse(&read_body(body, MAX_RPC_MESSAGE_BYTES).await?)?;
            handler(call.clone(), asked).await
        });
        reply.await.map(Json).map_err(|fault| (fault.status, Json(fault.for_rpc())))
    };
    post(serve).fallback(unsupported)
}

/// One message is answered with many. `keep_alive` is the one that says nothing.
pub fn streaming<T, F>(
    handler: fn(Call, T, Replies) -> F,
    keep_alive: &'static str,
) -> MethodRouter<Arc<Server>>
where
    T: DeserializeOwned + Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let serve = move |call: Call, headers: HeaderMap, body: Body| async move {
        let mut messages = Messages::new(&headers, body)?;
        let asked = call.limit(messages.next()).await;
        let (sender, receiver) = mpsc::channel(1);
        // In a task, so that a client that does not read cannot put off the end of its call.
        let answer = async move {
            let work = call.limit(async {
                let asked = asked?.ok_or_else(|| Fault::invalid("the request has no message"))?;
                handler(call.clone(), asked, Replies(sender.clone())).await
            });
            tokio::select! {
                result = work => drop(sender.send(end(result)).await),
                () = sender.closed() => {}
            }
        };
        tokio::spawn(answer.in_current_span());
        let envelopes = stream::unfold((receiver, false), move |(mut receiver, has_begun)| async move {
            // The packages take the first message to be the start.
            let next = tokio::select! {
                next = receiver.recv() => next?,
                () = tokio::time::sleep(KEEP_ALIVE), if has_begun => envelope(MESSAGE, keep_alive),
            };
            Some((Ok::<_, Infallible>(next), (receiver, true)))
        });
        Ok::<_, Fault>(([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(envelopes)).into_response())
    };
    post(serve).fallback(unsupported)
}

/// It takes a [`Call`], so that a client that is not authenticated gets no other answer than a refusal.
pub async fn unsupported(_: Call, method: Method, uri: Uri) -> Fault {
    Fault::no_route(&method, &uri)
}

/// The reply to a stream of requests: an empty message, or the error.
pub fn acknowledge(result: Result<()>) -> Response {
    let message = if result.is_ok() { envelope(MESSAGE, "{}") } else { Bytes::new() };
    ([(CONTENT_TYPE, STREAM_TYPE)], [message, end(result)].concat()).into_response()
}

fn check_codec(headers: &HeaderMap, wanted: &str) -> Result<()> {
    let given = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let encoding = headers.get(CONTENT_ENCODING).or(headers.get("Connect-Content-Encoding"));
    let fault = match encoding.filter(|encoding| *encoding != "identity") {
        Some(encoding) => format!("the compression {encoding:?} is not supported"),
        None if given.split(';').next() == Some(wanted) => return Ok(()),
        None => format!("the content type {given:?} is not supported; send {wanted}"),
    };
    Err(Fault::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, fault))
}

fn envelope(flags: u8, text: &str) -> Bytes {
    [&[flags][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

fn end(result: Result<()>) -> Bytes {
    envelope(
        END,
        &result.map_or_else(|fault| json!({ "error": fault.for_rpc() }), |()| json!({})).to_string(),
    )
}

impl Replies {
    pub async fn send(&self, message: Value) {
        // A client that has left is noticed by the task that does the work.
        let _ = self.0.send(envelope(MESSAGE, &message.to_string())).await;
    }
}

impl Messages {
    pub fn new(headers: &HeaderMap, body: Body) -> Result<Self> {
        check_codec(headers, STREAM_TYPE)?;
        Ok(Self(StreamReader::new(body.into_data_stream().map_err(io::Error::other).boxed())))
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let cut = |error| Fault::invalid(format!("the request's stream is cut short: {error}"));
        if self.0.fill_buf().await.map_err(cut)?.is_empty() {
            return Ok(None);
        }
        let flags = self.0.read_u8().await.map_err(cut)?;
        let length = self.0.read_u32().await.map_err(cut)?;
        if flags != MESSAGE {
            return Err(Fault::invalid(format!("an envelope with the flags {flags} is not supported")));
        }
        if length as usize > MAX_RPC_MESSAGE_BYTES {
            return Err(Fault::invalid(format!("a message is at most {MAX_RPC_MESSAGE_BYTES} bytes")));
        }
        let mut message = vec![0; length as usize];
        self.0.read_exact(&mut message).await.map_err(cut)?;
        Ok(Some(parse(&message)?))
    }
}
