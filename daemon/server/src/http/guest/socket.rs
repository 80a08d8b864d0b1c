//! A client's WebSocket, whatever it carries.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::future::BoxFuture;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use ramet_base::actor::Actor;
use ramet_base::error::{Context, Error, Result, one_line};
use ramet_protocol::api::{Code, Failure, StreamEvent};
use ramet_protocol::limits::MAX_STREAM_MESSAGE_BYTES;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, Span};

use crate::http::auth::Rights;
use crate::http::tcp::REVOCATION_GRACE;

/// How long a client has for its first message, and for closing after the daemon's last.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(10);
/// A browser that offers its token as a subprotocol offers this one too, since it needs one accepted.
const PROTOCOL: &str = "ramet";

pub struct Upgrade(WebSocketUpgrade, Rights);

pub struct ToClient {
    sink: SplitSink<WebSocket, Message>,
    /// Whether a send has failed.
    pub has_left: bool,
}

pub struct FromClient(SplitStream<WebSocket>);

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Ok(rights) = Rights::from_request_parts(parts, state).await;
        let upgrade = WebSocketUpgrade::from_request_parts(parts, state).await.map_err(|fault| {
            Error::bad_request(format!("this route is a WebSocket: {}", fault.body_text()))
        })?;
        let upgrade =
            upgrade.max_message_size(MAX_STREAM_MESSAGE_BYTES).max_frame_size(MAX_STREAM_MESSAGE_BYTES);
        Ok(Self(upgrade.protocols([PROTOCOL]), rights))
    }
}

impl Upgrade {
    /// `work` returns the last event, which it has not sent. `what` begins the message of its error.
    pub fn serve<W>(self, what: String, work: W) -> Response
    where
        W: for<'a> FnOnce(&'a mut ToClient, &'a mut FromClient) -> BoxFuture<'a, Result<StreamEvent>>,
        W: Send + 'static,
    {
        let Self(upgrade, rights) = self;
        let actor = Actor::current();
        let span = Span::current();
        upgrade.on_upgrade(|socket| async move {
            let (sink, source) = socket.split();
            let mut to = ToClient { sink, has_left: false };
            let mut from = FromClient(source);
            let result = tokio::select! {
                biased;
                error = rights.revoked() => Err(error),
                result = actor.scope(work(&mut to, &mut from)).instrument(span) => result.context(what),
            };
            let last = result.unwrap_or_else(|Error { code, message }| {
                StreamEvent::Error(Failure { code, message: one_line(&message) })
            });
            // Closing with input unread would reset the connection, and could lose the last messages.
            // The input is read meanwhile, as a client may be unable to read before it has written.
            tokio::select! {
                biased;
                () = to.finish(&last) => {}
                () = async { while from.next().await.is_ok() {} } => {}
                () = async { drop(rights.revoked().await); sleep(REVOCATION_GRACE).await } => {}
            }
        })
    }
}

impl ToClient {
    pub async fn event(&mut self, event: &impl Serialize) -> Result<()> {
        self.send(Message::text(serde_json::to_string(event).map_err(Error::internal)?)).await
    }

    pub async fn data(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.send(Message::binary(bytes)).await
    }

    /// While a guest takes no input, nothing reads from the client, and only a write shows that it has left.
    pub async fn with_heartbeat<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(HEARTBEAT, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.send(Message::Pong(Default::default())).await?,
            }
        }
    }

    async fn finish(&mut self, last: &StreamEvent) {
        if self.event(last).await.is_ok() && self.send(Message::Close(None)).await.is_ok() {
            sleep(CLIENT_TIMEOUT).await;
        }
    }

    async fn send(&mut self, message: Message) -> Result<()> {
        self.sink.send(message).await.inspect_err(|_| self.has_left = true).map_err(Error::bad_request)
    }
}

impl FromClient {
    /// The next text or binary message.
    pub async fn next(&mut self) -> Result<Message> {
        loop {
            match self.0.next().await {
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                Some(Ok(Message::Close(_))) | None => {
                    return Err(Error::new(Code::BadRequest, "the client left"));
                }
                Some(message) => return message.map_err(Error::bad_request),
            }
        }
    }
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::bad_request(format!("bad message: {error}")))
}
