//! One operation of the agent: sending its request, and receiving what follows.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::{Failure, FailureCode, Input, Reply, Request, frame};
use ramet_protocol::api::Code;
use tokio::io::AsyncWriteExt;

use super::Guest;
use super::observer::CommandWatch;
use crate::connector::{Connection, connect_until};
use crate::frames::{self, FrameReader, FrameWriter, Received};
use crate::presence::Gone;

/// How much of an agent's error is passed on.
const MAX_MESSAGE_CHARS: usize = 1000;

pub(super) struct Receiver {
    pub guest: Guest,
    pub frames: FrameReader,
    /// Set for a user's command, until its exit has been reported.
    pub watch: Option<Box<dyn CommandWatch>>,
}

/// The direction to the guest. Dropping it ends the operation.
///
/// Sending reports no errors. A broken connection also fails the output, whose error gives the cause.
pub struct InputStream(pub(super) FrameWriter);

/// An operation that has had its first reply.
pub(super) struct Operation {
    pub reply: Reply,
    pub receiver: Receiver,
    pub input: InputStream,
}

impl Guest {
    /// Sends a request and reads its first reply. A refusal by the agent is an error.
    pub(super) async fn request(&self, request: &Request) -> Result<Operation> {
        match self.open(request, async { Ok(()) }).await? {
            Operation { reply: Reply::Failed(failure), .. } => Err(refusal(failure)),
            operation => Ok(operation),
        }
    }

    /// For a request whose first reply is `Ready`.
    pub(super) async fn begin(&self, request: &Request) -> Result<(Receiver, InputStream)> {
        match self.request(request).await? {
            Operation { reply: Reply::Ready, receiver, input } => Ok((receiver, input)),
            _ => Err(unexpected_reply()),
        }
    }

    /// For a request that has one reply.
    pub(super) async fn ask(&self, request: Request) -> Result<Reply> {
        Ok(self.request(&request).await?.reply)
    }

    /// For a request whose one reply is `Done`.
    pub(super) async fn order(&self, request: Request) -> Result<()> {
        match self.ask(request).await? {
            Reply::Done => Ok(()),
            _ => Err(unexpected_reply()),
        }
    }

    /// As [`Self::request`], but a refusal is returned as a reply. `before_sending` is awaited after the
    /// agent has accepted the connection and before it gets the request.
    pub(super) async fn open(
        &self,
        request: &Request,
        before_sending: impl Future<Output = Result<()>>,
    ) -> Result<Operation> {
        let mut sent = Cow::Borrowed(request);
        let mut owned = None;
        if let Some(starter) = &self.starter
            && let Request::Exec(exec) | Request::Session(exec) = sent.to_mut()
        {
            let owner = starter.owner_as(exec.user.as_deref());
            exec.owner = Some(owner.to_string());
            owned = Some((starter.clone(), owner));
        }
        let bytes = frame::message(&sent).map_err(|error| Error::new(Code::TooLarge, error))?;
        let pending = self.observer.clone().map(|observer| observer.admit(request)).transpose()?.flatten();
        self.in_time(async {
            let connection = tokio::select! {
                biased;
                // After a rollback, the same connector may lead to another VM than the caller meant.
                why = self.gone() => return Err(self.gone_error(&why)),
                connection = connect_until(&*self.connector, self.scale, || false) => connection?,
            };
            before_sending.await?;
            let exchange = exchange(self.clone(), connection, bytes);
            if pending.is_none() && owned.is_none() {
                return exchange.await;
            }
            // In a task of its own, so that a client that leaves or is revoked now does not leave its command
            // unrecorded or running.
            let recorded = tokio::spawn(within(self.scale.of(super::ANSWER_TIMEOUT), async move {
                let mut operation = exchange.await?;
                if let Reply::Started(started) = &operation.reply {
                    operation.receiver.watch = pending.map(|pending| pending.started(started));
                }
                if let Some((starter, owner)) = owned {
                    starter.check_again(&owner);
                }
                Ok(operation)
            }));
            recorded.await.map_err(Error::internal)?
        })
        .await
    }
}

async fn exchange(guest: Guest, connection: Connection, request: Vec<u8>) -> Result<Operation> {
    let (frames, mut writer) = frames::split(connection);
    let _ = writer.0.write_all(&request).await;
    let mut receiver = Receiver { guest, frames, watch: None };
    match receiver.receive().await? {
        Received::Reply(reply) => Ok(Operation { reply, receiver, input: InputStream(writer) }),
        Received::Data(..) => Err(unexpected_reply()),
    }
}

impl InputStream {
    pub async fn data(&mut self, bytes: &[u8]) {
        let _ = self.0.data(bytes).await;
    }

    /// The end of the data, or a terminal's new size.
    pub async fn input(&mut self, input: Input) {
        let _ = self.0.message(&input).await;
    }
}

impl Receiver {
    /// The agent's refusal is an error, and so is the end of the stream, which then says why.
    pub async fn next(&mut self) -> Result<Received> {
        match self.receive().await? {
            Received::Reply(Reply::Failed(failure)) => Err(refusal(failure)),
            Received::Reply(Reply::Exited(exited)) => {
                // If the VM crashed before the checkpoint that follows the command, recovery will undo the
                // command, so its exit status would mislead.
                if let Some(watch) = self.watch.take()
                    && !watch.exited(exited).await
                    && let Some(why @ Gone::Crashed(_)) = self.guest.why_dropped().await
                {
                    return Err(self.guest.gone_error(&why));
                }
                Ok(Received::Reply(Reply::Exited(exited)))
            }
            received => Ok(received),
        }
    }

    /// For an operation that has no data.
    pub async fn next_reply(&mut self) -> Result<Reply> {
        match self.next().await? {
            Received::Reply(reply) => Ok(reply),
            Received::Data(..) => Err(unexpected_reply()),
        }
    }

    async fn receive(&mut self) -> Result<Received> {
        match self.frames.next().await {
            Ok(Received::Reply(reply)) => Ok(Received::Reply(self.guest.mask.apply_to_reply(reply))),
            Ok(data) => Ok(data),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::new(
                Code::GuestFailed,
                format!("the guest's agent is broken: {}", short(&error.to_string())),
            )),
            Err(_) => Err(match self.guest.why_dropped().await {
                Some(why) => self.guest.gone_error(&why),
                None => Error::new(
                    Code::GuestFailed,
                    "the connection was lost; the guest rebooted, or its agent was killed",
                ),
            }),
        }
    }
}

/// Checks the last reply to [`Request::flush_for`].
pub(crate) fn check_flushed(reply: &Reply) -> Result<()> {
    match reply {
        Reply::Exited(exit) if exit.exit_code != 0 => {
            let status = exit.exit_code;
            let message = format!(
                "a guest's `sync` failed with status {status}; after a stop and a start it needs none"
            );
            Err(Error::new(Code::GuestFailed, message))
        }
        _ => Ok(()),
    }
}

pub async fn within<T>(limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, step).await.unwrap_or_else(|_| {
        let seconds = limit.as_secs();
        Err(Error::new(Code::GuestFailed, format!("the guest did not answer in {seconds} s; see its logs")))
    })
}

pub fn unexpected_reply() -> Error {
    Error::new(Code::GuestFailed, "the guest's agent replied out of turn")
}

pub(super) fn refusal(failure: Failure) -> Error {
    let code = match failure.code {
        FailureCode::BadRequest => Code::BadRequest,
        FailureCode::NotFound => Code::NotFound,
        FailureCode::Denied => Code::Forbidden,
        FailureCode::Unsupported => Code::UnsupportedOption,
        // A guest's full disk is no fault of the host.
        FailureCode::NoSpace | FailureCode::Exhausted | FailureCode::Internal => Code::GuestFailed,
    };
    Error::new(code, short(&failure.message))
}

pub fn short(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).collect()
}
