//! Joins a client's WebSocket to one operation of an agent. Each direction moves only as fast as its
//! reader, and neither waits for the other.

use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::api::{Code, Failure, STDERR, STDOUT, StreamEvent};
use ramet_protocol::limits::MAX_STREAM_MESSAGE_BYTES;
use serde::de::DeserializeOwned;

use super::link::{self, Received, Receiver, Sender, out_of_turn};
use crate::error::{Context, Error, Result};
use crate::guest::Guest;

/// How long a client has for its first message, and for closing after the daemon's last.
const CLIENT_PATIENCE: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(10);

pub struct Upgrade(WebSocketUpgrade);

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        match WebSocketUpgrade::from_request_parts(parts, state).await {
            Ok(upgrade) => Ok(Self(
                upgrade.max_message_size(MAX_STREAM_MESSAGE_BYTES).max_frame_size(MAX_STREAM_MESSAGE_BYTES),
            )),
            Err(fault) => {
                Err(Error::bad_request(format!("this route is a WebSocket: {}", fault.body_text())))
            }
        }
    }
}

impl Upgrade {
    /// `action` is as for [`Daemon::guest`](crate::Daemon::guest).
    pub fn relay(self, guest: Guest, action: &'static str, request: Request) -> Response {
        self.0.on_upgrade(move |socket| async move {
            Client::new(socket).relay(&guest, action, Ok(request)).await
        })
    }

    /// As [`Self::relay`], with a request that is made from the client's first message.
    pub fn relay_asked<T: DeserializeOwned + Send + 'static>(
        self,
        guest: Guest,
        action: &'static str,
        request: impl FnOnce(&Guest, T) -> Request + Send + 'static,
    ) -> Response {
        self.0.on_upgrade(move |socket| async move {
            let mut client = Client::new(socket);
            let request = client.first_message().await.map(|asked| request(&guest, asked));
            client.relay(&guest, action, request).await;
        })
    }
}

struct Client {
    sink: SplitSink<WebSocket, Message>,
    source: SplitStream<WebSocket>,
}

impl Client {
    fn new(socket: WebSocket) -> Self {
        let (sink, source) = socket.split();
        Self { sink, source }
    }

    async fn first_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        match tokio::time::timeout(CLIENT_PATIENCE, next_message(&mut self.source)).await {
            Ok(Ok(Message::Text(text))) => parse(&text),
            Ok(Err(error)) => Err(error),
            _ => Err(Error::bad_request("the first message must be the command, as JSON text")),
        }
    }

    async fn relay(mut self, guest: &Guest, action: &str, request: Result<Request>) {
        let result = self.join(guest, request).await.context(format!("cannot {action} {}", guest.label));
        let last = result.unwrap_or_else(|Error { code, message }| {
            StreamEvent::Error(Failure { code, message: message.replace(char::is_control, " ") })
        });
        // Closing with input unread would reset the connection, and could lose the last messages.
        // The input is read meanwhile, as a client may be unable to read before it has written.
        let (sink, source) = (&mut self.sink, &mut self.source);
        let finish = async {
            if send_event(sink, &last).await.is_ok() && sink.send(Message::Close(None)).await.is_ok() {
                tokio::time::sleep(CLIENT_PATIENCE).await;
            }
        };
        tokio::select! {
            biased;
            () = finish => {}
            () = async { while next_message(source).await.is_ok() {} } => {}
        }
    }

    /// Returns the last event, which it has not sent.
    async fn join(&mut self, guest: &Guest, request: Result<Request>) -> Result<StreamEvent> {
        let (reply, receiver, sender) = link::request(guest, &request?).await?;
        let first = match reply {
            Reply::Started(started) => StreamEvent::Started(started),
            Reply::Ready => StreamEvent::Ready,
            _ => return Err(out_of_turn()),
        };
        send_event(&mut self.sink, &first).await?;
        tokio::select! {
            last = to_client(receiver, &mut self.sink) => last,
            error = to_guest(&mut self.source, sender) => Err(error),
        }
    }
}

async fn to_client(mut receiver: Receiver, sink: &mut SplitSink<WebSocket, Message>) -> Result<StreamEvent> {
    loop {
        match with_heartbeat(receiver.next(), sink).await? {
            Received::Data(kind, bytes) => {
                let stream = if kind == Kind::ErrorData { STDERR } else { STDOUT };
                sink.send(Message::binary([&[stream], &bytes[..]].concat()))
                    .await
                    .map_err(Error::bad_request)?;
            }
            Received::Reply(Reply::Exited(exited)) => return Ok(StreamEvent::Exited(exited)),
            Received::Reply(Reply::Done) => return Ok(StreamEvent::Done),
            Received::Reply(_) => return Err(out_of_turn()),
        }
    }
}

/// While a guest takes no input, nothing reads from the client, and only a write shows that it has left.
async fn with_heartbeat<T>(
    work: impl Future<Output = Result<T>>,
    sink: &mut SplitSink<WebSocket, Message>,
) -> Result<T> {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(HEARTBEAT, &mut work).await {
            Ok(result) => return result,
            Err(_) => sink.send(Message::Pong(Default::default())).await.map_err(Error::bad_request)?,
        }
    }
}

async fn to_guest(source: &mut SplitStream<WebSocket>, mut sender: Sender) -> Error {
    loop {
        match next_message(source).await {
            Ok(Message::Text(text)) => match parse(&text) {
                Ok(input) => sender.input(input).await,
                Err(error) => return error,
            },
            Ok(message) => sender.data(&message.into_data()).await,
            Err(error) => return error,
        }
    }
}

/// The next text or binary message.
async fn next_message(source: &mut SplitStream<WebSocket>) -> Result<Message> {
    loop {
        match source.next().await {
            Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
            Some(Ok(Message::Close(_))) | None => {
                return Err(Error::new(Code::BadRequest, "the client left"));
            }
            Some(message) => return message.map_err(Error::bad_request),
        }
    }
}

async fn send_event(sink: &mut SplitSink<WebSocket, Message>, event: &StreamEvent) -> Result<()> {
    let text = serde_json::to_string(event).map_err(Error::internal)?;
    sink.send(Message::text(text)).await.map_err(Error::bad_request)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::bad_request(format!("bad message: {error}")))
}
