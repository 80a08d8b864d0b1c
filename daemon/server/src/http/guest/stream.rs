//! Joins a client's WebSocket to one operation of an agent. Each direction moves only as fast as its
//! reader, and neither waits for the other.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::extract::ws::Message;
use ramet_base::error::{Error, Result};
use ramet_machine::guest::{Chunk, Ending, InputStream, OutputStream, Process};
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::api::{STDERR, STDOUT, StreamEvent};
use ramet_protocol::limits::LAST_INPUT_SECONDS;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::socket::{CLIENT_TIMEOUT, FromClient, ToClient, parse};

pub(super) async fn first_message<T: DeserializeOwned>(from: &mut FromClient) -> Result<T> {
    match timeout(CLIENT_TIMEOUT, from.next()).await {
        Ok(Ok(Message::Text(text))) => parse(&text),
        Ok(Err(error)) => Err(error),
        _ => Err(Error::bad_request("the first message must be the command, as JSON text")),
    }
}

/// Returns the last event, which it has not sent.
pub(super) async fn relay_command(
    process: Process,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    let Process { started, output, mut input, .. } = process;
    let first = StreamEvent::Started(started);
    carry(&first, output, to, tagged, to_guest(from, &mut input)).await.map(StreamEvent::Exited)
}

/// As [`relay_command`], for an archive on its way in or out.
pub(super) async fn relay_transfer(
    output: OutputStream<()>,
    mut input: InputStream,
    to: &mut ToClient,
    from: &mut FromClient,
) -> Result<StreamEvent> {
    carry(&StreamEvent::Ready, output, to, tagged, to_guest(from, &mut input)).await?;
    Ok(StreamEvent::Done)
}

pub(super) fn tagged(kind: Kind, mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.insert(0, if kind == Kind::ErrorData { STDERR } else { STDOUT });
    bytes
}

/// Sends `first`, and then passes output on, beside the work of `input`. Returns how the output ended.
pub(super) async fn carry<E: Ending>(
    first: &impl Serialize,
    mut output: OutputStream<E>,
    to: &mut ToClient,
    message: impl Fn(Kind, Vec<u8>) -> Vec<u8>,
    input: impl Future<Output = Result<Infallible>>,
) -> Result<E> {
    let mut input = pin!(input);
    let last = match to.event(first).await {
        Ok(()) => tokio::select! {
            last = to_client(&mut output, to, message) => last,
            Err(error) = &mut input => return Err(error),
        },
        Err(error) => Err(error),
    };
    if to.has_left {
        output.discard_during(input, Duration::from_secs(LAST_INPUT_SECONDS)).await;
    }
    last
}

async fn to_client<E: Ending>(
    output: &mut OutputStream<E>,
    to: &mut ToClient,
    message: impl Fn(Kind, Vec<u8>) -> Vec<u8>,
) -> Result<E> {
    loop {
        match to.with_heartbeat(output.next()).await? {
            Chunk::Data(kind, bytes) => to.data(message(kind, bytes)).await?,
            Chunk::End(ending) => return Ok(ending),
        }
    }
}

pub(super) async fn to_guest(from: &mut FromClient, sender: &mut InputStream) -> Result<Infallible> {
    loop {
        match from.next().await? {
            Message::Text(text) => sender.input(parse(&text)?).await,
            message => sender.data(&message.into_data()).await,
        }
    }
}
