//! The connection on which a guest's programs call the daemon.

use std::io;

use ramet_protocol::agent::{Answer, Call, CallId, Notices, Reply, Request};
use ramet_protocol::limits::MAX_CALL_BYTES;
use tokio::sync::oneshot;

use crate::connector::Connection;
use crate::frames::{self, FrameReader, FrameWriter, Received};

/// This is the connection that carried the greeting. Reusing it adds nothing to a start, and no call arrives
/// before the guest knows its identity. When this is dropped, the guest is greeted again.
pub struct CallConnection {
    reader: FrameReader,
    writer: FrameWriter,
    _until_dropped: Option<oneshot::Sender<()>>,
}

impl CallConnection {
    pub fn over(connection: Connection) -> Self {
        let (reader, writer) = frames::split(connection);
        Self::new(reader, writer, None)
    }

    fn new(mut reader: FrameReader, writer: FrameWriter, until_dropped: Option<oneshot::Sender<()>>) -> Self {
        reader.limit_each(MAX_CALL_BYTES);
        Self { reader, writer, _until_dropped: until_dropped }
    }

    /// Also returns a receiver that completes when the connection is dropped.
    pub(crate) fn watched(reader: FrameReader, writer: FrameWriter) -> (Self, oneshot::Receiver<()>) {
        let (until_dropped, dropped) = oneshot::channel();
        (Self::new(reader, writer, Some(until_dropped)), dropped)
    }

    /// Call this first. Returns the ids of the waits that are still open in the guest.
    pub async fn open(&mut self, notices: Notices) -> io::Result<Vec<CallId>> {
        self.writer.message(&Request::Calls { notices }).await?;
        match self.receive().await? {
            Reply::Waits { ids } => Ok(ids),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Cancel safe.
    pub async fn next_call(&mut self) -> io::Result<(CallId, Call)> {
        match self.receive().await? {
            Reply::Call { id, call } => Ok((id, call)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub async fn answer(&mut self, id: CallId, answer: Answer) -> io::Result<()> {
        self.writer.message(&Request::Answer { id, answer }).await
    }

    /// Replaces the files in the guest's `/run/ramet/notices`.
    pub async fn set_notices(&mut self, notices: Notices) -> io::Result<()> {
        self.writer.message(&Request::Notices { notices }).await
    }

    async fn receive(&mut self) -> io::Result<Reply> {
        match self.reader.next().await? {
            Received::Reply(reply) => Ok(reply),
            Received::Data(..) => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
