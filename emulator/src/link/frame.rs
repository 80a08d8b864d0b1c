//! The link's wire format: a kind byte, a stream id and a length (both little-endian `u32`), then
//! that many bytes. Both ends are the same executable, so there is no version.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const HEAD_BYTES: usize = 9;
/// With its head, a frame fits the 32 KiB that Linux's virtio console takes in one write.
pub const MAX_PAYLOAD_BYTES: usize = 32 * 1024 - HEAD_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub u32);

/// A listener in the emulated host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Unix(OsString),
    Tcp(SocketAddr),
    /// As `Tcp`, and a reset at either end is a reset at the other. A guest's port needs that, since only a
    /// reset tells some of its clients that an answer was cut.
    Port(SocketAddr),
}

/// What the supervisor and init tell each other.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// From init, with its own monotonic time.
    AskTime { asked: Duration },
    /// The answer: the time since the Unix epoch.
    Time { asked: Duration, now: Duration },
    /// To init: an address that the real host has gained.
    RealAddress(Ipv4Addr),
    /// To init: how much is free on the file system that holds the daemon's disk.
    RealFreeBytes(u64),
    /// To init: send the job SIGTERM, and do not start it again.
    Stop,
    /// From init, last of all: the job's exit status. The disks are unmounted.
    Exited(u8),
    /// From init, last of all: why it could not do the job.
    Failed(String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Message(Message),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Open(StreamId, Target),
    Data(StreamId, Vec<u8>),
    /// The sender has passed on this many bytes, and has room for as many more.
    Credit(StreamId, u32),
    /// The sender will send no more data.
    Finish(StreamId),
    /// The sender can pass on no more data.
    Refuse(StreamId),
    /// The sender's connection was reset.
    Reset(StreamId),
}

impl Frame {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let none = StreamId(0);
        let (kind, id, payload): (u8, _, &[u8]) = match self {
            Self::Message(message) => (0, none, &serde_json::to_vec(message)?),
            Self::Stdout(bytes) => (1, none, bytes),
            Self::Stderr(bytes) => (2, none, bytes),
            Self::Open(id, target) => (3, *id, &serde_json::to_vec(target)?),
            Self::Data(id, bytes) => (4, *id, bytes),
            Self::Credit(id, count) => (5, *id, &count.to_le_bytes()),
            Self::Finish(id) => (6, *id, &[]),
            Self::Refuse(id) => (7, *id, &[]),
            Self::Reset(id) => (8, *id, &[]),
        };
        check_length(payload.len())?;
        Ok([&[kind][..], &id.0.to_le_bytes(), &(payload.len() as u32).to_le_bytes(), payload].concat())
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut head = [0; HEAD_BYTES];
        from.read_exact(&mut head)?;
        let id = StreamId(number(&head[1..5])?);
        let length = number(&head[5..])? as usize;
        check_length(length)?;
        let mut payload = vec![0; length];
        from.read_exact(&mut payload)?;
        Ok(match head[0] {
            0 => Self::Message(serde_json::from_slice(&payload)?),
            1 => Self::Stdout(payload),
            2 => Self::Stderr(payload),
            3 => Self::Open(id, serde_json::from_slice(&payload)?),
            4 => Self::Data(id, payload),
            5 => Self::Credit(id, number(&payload)?),
            6 => Self::Finish(id),
            7 => Self::Refuse(id),
            8 => Self::Reset(id),
            kind => return Err(io::Error::other(format!("no frame is of kind {kind}"))),
        })
    }
}

fn check_length(length: usize) -> io::Result<()> {
    if length > MAX_PAYLOAD_BYTES {
        return Err(io::Error::other(format!("a frame of {length} bytes is too long")));
    }
    Ok(())
}

fn number(bytes: &[u8]) -> io::Result<u32> {
    bytes.try_into().map(u32::from_le_bytes).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn every_frame_reads_back_as_it_was_written() {
        let id = StreamId(0x0102_0304);
        for frame in [
            Frame::Message(Message::Exited(7)),
            Frame::Stdout(vec![0, 255]),
            Frame::Stderr(vec![1]),
            Frame::Open(id, Target::Unix(OsString::from_vec(b"/not \xff UTF-8".into()))),
            Frame::Data(id, vec![9; MAX_PAYLOAD_BYTES]),
            Frame::Credit(id, 70_000),
            Frame::Finish(id),
            Frame::Refuse(id),
        ] {
            assert_eq!(Frame::read(&mut &frame.encode().unwrap()[..]).unwrap(), frame);
        }
    }

    #[test]
    fn a_cut_huge_or_unknown_frame_is_an_error() {
        let cut = [4, 1, 0, 0, 0, 2, 0, 0, 0, 9];
        let huge = [4, 1, 0, 0, 0, 255, 255, 255, 255];
        let unknown = [99, 1, 0, 0, 0, 0, 0, 0, 0];
        let short_credit = [5, 1, 0, 0, 0, 1, 0, 0, 0, 9];
        for mut bytes in [&cut[..], &huge, &unknown, &short_credit] {
            assert!(Frame::read(&mut bytes).is_err());
        }
    }
}
