//! Readers that count, hash and decompress.

use std::fmt::Write;
use std::io::{self, BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ramet_protocol::api::{Code, Failure};
use ramet_protocol::fetch::Progress;
use ramet_protocol::limits::MAX_ZSTD_WINDOW;
use ring::digest::{Context, SHA256, SHA512};

use crate::error::refusal;

const BUFFER_BYTES: usize = 128 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Where progress goes.
pub type Watcher<'a> = &'a (dyn Fn(Progress) + Sync);

/// Shows `see` all that is read.
pub struct Tap<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Tap<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(&buffer[..length]).map(|()| length)
    }
}

/// Reports progress in bytes, but not too often.
pub fn watched(reader: impl Read, mut progress: Progress, watcher: Watcher) -> impl Read {
    watcher(progress.clone());
    let mut last = Instant::now();
    Tap(reader, move |bytes: &[u8]| {
        progress.done += bytes.len() as u64;
        if last.elapsed() > PROGRESS_INTERVAL {
            last = Instant::now();
            watcher(progress.clone());
        }
        Ok(())
    })
}

pub struct Hasher(&'static str, Context);

impl Hasher {
    pub fn sha256() -> Self {
        Self("sha256", Context::new(&SHA256))
    }

    /// For content that should have this digest. Also makes sure that it is safe in a path or URL.
    pub fn like(digest: &str) -> Result<Self> {
        match digest.split_once(':').filter(|(_, hex)| hex.bytes().all(|c| c.is_ascii_hexdigit())) {
            Some(("sha256", hex)) if hex.len() == 64 => Ok(Self::sha256()),
            Some(("sha512", hex)) if hex.len() == 128 => Ok(Self("sha512", Context::new(&SHA512))),
            _ => bail!("{digest:?} is not a SHA-256 or SHA-512 digest"),
        }
    }

    pub fn tap(&mut self, reader: impl Read) -> impl Read {
        Tap(reader, |bytes: &[u8]| {
            self.1.update(bytes);
            Ok(())
        })
    }

    pub fn with(mut self, bytes: &[u8]) -> Self {
        self.1.update(bytes);
        self
    }

    pub fn finish(self) -> String {
        self.1.finish().as_ref().iter().fold(format!("{}:", self.0), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
    }

    pub fn verify(self, wanted: &str, what: &str) -> Result<()> {
        let found = self.finish();
        if found != wanted {
            bail!(refusal(Code::Damaged, format!("{what} has a wrong digest: {found} in place of {wanted}")));
        }
        Ok(())
    }
}

/// Goes by the first bytes, since media types and file names often lie. Also says whether the
/// stream is compressed.
pub fn decompress<'a>(mut reader: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let mut magic = Vec::new();
    (&mut reader).take(10).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(magic.clone()).chain(reader));
    let unsupported =
        |name| refusal(Code::UnsupportedOption, format!("{name} is not supported; use gzip or zstd"));
    let output: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW.0.ilog2())?;
            Box::new(Zstd(decoder))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => bail!(unsupported("xz")),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => bail!(unsupported("bzip2")),
        _ => return Ok((Box::new(input), false)),
    };
    Ok((Box::new(BufReader::with_capacity(BUFFER_BYTES, output)), true))
}

/// Says what the library's errors are about.
struct Zstd<R>(zstd::Decoder<'static, R>);

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.to_string() {
            // An error of the input, which has its own code.
            _ if error.get_ref().is_some_and(|cause| cause.is::<Failure>()) => error,
            text if text.contains("too much memory") => {
                io::Error::other(format!("its zstd window is over {MAX_ZSTD_WINDOW}"))
            }
            text => io::Error::other(format!("bad zstd data: {text}")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zstd_frame_cannot_claim_all_memory() {
        // A window of 1 TiB, then blocks of 128 KiB of one byte.
        let frame = [&b"\x28\xb5\x2f\xfd\x00\xf0"[..], &b"\x02\x00\x10x".repeat(2000)].concat();
        let error = decompress(&frame[..]).unwrap().0.read(&mut [0]).unwrap_err();
        assert!(error.to_string().contains("window is over"), "{error}");
    }

    #[test]
    fn a_zstd_block_cannot_unpack_to_more_than_the_format_allows() {
        // Eight plain bytes, then one block of 1,024 matches of 64 KiB each.
        let start = b"\x28\xb5\x2f\xfd\x00\x58\x40\0\0abcdefgh\x45\x40\0\0\x84\0\x54\0\0\x34";
        let frame = [&start[..], &[0; 2048], &[1]].concat();
        let error = io::copy(&mut decompress(&frame[..]).unwrap().0, &mut io::sink()).unwrap_err();
        assert!(error.to_string().contains("bad zstd data"), "{error}");
    }
}
