//! The newest output of a command, for a client that attaches later.

use std::collections::VecDeque;

use ramet_protocol::agent::frame::Kind;
use ramet_protocol::limits::MAX_KEPT_OUTPUT_BYTES;

/// Small writes to one stream are joined up to this size, which is also the unit in which old output is
/// dropped.
const JOINED_BYTES: usize = 4096;
/// Large writes are split, so that no more than this is dropped at once.
const MAX_CHUNK_BYTES: usize = 64 << 10;
/// What a chunk is counted as beyond its bytes, so that many tiny ones cannot take more memory.
const CHUNK_COST: usize = 64;

#[derive(Default)]
pub struct Kept {
    chunks: VecDeque<(Kind, Vec<u8>)>,
    bytes: usize,
    dropped_bytes: u64,
}

impl Kept {
    pub fn push(&mut self, kind: Kind, bytes: &[u8]) {
        bytes.chunks(MAX_CHUNK_BYTES).for_each(|chunk| self.push_chunk(kind, chunk));
    }

    fn push_chunk(&mut self, kind: Kind, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some((last, chunk)) if *last == kind && chunk.len() + bytes.len() <= JOINED_BYTES => {
                chunk.extend(bytes)
            }
            _ => self.chunks.push_back((kind, bytes.to_vec())),
        }
        self.bytes += bytes.len();
        while self.cost() > MAX_KEPT_OUTPUT_BYTES
            && let Some((_, oldest)) = self.chunks.pop_front()
        {
            self.bytes -= oldest.len();
            self.dropped_bytes += oldest.len() as u64;
        }
    }

    pub fn chunks(&self) -> impl Iterator<Item = (Kind, &[u8])> {
        self.chunks.iter().map(|(kind, bytes)| (*kind, bytes.as_slice()))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes as u64
    }

    pub fn cost(&self) -> usize {
        self.bytes + self.chunks.len() * CHUNK_COST
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }
}
