//! Frames on a stream that blocks, as readers and writers.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IoSlice, Read, Write};

use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, HEADER_BYTES, Kind};
use ramet_protocol::agent::{Input, Reply};
use rustix::io::{retry_on_intr, writev};

use crate::server::bulk::Traffic;

/// For an archive's headers and small files. Larger reads go past this buffer.
const READ_AHEAD_BYTES: usize = 32 << 10;

pub fn reply(mut stream: &File, reply: &Reply) -> io::Result<()> {
    stream.write_all(&frame::message(reply)?)
}

pub fn send<'a>(
    stream: &'a File,
    produce: impl FnOnce(&mut BufWriter<Outgoing<'a>>) -> io::Result<()>,
) -> io::Result<Reply> {
    reply(stream, &Reply::Ready)?;
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, Outgoing { stream, traffic: Traffic::default() });
    produce(&mut output)?;
    output.flush().map(|()| Reply::Done)
}

pub struct Outgoing<'a> {
    stream: &'a File,
    traffic: Traffic,
}

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let header = frame::data_header(chunk.len());
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(chunk)][..];
        while !parts.is_empty() {
            match retry_on_intr(|| writev(self.stream, parts))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => IoSlice::advance_slices(&mut parts, count),
            }
        }
        self.traffic.count_on_socket(self.stream, chunk.len());
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The host's data. It ends only where the host says so; a lost connection is an error.
pub struct Incoming<'a> {
    stream: &'a File,
    traffic: Traffic,
    /// How much of the current frame's payload is still in the stream.
    payload_left: usize,
    ended: bool,
}

impl<'a> Incoming<'a> {
    pub fn new(stream: &'a File) -> Self {
        Self { stream, traffic: Traffic::default(), payload_left: 0, ended: true }
    }

    /// Asks the host for the data.
    pub fn receive(
        &mut self,
        consume: impl FnOnce(BufReader<&mut Self>) -> io::Result<()>,
    ) -> io::Result<Reply> {
        reply(self.stream, &Reply::Ready)?;
        self.ended = false;
        consume(BufReader::with_capacity(READ_AHEAD_BYTES, self))?;
        self.discard_rest().map(|()| Reply::Done)
    }

    pub fn discard_rest(&mut self) -> io::Result<()> {
        io::copy(self, &mut io::sink()).map(drop)
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.ended && self.payload_left == 0 {
            let mut header = [0; HEADER_BYTES];
            self.stream.read_exact(&mut header)?;
            match frame::parse_header(header)? {
                (Kind::Data, length) => self.payload_left = length,
                (kind, length) => {
                    let frame = Frame::read_payload(&mut self.stream, kind, length)?;
                    self.ended = frame.message::<Input>()? == Input::End;
                }
            }
        }
        let wanted = self.payload_left.min(buffer.len());
        if wanted == 0 {
            return Ok(0);
        }
        let count = self.stream.read(&mut buffer[..wanted])?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.payload_left -= count;
        self.traffic.count_on_socket(self.stream, count);
        Ok(count)
    }
}
