//! A snapshot as one file, which is written and read in one pass. `docs/guides/export.md` gives the bytes.

use std::io::{self, Read};

use ramet_base::error::{Error, Result};
use ramet_protocol::limits::{MAX_DESCRIPTION_BYTES, MAX_PIECE_BYTES};
use ramet_snapshot::Outline;

use crate::description::Description;
use crate::incoming::{Checked, Incoming};
use crate::outgoing::Outgoing;
use crate::piece;

pub const MEDIA_TYPE: &str = "application/octet-stream";
const MAGIC: &[u8; 8] = b"RAMET-EX";
const VERSION: u32 = 1;
const START_BYTES: usize = MAGIC.len() + 4;
/// A frame's kind and length.
const HEAD_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Description = 1,
    Manifest = 2,
    Piece = 3,
    End = 4,
}

impl Kind {
    fn most_bytes(self) -> usize {
        match self {
            Self::Description => MAX_DESCRIPTION_BYTES,
            Self::Manifest => Outline::MAX_BYTES,
            Self::Piece => 4 + MAX_PIECE_BYTES,
            Self::End => 0,
        }
    }
}

/// Each checksum covers the one before, so no frame can be lost, repeated or moved.
pub(super) struct Chain(blake3::Hash);

impl Chain {
    /// Also returns the file's first bytes.
    pub(super) fn start() -> (Self, Vec<u8>) {
        let start = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        (Self(blake3::hash(&start)), start)
    }

    pub(super) fn frame(&mut self, kind: Kind, parts: &[&[u8]]) -> Vec<u8> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut frame = Vec::with_capacity(HEAD_BYTES + length + blake3::OUT_LEN);
        frame.push(kind as u8);
        frame.extend((length as u32).to_le_bytes());
        for part in parts {
            frame.extend_from_slice(part);
        }
        self.add(&frame);
        frame.extend(self.0.as_bytes());
        frame
    }

    fn add(&mut self, frame: &[u8]) {
        self.0 = blake3::Hasher::new().update(self.0.as_bytes()).update(frame).finalize();
    }
}

/// Gives `emit` the file, a frame at a time. It blocks.
pub fn write(
    description: &Description,
    content: &Outgoing,
    mut emit: impl FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let (mut chain, start) = Chain::start();
    emit(start)?;
    emit(chain.frame(Kind::Description, &[&description.encode()?]))?;
    emit(chain.frame(Kind::Manifest, &[&content.outline.encode()?]))?;
    for (layer, index) in content.layers.iter().zip(0u32..) {
        piece::pack(layer, |piece| emit(chain.frame(Kind::Piece, &[&index.to_le_bytes(), &piece])))?;
    }
    emit(chain.frame(Kind::End, &[]))
}

/// Holds one frame at a time, and shows none whose checksum is wrong. Every method blocks.
pub struct Reader<R> {
    input: R,
    chain: Chain,
    /// The last frame, with its head and its checksum.
    frame: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn open(mut input: R) -> Result<Self> {
        let (chain, _) = Chain::start();
        let mut start = Vec::new();
        input.by_ref().take(START_BYTES as u64).read_to_end(&mut start).map_err(unreadable)?;
        let (magic, version) = start.split_at(start.len().min(MAGIC.len()));
        if magic.is_empty() || !MAGIC.starts_with(magic) {
            let what = if magic.is_empty() { "empty" } else { "not a Ramet archive" };
            return Err(Error::damaged(format_args!("it is {what}; `ramet snapshot export` makes one")));
        }
        match version.try_into().map(u32::from_le_bytes) {
            Ok(VERSION) => Ok(Self { input, chain, frame: start }),
            Ok(0) => Err(altered()),
            Ok(newer) => Err(Error::damaged(format_args!(
                "it has the newer format {newer}, and this Ramet reads {VERSION}; upgrade Ramet"
            ))),
            Err(_) => Err(cut()),
        }
    }

    /// Comes first.
    pub fn head(&mut self) -> Result<(Description, Outline)> {
        let description = Description::decode(self.next(&[Kind::Description])?.1)?;
        Ok((description, Outline::decode(self.next(&[Kind::Manifest])?.1)?))
    }

    /// Reads all the rest.
    pub fn layers(mut self, incoming: Incoming) -> Result<Checked> {
        while let (Kind::Piece, body) = self.next(&[Kind::Piece, Kind::End])? {
            let (layer, piece) = body.split_first_chunk().ok_or_else(altered)?;
            incoming.write(u32::from_le_bytes(*layer) as usize, piece)?;
        }
        incoming.finish()
    }

    fn next(&mut self, expected: &[Kind]) -> Result<(Kind, &[u8])> {
        self.frame.clear();
        self.read(HEAD_BYTES)?;
        let [kind, length @ ..] = *self.frame.first_chunk::<HEAD_BYTES>().ok_or_else(cut)?;
        let length = u32::from_le_bytes(length) as usize;
        let fits = |known: &&Kind| **known as u8 == kind && length <= known.most_bytes();
        let kind = *expected.iter().find(fits).ok_or_else(altered)?;
        self.read(length + blake3::OUT_LEN)?;
        let (frame, checksum) = self.frame.split_at(HEAD_BYTES + length);
        self.chain.add(frame);
        if self.chain.0 != *checksum {
            return Err(altered());
        }
        if kind == Kind::End
            && self.input.by_ref().take(1).read_to_end(&mut Vec::new()).map_err(unreadable)? > 0
        {
            return Err(Error::damaged("it is altered: it has bytes after its end"));
        }
        Ok((kind, &frame[HEAD_BYTES..]))
    }

    /// Memory grows with what arrives, and not with what a length claims.
    fn read(&mut self, count: usize) -> Result<()> {
        let read = self.input.by_ref().take(count as u64).read_to_end(&mut self.frame).map_err(unreadable)?;
        if read == count { Ok(()) } else { Err(cut()) }
    }
}

/// Passes a file on as it is, and reaches its end only if it is whole.
pub struct Whole<R> {
    reader: Reader<R>,
    last: Option<Kind>,
    /// How much of the reader's frame has been passed on.
    passed: usize,
    /// Known once it has been passed on.
    pub description: Option<Description>,
    pub bytes: u64,
}

impl<R: Read> Whole<R> {
    pub fn new(input: R) -> Result<Self> {
        Ok(Self { reader: Reader::open(input)?, last: None, passed: 0, description: None, bytes: 0 })
    }

    fn advance(&mut self) -> Result<()> {
        let expected: &[Kind] = match self.last {
            None => &[Kind::Description],
            Some(Kind::Description) => &[Kind::Manifest],
            Some(Kind::Manifest | Kind::Piece) => &[Kind::Piece, Kind::End],
            Some(Kind::End) => return Ok(()),
        };
        let (kind, body) = self.reader.next(expected)?;
        if kind == Kind::Description {
            self.description = Some(Description::decode(body)?);
        }
        self.last = Some(kind);
        self.passed = 0;
        Ok(())
    }
}

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.passed == self.reader.frame.len() {
            self.advance().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        }
        let count = self.reader.frame.get(self.passed..).unwrap_or_default().read(buffer)?;
        self.passed += count;
        self.bytes += count as u64;
        Ok(count)
    }
}

fn cut() -> Error {
    Error::damaged("the archive is cut short; copy or export it again")
}

fn altered() -> Error {
    Error::damaged("the archive is altered or damaged; copy or export it again")
}

fn unreadable(error: io::Error) -> Error {
    Error::damaged(format_args!("the archive is cut short: {error}"))
}
