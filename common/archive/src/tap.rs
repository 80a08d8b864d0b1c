//! The stream under the tar library, shared with the unpacker.
//!
//! The library holds an entry's headers in memory however long they are, does not show a sparse file's
//! extents, and reads its holes as zeros, which for a large file takes hours. So this limits and keeps the
//! headers, and lets the unpacker read an entry's content past the library.

use std::cell::RefCell;
use std::io::{self, Read};

use crate::invalid;

/// The most that may come before an entry's content.
const MAX_HEADER_BYTES: usize = 64 << 10;

pub(crate) struct Tap<R>(RefCell<State<R>>);

struct State<R> {
    input: R,
    /// How far the library has read.
    position: u64,
    /// What it has read since the last entry's content.
    headers: Vec<u8>,
    /// Content that was read past the library, which has yet to skip it.
    taken: u64,
}

/// Reads the content of the entry that the library has just returned.
pub(crate) struct Content<'a, R>(pub &'a Tap<R>);

impl<R> Tap<R> {
    pub fn new(input: R) -> Self {
        Self(RefCell::new(State { input, position: 0, headers: Vec::new(), taken: 0 }))
    }

    /// Call it once for each entry. Returns what the library has read from `position` on.
    pub fn end_headers(&self, position: u64) -> Vec<u8> {
        let state = &mut *self.0.borrow_mut();
        let mut headers = std::mem::take(&mut state.headers);
        let count = state.position.saturating_sub(position) as usize;
        headers.split_off(headers.len().saturating_sub(count))
    }
}

/// For the library.
impl<R: Read> Read for &Tap<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = &mut *self.0.borrow_mut();
        let count = if state.taken > 0 {
            // It only throws these bytes away.
            let count = state.taken.min(buffer.len() as u64);
            state.taken -= count;
            count as usize
        } else {
            let count = state.input.read(buffer)?;
            state.headers.extend(&buffer[..count]);
            if state.headers.len() > MAX_HEADER_BYTES {
                return Err(invalid("the archive has a header of over 64 KiB"));
            }
            count
        };
        state.position += count as u64;
        Ok(count)
    }
}

impl<R: Read> Read for Content<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = &mut *self.0.0.borrow_mut();
        let count = state.input.read(buffer)?;
        state.taken += count as u64;
        Ok(count)
    }
}
