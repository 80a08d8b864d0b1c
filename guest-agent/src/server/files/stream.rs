//! Frames on a stream that blocks, as readers and writers.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Write};

use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, Kind};
use ramet_protocol::agent::{Input, Reply};

pub fn reply(mut stream: &File, reply: &Reply) -> io::Result<()> {
    stream.write_all(&frame::message(reply)?)
}

pub fn send<'a>(
    stream: &'a File,
    produce: impl FnOnce(&mut BufWriter<Outgoing<'a>>) -> io::Result<()>,
) -> io::Result<Reply> {
    reply(stream, &Reply::Ready)?;
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, Outgoing(stream));
    produce(&mut output)?;
    output.flush().map(|()| Reply::Done)
}

pub struct Outgoing<'a>(&'a File);

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(&frame::data(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The host's data. It ends only where the host says so; a lost connection is an error.
pub struct Incoming<'a> {
    stream: &'a File,
    chunk: Cursor<Vec<u8>>,
    ended: bool,
}

impl<'a> Incoming<'a> {
    pub fn new(stream: &'a File) -> Self {
        Self { stream, chunk: Cursor::default(), ended: true }
    }

    /// Asks the host for the data.
    pub fn receive(&mut self, consume: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<Reply> {
        reply(self.stream, &Reply::Ready)?;
        self.ended = false;
        consume(self)?;
        self.discard_rest().map(|()| Reply::Done)
    }

    pub fn discard_rest(&mut self) -> io::Result<()> {
        io::copy(self, &mut io::sink()).map(drop)
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.ended && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            match Frame::read(&mut self.stream)? {
                Frame { kind: Kind::Data, payload } => self.chunk = Cursor::new(payload),
                frame => self.ended = frame.message::<Input>()? == Input::End,
            }
        }
        self.chunk.read(buffer)
    }
}
