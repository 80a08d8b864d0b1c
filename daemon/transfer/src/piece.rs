//! A layer as compressed pieces, each of which stands alone.
//!
//! A piece is a count of runs, the first page and the page count of each, all as 32-bit little-endian
//! words, and then those pages as zstd data. The last page of a layer may be short.

use std::io;

use ramet_base::error::{Error, Result};
use ramet_protocol::limits::{MAX_PIECE_BYTES, MAX_PIECE_PAGES};
use ramet_snapshot::{Layer, PAGE_SIZE, Pages, Runs};
use zstd::bulk::Compressor;

/// The fastest of zstd's ordinary levels.
const LEVEL: i32 = 1;

/// Gives `emit` the pages that are not all zeros, in rising order. It blocks, and holds one piece at a
/// time. A layer that no longer has its hash is an error, after its last piece.
pub fn pack(layer: &Layer, mut emit: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
    let mut compressor = Compressor::new(LEVEL)?;
    let mut flush = |runs: &mut Runs, data: &mut Vec<u8>| -> Result<()> {
        if !data.is_empty() {
            emit(encode(&std::mem::take(runs), &compressor.compress(data)?))?;
            data.clear();
        }
        Ok(())
    };
    let mut runs = Runs::default();
    let mut data = Vec::new();
    let mut stopped = Ok(());
    let hash = layer.read_all(|offset, bytes| {
        if (data.len() + bytes.len()) as u64 > MAX_PIECE_PAGES * PAGE_SIZE {
            stopped = flush(&mut runs, &mut data);
        }
        runs.push(Pages::covering(offset, bytes.len() as u64));
        data.extend_from_slice(bytes);
        if stopped.is_ok() { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
    });
    stopped?;
    let hash = hash?;
    if layer.record().hash.is_some_and(|known| *known != hash) {
        return Err(Error::damaged(format_args!("layer {} has been altered", layer.id())));
    }
    flush(&mut runs, &mut data)
}

pub(super) fn encode(runs: &Runs, compressed: &[u8]) -> Vec<u8> {
    let words =
        [runs.iter().count() as u64].into_iter().chain(runs.iter().flat_map(|run| [run.start, run.count()]));
    let mut piece: Vec<u8> = words.flat_map(|word| (word as u32).to_le_bytes()).collect();
    piece.extend_from_slice(compressed);
    piece
}

/// Gives `write` each offset and its bytes, in a layer of `length` bytes. The list of pages is checked
/// first, and sets the size of the only buffer, whatever the zstd data claims.
pub(super) fn unpack(
    piece: &[u8],
    length: u64,
    mut write: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (spans, compressed) =
        split(piece, length).ok_or_else(|| Error::damaged("a piece's list of pages is not valid"))?;
    let mut data = vec![0; spans.iter().map(|(_, bytes)| bytes).sum()];
    if zstd::bulk::decompress_to_buffer(compressed, &mut data[..]).ok() != Some(data.len()) {
        return Err(Error::damaged("a piece does not unpack to the pages that it lists"));
    }
    let mut rest = &data[..];
    for (offset, count) in spans {
        let bytes;
        (bytes, rest) = rest.split_at(count);
        write(offset, bytes)?;
    }
    Ok(())
}

/// An offset in a layer, and a number of bytes.
type Span = (u64, usize);

fn split(piece: &[u8], length: u64) -> Option<(Vec<Span>, &[u8])> {
    let mut rest = (piece.len() <= MAX_PIECE_BYTES).then_some(piece)?;
    let mut word = || {
        let word;
        (word, rest) = rest.split_first_chunk()?;
        Some(u64::from(u32::from_le_bytes(*word)))
    };
    let mut spans = Vec::new();
    let mut end = 0;
    let mut total = 0;
    for _ in 0..word().filter(|count| *count > 0)? {
        let start = word()?;
        let count = word()?;
        total += count;
        if count == 0 || start < end || total > MAX_PIECE_PAGES || start + count > length.div_ceil(PAGE_SIZE)
        {
            return None;
        }
        end = start + count;
        spans.push((start * PAGE_SIZE, (length.min(end * PAGE_SIZE) - start * PAGE_SIZE) as usize));
    }
    Some((spans, rest))
}
