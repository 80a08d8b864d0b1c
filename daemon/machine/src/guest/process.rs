//! A command in a guest, and the stream of its output.

use std::time::Duration;

use ramet_base::error::Result;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exited, Reply, Started};

use super::link::{InputStream, Operation, Receiver, refusal, unexpected_reply, within};
use crate::frames::Received;

/// A connection to one command. Dropping it does not end the command, unless that is a session.
pub struct Process {
    pub started: Started,
    pub output: OutputStream<Exited>,
    pub input: InputStream,
    /// The command's own timeout, plus the time that the guest has to report its end.
    time_limit: Duration,
}

/// Data from the guest, up to an ending of type `E`.
pub struct OutputStream<E> {
    receiver: Box<Receiver>,
    /// Whether the guest's files must be flushed before the ending counts.
    pub(super) needs_flush: bool,
    /// Kept during that flush, in case the call is cancelled.
    ending: Option<E>,
}

pub enum Chunk<E> {
    Data(Kind, Vec<u8>),
    End(E),
}

/// How an [`OutputStream`] can end: a command with its exit, and a transfer with nothing.
pub trait Ending: Sized {
    #[doc(hidden)]
    fn from_reply(reply: Reply) -> Option<Self>;
}

impl Ending for Exited {
    fn from_reply(reply: Reply) -> Option<Self> {
        if let Reply::Exited(exited) = reply { Some(exited) } else { None }
    }
}

impl Ending for () {
    fn from_reply(reply: Reply) -> Option<Self> {
        (reply == Reply::Done).then_some(())
    }
}

/// The kept output of a command that may still be running.
impl Ending for Option<Exited> {
    fn from_reply(reply: Reply) -> Option<Self> {
        if reply == Reply::Done { Some(None) } else { Exited::from_reply(reply).map(Some) }
    }
}

impl<E: Ending> OutputStream<E> {
    pub(super) fn new(receiver: Receiver) -> Self {
        Self { receiver: Box::new(receiver), needs_flush: false, ending: None }
    }

    /// A connection that drops is an error that says why. The guest's output is held back between calls.
    pub async fn next(&mut self) -> Result<Chunk<E>> {
        if self.ending.is_none() {
            match self.receiver.next().await? {
                Received::Data(kind, bytes) => return Ok(Chunk::Data(kind, bytes)),
                Received::Reply(reply) => self.ending = E::from_reply(reply),
            }
        }
        if self.ending.is_some() && self.needs_flush {
            self.receiver.guest.flush().await?;
        }
        self.ending.take().map(Chunk::End).ok_or_else(unexpected_reply)
    }

    /// Gives all the data to `on_data`.
    pub async fn finish(&mut self, mut on_data: impl FnMut(Kind, &[u8])) -> Result<E> {
        loop {
            match self.next().await? {
                Chunk::Data(kind, bytes) => on_data(kind, &bytes),
                Chunk::End(ending) => return Ok(ending),
            }
        }
    }

    /// As [`Self::finish`], for a receiver that may be slow. The guest waits for each `send`.
    pub async fn forward<F>(&mut self, mut send: impl FnMut(Kind, Vec<u8>) -> F) -> Result<E>
    where
        F: Future<Output = Result<()>>,
    {
        loop {
            match self.next().await? {
                Chunk::Data(kind, bytes) => send(kind, bytes).await?,
                Chunk::End(ending) => return Ok(ending),
            }
        }
    }

    /// For a client that has left, while `last_input` gives the guest what that client sent before. The output is
    /// dropped meanwhile, since a command whose output waits reads no more input. This returns at the end of
    /// `last_input`, of the connection, or of `limit`.
    pub async fn discard_during(mut self, last_input: impl Future, limit: Duration) {
        let mut sink = tokio::io::sink();
        tokio::select! {
            _ = last_input => {}
            _ = tokio::io::copy_buf(&mut self.receiver.frames.stream, &mut sink) => {}
            () = tokio::time::sleep(limit) => {}
        }
    }
}

impl Process {
    pub(super) fn new(
        Operation { reply, receiver, input }: Operation,
        timeout_ms: Option<u64>,
    ) -> Result<Self> {
        let time_limit = receiver.guest.time_for_command(timeout_ms);
        match reply {
            Reply::Started(started) => {
                Ok(Self { started, output: OutputStream::new(receiver), input, time_limit })
            }
            Reply::Failed(failure) => Err(refusal(failure)),
            _ => Err(unexpected_reply()),
        }
    }

    /// Follows it to its end. The guest is not relied on to keep the command's timeout.
    pub async fn wait(&mut self, on_output: impl FnMut(Kind, &[u8])) -> Result<Exited> {
        within(self.time_limit, self.output.finish(on_output)).await
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::{Arc, Mutex};

    use futures_util::future::BoxFuture;
    use ramet_base::host::TimeScale;
    use ramet_protocol::agent::{Exec, VERSION};
    use ramet_protocol::api::VmId;
    use ramet_store::VmRecord;
    use tokio::io::DuplexStream;

    use super::*;
    use crate::connector::{Connection, Connector};
    use crate::frames;
    use crate::guest::Guest;
    use crate::presence::Presence;

    struct Once(Mutex<Option<DuplexStream>>);

    fn connection(stream: DuplexStream) -> Connection {
        let (reader, writer) = tokio::io::split(stream);
        Connection::new(reader, writer)
    }

    impl Connector for Once {
        fn connect(&self) -> BoxFuture<'_, io::Result<Connection>> {
            Box::pin(async { Ok(connection(self.0.lock().unwrap().take().unwrap())) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn last_input_reaches_a_command_that_prints_more_than_the_connection_holds() {
        const BYTES: usize = 100_000;
        let (near, far) = tokio::io::duplex(1000);
        let command = tokio::spawn(async move {
            let (mut reader, mut writer) = frames::split(connection(far));
            let started = serde_json::json!({"id": "a", "tty": false, "droppedBytes": 0, "keptBytes": 0});
            writer.message(&Reply::Started(serde_json::from_value(started).unwrap())).await.unwrap();
            writer.data(&[1; BYTES]).await.unwrap();
            tokio::io::copy_buf(&mut reader.stream, &mut tokio::io::sink()).await.unwrap()
        });
        let vm = VmRecord::new(VmId::from_random([0; 6]), None, Default::default());
        let (_presence, here) = tokio::sync::watch::channel(Presence::Here);
        let guest = Guest::over(Arc::new(Once(Mutex::new(Some(near)))), &vm, VERSION, here, TimeScale::REAL);
        let Process { output, mut input, .. } = guest.exec(Exec::shell("cat")).await.unwrap();
        output.discard_during(input.data(&[2; BYTES]), Duration::from_secs(10)).await;
        drop(input);
        assert!(command.await.unwrap() > BYTES as u64);
    }
}
