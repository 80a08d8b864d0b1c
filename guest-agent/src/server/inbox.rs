//! Gathers frames from a stream that does not block. A large payload is read into the buffer that it leaves in.

use std::os::fd::OwnedFd;
use std::{io, mem};

use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, HEADER_BYTES, Kind};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

/// The least room that a read gets.
const MIN_READ_BYTES: usize = 4096;

/// It holds at most one frame and one read.
#[derive(Default)]
pub struct Inbox {
    header: Option<[u8; HEADER_BYTES]>,
    /// What follows `header`, or else the start of a header.
    bytes: Vec<u8>,
}

impl Inbox {
    pub fn unread_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn wants_more(&self) -> bool {
        matches!(self.whole_frame(), Ok(None))
    }

    /// Reads once. Returns how much came, or `None` at the end of the stream.
    pub fn read(&mut self, stream: &OwnedFd) -> Option<usize> {
        let length = self.parsed_header().ok().flatten().map_or(0, |(_, length)| length);
        let missing = length.saturating_sub(self.bytes.len());
        // With the next header, so that the next payload starts a buffer of its own.
        if self.bytes.capacity() - self.bytes.len() < missing.max(1) {
            self.bytes.reserve_exact(missing.clamp(MIN_READ_BYTES, CHUNK_BYTES) + HEADER_BYTES);
        }
        match rustix::io::read(stream, spare_capacity(&mut self.bytes)) {
            Err(Errno::AGAIN | Errno::INTR) => Some(0),
            Ok(0) | Err(_) => None,
            Ok(count) => {
                self.take_header();
                Some(count)
            }
        }
    }

    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        let Some((kind, length)) = self.whole_frame()? else { return Ok(None) };
        let rest = self.bytes.split_off(length);
        let payload = mem::replace(&mut self.bytes, rest);
        self.header = None;
        self.take_header();
        Ok(Some(Frame { kind, payload }))
    }

    fn take_header(&mut self) {
        if self.header.is_none()
            && let Some(header) = self.bytes.first_chunk()
        {
            self.header = Some(*header);
            self.bytes.drain(..HEADER_BYTES);
        }
    }

    fn parsed_header(&self) -> io::Result<Option<(Kind, usize)>> {
        self.header.map(frame::parse_header).transpose()
    }

    /// The next frame's kind and length, once all of it is here.
    fn whole_frame(&self) -> io::Result<Option<(Kind, usize)>> {
        Ok(self.parsed_header()?.filter(|(_, length)| *length <= self.bytes.len()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn frames_arrive_whole_however_the_stream_is_cut() {
        let payloads = [1, 70_000, 3, MIN_READ_BYTES, 20_000].map(|length| vec![length as u8; length]);
        let stream: Vec<_> = payloads.iter().flat_map(|payload| frame::data(payload)).collect();
        for piece_bytes in [3, 4099, 50_000] {
            let (mut host, guest) = UnixStream::pair().unwrap();
            guest.set_nonblocking(true).unwrap();
            let guest = guest.into();
            let mut inbox = Inbox::default();
            let mut arrived = Vec::new();
            for piece in stream.chunks(piece_bytes) {
                host.write_all(piece).unwrap();
                while inbox.read(&guest).unwrap() > 0 {
                    arrived.extend(
                        std::iter::from_fn(|| inbox.next_frame().unwrap()).map(|frame| frame.payload),
                    );
                }
            }
            assert!(arrived == payloads, "{piece_bytes}");
        }
    }
}
