//! Short exchanges with the agent, for the daemon's own orders. Unlike a user's request, one has a fixed time and
//! a fixed number of bytes for all of its replies together, so a hostile guest cannot drag it out.

use std::io;
use std::time::Duration;

use ramet_protocol::agent::client::Error as AgentError;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::limits::MAX_SHORT_EXCHANGE_BYTES;
use tokio::time::Instant;

use super::Vmm;
use crate::connector::{Connection, connect_until};
use crate::frames::{self, FrameReader, FrameWriter, Received};

/// Lets the last try to connect finish after the deadline, so that the error gives its cause and not a timeout.
const LAST_TRY: Duration = Duration::from_millis(50);

pub(super) struct Exchange {
    pub reader: FrameReader,
    pub writer: FrameWriter,
    pub deadline: Instant,
}

impl Vmm {
    /// The guest has `limit` to accept the connection, and as long again for all that it is then asked.
    pub(super) async fn open_exchange(&self, limit: Duration) -> Result<Exchange, AgentError> {
        let deadline = Instant::now() + limit;
        let give_up = || self.has_ended() || Instant::now() >= deadline;
        let connected = connect_until(&*self.process, self.scale, give_up);

        let connection = by_deadline(deadline + self.scale.of(LAST_TRY), connected).await?;
        Ok(Exchange::over(connection, limit))
    }
}

impl Exchange {
    fn over(connection: Connection, limit: Duration) -> Self {
        let (mut reader, writer) = frames::split(connection);
        reader.limit_total(MAX_SHORT_EXCHANGE_BYTES);
        Self { reader, writer, deadline: Instant::now() + limit }
    }

    /// Sends a request, and returns its first reply.
    pub async fn ask(&mut self, request: &Request) -> Result<Reply, AgentError> {
        by_deadline(self.deadline, self.writer.message(request)).await?;
        let no_reply =
            || io::Error::new(io::ErrorKind::InvalidData, "data came in place of a message").into();
        self.receive().await?.ok_or_else(no_reply)
    }

    /// Skips any output, and returns the next reply.
    pub async fn next_reply(&mut self) -> Result<Reply, AgentError> {
        loop {
            if let Some(reply) = self.receive().await? {
                return Ok(reply);
            }
        }
    }

    /// Reads one frame. Returns `None` if it holds data.
    async fn receive(&mut self) -> Result<Option<Reply>, AgentError> {
        match by_deadline(self.deadline, self.reader.next()).await? {
            Received::Reply(Reply::Failed(failure)) => Err(AgentError::Refused(failure)),
            Received::Reply(reply) => Ok(Some(reply)),
            Received::Data(..) => Ok(None),
        }
    }
}

async fn by_deadline<T>(deadline: Instant, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    // A timeout lets a step finish that is ready at once, however late it is.
    if Instant::now() >= deadline {
        return Err(io::ErrorKind::TimedOut.into());
    }
    tokio::time::timeout_at(deadline, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

#[cfg(test)]
mod tests {
    use ramet_protocol::agent::frame;
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// The error of a request whose answer is the longest frame, in pieces of this size.
    async fn ask(piece: usize, gap: Duration, time: Duration) -> String {
        let (ours, mut agent) = tokio::io::duplex(4096);
        tokio::spawn(async move {
            agent.write_all(&[0, 0, 0, 0x40, 0]).await.unwrap();
            while agent.write_all(&vec![b' '; piece]).await.is_ok() {
                tokio::time::sleep(gap).await;
            }
        });
        let mut exchange = Exchange::over(Connection::new(ours, tokio::io::sink()), time);
        exchange.ask(&Request::Shutdown).await.unwrap_err().to_string()
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_drips_or_floods_its_answer_is_given_up() {
        let dripped = ask(1, Duration::from_millis(10), Duration::from_millis(100)).await;
        assert!(dripped.ends_with("timed out"), "{dripped}");
        let flooded = ask(4096, Duration::ZERO, Duration::from_secs(600)).await;
        assert!(flooded.ends_with("it sent over 65536 bytes"), "{flooded}");
    }

    #[tokio::test]
    async fn output_may_come_before_a_later_reply_but_not_before_the_first() {
        let exchange = || {
            let frames = [frame::data(b"output"), frame::message(&Reply::Done).unwrap()].concat();
            Exchange::over(
                Connection::new(io::Cursor::new(frames), tokio::io::sink()),
                Duration::from_secs(60),
            )
        };
        assert_eq!(exchange().next_reply().await.unwrap(), Reply::Done);
        let error = exchange().ask(&Request::Shutdown).await.unwrap_err().to_string();
        assert!(error.ends_with("data came in place of a message"), "{error}");
    }
}
