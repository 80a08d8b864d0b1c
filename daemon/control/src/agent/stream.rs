//! Joins a client's WebSocket to one operation of an agent. Each direction moves only as fast as its
//! reader, and neither waits for the other.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::extract::ws::Message;
use axum::response::Response;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::api::{STDERR, STDOUT, StreamEvent};
use ramet_protocol::limits::LAST_INPUT_SECONDS;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::link::{self, Received, Receiver, Sender, out_of_turn};
use super::socket::{CLIENT_PATIENCE, FromClient, ToClient, Upgrade, parse};
use crate::error::{Error, Result};
use crate::guest::Guest;

impl Upgrade {
    /// `action` is as for [`Daemon::guest`](crate::Daemon::guest).
    pub fn relay(self, guest: Guest, action: &str, request: Request) -> Response {
        self.serve(format!("cannot {action} {}", guest.label), |to, from| {
            Box::pin(join(guest, request, to, from))
        })
    }
}

pub(super) async fn first_message<T: DeserializeOwned>(from: &mut FromClient) -> Result<T> {
    match timeout(CLIENT_PATIENCE, from.next()).await {
        Ok(Ok(Message::Text(text))) => parse(&text),
        Ok(Err(error)) => Err(error),
        _ => Err(Error::bad_request("the first message must be the command, as JSON text")),
    }
}

pub(super) async fn join(
    guest: Guest,
    request: Request,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let (reply, receiver, mut sender) = link::request(&guest, &request).await?;
    let first = match reply {
        Reply::Started(started) => StreamEvent::Started(started),
        Reply::Ready => StreamEvent::Ready,
        _ => return Err(out_of_turn()),
    };
    let last = carry(&first, receiver, to, tagged, to_guest(from, &mut sender)).await?;
    link::make_durable(&guest, &request).await.map(|()| last)
}

pub(super) fn tagged(kind: Kind, mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.insert(0, if kind == Kind::ErrorData { STDERR } else { STDOUT });
    bytes
}

/// Sends `first`, and then passes output on, beside the work of `input`. Returns the last event, which it has
/// not sent.
pub(super) async fn carry(
    first: &impl Serialize,
    mut receiver: Receiver,
    to: &mut ToClient,
    message: impl Fn(Kind, Vec<u8>) -> Vec<u8>,
    input: impl Future<Output = Result<Infallible>>,
) -> Result<StreamEvent> {
    let mut input = pin!(input);
    let last = match to.event(first).await {
        Ok(()) => tokio::select! {
            last = to_client(&mut receiver, to, message) => last,
            Err(error) = &mut input => return Err(error),
        },
        Err(error) => Err(error),
    };
    if to.has_left {
        // What it sent before may still be unread, and a command whose output waits reads no more.
        tokio::select! {
            _ = input => {}
            () = receiver.discard() => {}
            () = sleep(Duration::from_secs(LAST_INPUT_SECONDS)) => {}
        }
    }
    last
}

async fn to_client(
    receiver: &mut Receiver,
    to: &mut ToClient,
    message: impl Fn(Kind, Vec<u8>) -> Vec<u8>,
) -> Result<StreamEvent> {
    loop {
        match to.with_heartbeat(receiver.next()).await? {
            Received::Data(kind, bytes) => to.data(message(kind, bytes)).await?,
            Received::Reply(Reply::Exited(exited)) => return Ok(StreamEvent::Exited(exited)),
            Received::Reply(Reply::Done) => return Ok(StreamEvent::Done),
            Received::Reply(_) => return Err(out_of_turn()),
        }
    }
}

pub(super) async fn to_guest(from: &mut FromClient, sender: &mut Sender) -> Result<Infallible> {
    loop {
        match from.next().await? {
            Message::Text(text) => sender.input(parse(&text)?).await,
            message => sender.data(&message.into_data()).await,
        }
    }
}
