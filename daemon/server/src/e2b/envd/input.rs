//! Input to a command or a terminal. A call returns once the guest has it, so calls keep their order.

use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_machine::guest::Feeder;
use ramet_protocol::agent::Input;
use ramet_protocol::agent::frame::CHUNK_BYTES;
use ramet_protocol::api::Empty;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::process::{Selected, Selector, Terminal, find};
use super::rpc::{Messages, acknowledge};
use crate::e2b::fault::{Fault, Result};

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Data {
    Stdin(String),
    Pty(String),
}

struct Feed {
    owner: Call,
    feeder: Feeder,
}

impl Feed {
    async fn open(call: &Call, process: &Selector) -> Result<Self> {
        let (guest, id, owner) = find(call, process).await?;
        Ok(Self { owner, feeder: guest.feed(&id).await? })
    }

    fn expect_terminal(&self, expected: bool) -> Result<()> {
        match (expected, self.feeder.started.tty) {
            (true, false) => Err(Fault::invalid("the command has no terminal")),
            (false, true) => Err(Fault::invalid("the command has a terminal, which takes its input")),
            _ => Ok(()),
        }
    }

    async fn write(&mut self, data: Data) -> Result<()> {
        self.expect_terminal(matches!(data, Data::Pty(_)))?;
        let (Data::Stdin(text) | Data::Pty(text)) = data;
        let bytes = BASE64_STANDARD.decode(text);
        for chunk in bytes.map_err(|_| Fault::invalid("the input is not base64"))?.chunks(CHUNK_BYTES) {
            self.feeder.input.data(chunk).await;
            self.confirm().await?;
        }
        Ok(())
    }

    async fn control(&mut self, input: Input) -> Result<Value> {
        self.feeder.input.input(input).await;
        self.confirm().await.map(|()| json!({}))
    }

    async fn confirm(&mut self) -> Result<()> {
        match self.feeder.confirmation().await? {
            None => Ok(()),
            Some(_) => Err(Fault::not_found("the command has ended")),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Data,
}

pub async fn send(call: Call, SendInput { process, input }: SendInput) -> Result<Value> {
    let mut feed = Feed::open(&call, &process).await?;
    feed.owner.clone().limit(feed.write(input)).await.map(|()| json!({}))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Streamed {
    Start(Selected),
    Data { input: Data },
    Keepalive(Empty),
}

pub async fn stream(call: Call, headers: HeaderMap, body: Body) -> Result<Response> {
    let mut messages = Messages::new(&headers, body)?;
    let fed = call.limit(async {
        let Some(Streamed::Start(Selected { process })) = messages.next().await? else {
            return Err(Fault::invalid("the first message must be start"));
        };
        let mut feed = Feed::open(&call, &process).await?;
        let owner = feed.owner.clone();
        let rest = async {
            while let Some(message) = messages.next().await? {
                match message {
                    Streamed::Data { input } => feed.write(input).await?,
                    Streamed::Keepalive(Empty {}) => {}
                    Streamed::Start(_) => return Err(Fault::invalid("only the first message is start")),
                }
            }
            Ok(())
        };
        owner.limit(rest).await
    });
    Ok(acknowledge(fed.await))
}

pub async fn close(call: Call, Selected { process }: Selected) -> Result<Value> {
    let mut feed = Feed::open(&call, &process).await?;
    feed.expect_terminal(false)?;
    feed.control(Input::End).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Terminal,
}

pub async fn resize(call: Call, Update { process, pty }: Update) -> Result<Value> {
    let mut feed = Feed::open(&call, &process).await?;
    feed.expect_terminal(true)?;
    feed.control(Input::Resize(pty.size)).await
}
