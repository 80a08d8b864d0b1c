//! A frame is one byte of [`Kind`], the payload's length as four little-endian bytes, and the payload.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MAX_AGENT_FRAME_BYTES;

pub const HEADER_BYTES: usize = 5;
/// The most data that a sender puts in one frame: whole pages, which with the header fit in four vsock packets.
pub const CHUNK_BYTES: usize = 252 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// JSON.
    Message = 0,
    /// Standard input or output, or the bytes of a file, archive or connection.
    Data = 1,
    /// Standard error.
    ErrorData = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: Kind,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn read(stream: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER_BYTES];
        stream.read_exact(&mut header)?;
        let (kind, length) = parse_header(header)?;
        Self::read_payload(stream, kind, length)
    }

    /// Reads the rest of a frame whose header has been parsed.
    pub fn read_payload(stream: &mut impl Read, kind: Kind, length: usize) -> io::Result<Self> {
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload)?;
        Ok(Self { kind, payload })
    }

    pub fn message<T: DeserializeOwned>(&self) -> io::Result<T> {
        match self.kind {
            Kind::Message => serde_json::from_slice(&self.payload).map_err(invalid),
            _ => Err(invalid("data came in place of a message")),
        }
    }
}

/// Returns the kind and the payload's length, which is within the limit.
pub fn parse_header([kind, length @ ..]: [u8; HEADER_BYTES]) -> io::Result<(Kind, usize)> {
    let kind = match kind {
        0 => Kind::Message,
        1 => Kind::Data,
        2 => Kind::ErrorData,
        _ => return Err(invalid(format!("no frame is of kind {kind}"))),
    };
    Ok((kind, within_limit(u32::from_le_bytes(length) as usize)?))
}

/// The header of a data frame with `length` bytes, which are at most [`CHUNK_BYTES`].
pub fn data_header(length: usize) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = (length as u32).to_le_bytes();
    [Kind::Data as u8, a, b, c, d]
}

/// The payload's length, in a stream that has only data frames.
pub fn parse_data_header(header: [u8; HEADER_BYTES]) -> io::Result<usize> {
    match parse_header(header)? {
        (Kind::Data, length) => Ok(length),
        _ => Err(invalid("something else came in place of data")),
    }
}

/// Appends `bytes` to `buffer`, in as many frames as they need.
pub fn put_data(buffer: &mut Vec<u8>, kind: Kind, bytes: &[u8]) {
    bytes.chunks(CHUNK_BYTES).for_each(|chunk| put(buffer, kind, chunk));
}

pub fn data(bytes: &[u8]) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(HEADER_BYTES + bytes.len());
    put_data(&mut buffer, Kind::Data, bytes);
    buffer
}

/// Fails if the message does not fit in a frame.
pub fn message(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let mut buffer = Vec::with_capacity(HEADER_BYTES + within_limit(json.len())?);
    put(&mut buffer, Kind::Message, &json);
    Ok(buffer)
}

fn put(buffer: &mut Vec<u8>, kind: Kind, payload: &[u8]) {
    buffer.push(kind as u8);
    buffer.extend((payload.len() as u32).to_le_bytes());
    buffer.extend(payload);
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_AGENT_FRAME_BYTES {
        return Err(invalid(format!(
            "a message of {length} bytes is over the limit of {MAX_AGENT_FRAME_BYTES}"
        )));
    }
    Ok(length)
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_data_is_split_and_arrives_whole() {
        let sent: Vec<u8> = (0..3 * CHUNK_BYTES + 1).map(|index| index as u8).collect();
        let encoded = data(&sent);
        let mut stream = encoded.as_slice();
        let frames = std::iter::from_fn(|| Frame::read(&mut stream).ok());
        assert_eq!(frames.flat_map(|frame| frame.payload).collect::<Vec<_>>(), sent);
    }

    #[test]
    fn an_oversized_or_unknown_frame_is_refused_by_its_header() {
        assert!(parse_header([1, 255, 255, 255, 255]).is_err());
        assert!(parse_header([9, 0, 0, 0, 0]).is_err());
        assert!(message(&"x".repeat(MAX_AGENT_FRAME_BYTES)).is_err());
    }
}
