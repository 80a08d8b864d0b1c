//! The daemon's WebSocket streams. Each direction has its own half, so that neither waits for the other.

use std::io::{self, Write};
use std::net::Shutdown;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::api::{STDERR, StreamEvent};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::Serialize;
use socket2::Socket;
use tungstenite::WebSocket;
use tungstenite::protocol::{Role, WebSocketConfig};
pub use tungstenite::{Bytes, Message};

use crate::client::{CONNECTION_LOST, Client};
use crate::http::request::Request;

pub struct Receiver(WebSocket<Socket>);

/// Bytes that are written to it go as binary messages.
pub struct Sender(WebSocket<Socket>);

pub enum Received {
    Event(StreamEvent),
    Data(Kind, Bytes),
}

pub(crate) fn open(client: &Client, route: &str) -> Result<(Receiver, Sender)> {
    let mut key = [0; 16];
    getrandom(&mut key, GetRandomFlags::empty())?;
    let key = BASE64_STANDARD.encode(key);
    let request = Request::new("GET", route)
        .header("Connection", "Upgrade")
        .header("Upgrade", "websocket")
        .header("Sec-WebSocket-Version", "13")
        .header("Sec-WebSocket-Key", &key);
    let reply = client.send(request)?;
    ensure!(reply.status == 101, "the server answered HTTP {} and opened no WebSocket", reply.status);
    let (socket, early) = reply.into_upgraded()?;
    // tungstenite zeroes its whole buffer before each read, so a larger one would be slower.
    let config = |bytes| Some(WebSocketConfig::default().read_buffer_size(bytes));
    let sender = WebSocket::from_raw_socket(socket.try_clone()?, Role::Client, config(0));
    Ok((
        Receiver(WebSocket::from_partially_read(socket, early.into(), Role::Client, config(32 << 10))),
        Sender(sender),
    ))
}

impl Receiver {
    /// Waits for an event, or for output of the stream that the first byte of its message names.
    pub fn receive(&mut self) -> Result<Received> {
        match self.message()? {
            Message::Text(text) => event(&text).map(Received::Event),
            message => {
                let bytes = message.into_data();
                let kind = if bytes[0] == STDERR { Kind::ErrorData } else { Kind::Data };
                Ok(Received::Data(kind, bytes.slice(1..)))
            }
        }
    }

    /// Waits for a text or binary message that is not empty.
    pub fn message(&mut self) -> Result<Message> {
        loop {
            match self.0.read().ok().context(CONNECTION_LOST)? {
                message @ (Message::Text(_) | Message::Binary(_)) if !message.is_empty() => {
                    return Ok(message);
                }
                Message::Close(_) => bail!(CONNECTION_LOST),
                _ => {}
            }
        }
    }
}

/// Parses a text message. A [`StreamEvent::Error`] is returned as an error.
pub fn event(text: &str) -> Result<StreamEvent> {
    match serde_json::from_str(text).context("cannot read the daemon's message")? {
        StreamEvent::Error(failure) => Err(failure.into()),
        event => Ok(event),
    }
}

impl Sender {
    pub fn message(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(Message::text(serde_json::to_string(message)?)).map_err(io::Error::other)
    }

    /// The daemon takes all that was sent before, and then closes the stream.
    pub fn close(&mut self) -> io::Result<()> {
        self.0.close(None).map_err(io::Error::other)
    }

    /// Hangs up, so that the daemon knows that the input is incomplete.
    pub fn abandon(self) {
        let _ = self.0.get_ref().shutdown(Shutdown::Both);
    }
}

impl Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.send(Message::binary(chunk.to_vec())).map(|()| chunk.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn unexpected_message() -> anyhow::Error {
    anyhow::anyhow!("the daemon sent a message out of turn")
}
