//! The agent's frames on a connection. The guest is not trusted, so what it can make the daemon hold is bounded.

use std::io::{self, IoSlice};

use ramet_protocol::agent::Reply;
use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, HEADER_BYTES, Kind};
use ramet_protocol::json::count_values;
use ramet_protocol::limits::{MAX_AGENT_REPLY_VALUES, MAX_ENDED_COMMANDS, MAX_RUNNING_COMMANDS};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use crate::connector::{Connection, Reader, Writer};

pub(crate) enum Received {
    Reply(Reply),
    Data(Kind, Vec<u8>),
}

pub(crate) struct FrameReader {
    pub stream: BufReader<Reader>,
    /// What has arrived of the next frame.
    header: Vec<u8>,
    payload: Vec<u8>,
    limit: Limit,
}

/// What the agent may send, within the protocol's own limit on a frame.
enum Limit {
    None,
    /// On the payload of each frame.
    Each(usize),
    /// On all frames together, headers included.
    Total {
        left: usize,
        total: usize,
    },
}

pub(crate) struct FrameWriter(pub Writer);

pub(crate) fn split(Connection { reader, writer }: Connection) -> (FrameReader, FrameWriter) {
    let stream = BufReader::new(reader);
    (FrameReader { stream, header: Vec::new(), payload: Vec::new(), limit: Limit::None }, FrameWriter(writer))
}

impl FrameReader {
    /// From now on, all frames together may have this many bytes. It replaces any earlier limit.
    pub fn limit_total(&mut self, bytes: usize) {
        self.limit = Limit::Total { left: bytes, total: bytes };
    }

    /// From now on, each frame's payload may have this many bytes. It replaces any earlier limit.
    pub fn limit_each(&mut self, bytes: usize) {
        self.limit = Limit::Each(bytes);
    }

    /// Cancel safe. An agent that breaks the protocol or a limit gives `InvalidData`.
    pub async fn next(&mut self) -> io::Result<Received> {
        fill(&mut self.stream, &mut self.header, HEADER_BYTES, &mut self.limit).await?;
        let mut header = [0; HEADER_BYTES];
        header.copy_from_slice(&self.header);
        let (kind, length) = frame::parse_header(header)?;
        if let Limit::Each(most) = self.limit
            && length > most
        {
            return Err(too_long(most));
        }
        // One spare byte lets a caller put a tag before the data without growing the buffer.
        self.payload.reserve_exact(length + 1 - self.payload.len());
        fill(&mut self.stream, &mut self.payload, length, &mut self.limit).await?;
        self.header.clear();
        let payload = std::mem::take(&mut self.payload);
        match kind {
            Kind::Message => reply(Frame { kind, payload }).map(Received::Reply),
            _ => Ok(Received::Data(kind, payload)),
        }
    }
}

/// Reads until `buffer` has `length` bytes.
async fn fill(
    stream: &mut BufReader<Reader>,
    buffer: &mut Vec<u8>,
    length: usize,
    limit: &mut Limit,
) -> io::Result<()> {
    while buffer.len() < length {
        let missing = length - buffer.len();
        let wanted = match *limit {
            Limit::Total { left: 0, total } => return Err(too_long(total)),
            Limit::Total { left, .. } => missing.min(left),
            Limit::None | Limit::Each(_) => missing,
        };
        let count = stream.take(wanted as u64).read_buf(buffer).await?;
        if count == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was lost"));
        }
        if let Limit::Total { left, .. } = limit {
            *left -= count;
        }
    }
    Ok(())
}

fn too_long(limit: usize) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent over {limit} bytes"))
}

fn reply(frame: Frame) -> io::Result<Reply> {
    let too_many = |what| io::Error::new(io::ErrorKind::InvalidData, format!("it sent too many {what}"));
    if count_values(&frame.payload) > MAX_AGENT_REPLY_VALUES {
        return Err(too_many("values"));
    }
    match frame.message()? {
        // Well over what the real agent holds.
        Reply::Commands { commands } if commands.len() > 2 * (MAX_RUNNING_COMMANDS + MAX_ENDED_COMMANDS) => {
            Err(too_many("commands"))
        }
        reply => Ok(reply),
    }
}

impl FrameWriter {
    pub async fn message(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.write_all(&frame::message(message)?).await
    }

    pub async fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let header = frame::data_header(chunk.len());
            let mut parts = &mut [IoSlice::new(&header), IoSlice::new(chunk)][..];
            while !parts.is_empty() {
                match self.0.write_vectored(parts).await? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    count => IoSlice::advance_slices(&mut parts, count),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::DuplexStream;

    use super::*;

    fn connected() -> (FrameReader, DuplexStream) {
        let (ours, agent) = tokio::io::duplex(1024);
        (split(Connection::new(ours, tokio::io::sink())).0, agent)
    }

    async fn next_data(reader: &mut FrameReader) -> Result<Vec<u8>, String> {
        match reader.next().await {
            Ok(Received::Data(_, bytes)) => Ok(bytes),
            Ok(Received::Reply(reply)) => panic!("{reply:?}"),
            Err(error) => Err(error.to_string()),
        }
    }

    #[tokio::test]
    async fn a_read_that_is_cancelled_after_any_byte_loses_nothing_and_counts_nothing_twice() {
        let (mut reader, mut agent) = connected();
        let frames = [frame::data(b"one"), frame::data(b"other")].concat();
        reader.limit_total(frames.len());
        let mut received = Vec::new();
        for byte in frames {
            agent.write_all(&[byte]).await.unwrap();
            received.extend(next_data(&mut reader).now_or_never().map(Result::unwrap));
        }
        assert_eq!(received, [&b"one"[..], b"other"]);
    }

    #[tokio::test]
    async fn a_total_limit_covers_all_frames_until_it_is_renewed() {
        let (mut reader, mut agent) = connected();
        agent.write_all(&frame::data(b"12345").repeat(3)).await.unwrap();
        for _ in 0..2 {
            reader.limit_total(19);
            assert_eq!(next_data(&mut reader).await.unwrap(), b"12345");
        }
        assert_eq!(next_data(&mut reader).await.unwrap_err(), "it sent over 19 bytes");
    }

    #[tokio::test]
    async fn a_frame_over_its_own_limit_is_refused_by_its_header() {
        let (mut reader, mut agent) = connected();
        reader.limit_each(5);
        agent.write_all(&frame::data(b"12345").repeat(2)).await.unwrap();
        agent.write_all(&frame::data_header(6)).await.unwrap();
        for _ in 0..2 {
            assert_eq!(next_data(&mut reader).await.unwrap(), b"12345");
        }
        assert_eq!(next_data(&mut reader).await.unwrap_err(), "it sent over 5 bytes");
    }
}
