//! Moves file content in large pieces, through a buffer that is allocated once for each copy.

use std::io::{self, ErrorKind, Read, Write};

/// As much as one frame between the host and a guest carries.
const BUFFER_BYTES: usize = 252 << 10;

pub(crate) fn allocate() -> Vec<u8> {
    vec![0; BUFFER_BYTES]
}

/// Reads until `buffer` is full or `input` has ended, and returns how much came.
pub(crate) fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// Unlike `BufWriter`, it lets a reader fill its buffer.
pub(crate) struct Buffered<W: Write> {
    output: W,
    buffer: Vec<u8>,
    filled: usize,
}

impl<W: Write> Buffered<W> {
    pub fn new(output: W) -> Self {
        Self { output, buffer: allocate(), filled: 0 }
    }

    /// Takes all of `input`, and returns its length.
    pub fn copy_from(&mut self, mut input: impl Read) -> io::Result<u64> {
        let mut copied = 0;
        loop {
            let count = fill(&mut input, &mut self.buffer[self.filled..])?;
            self.filled += count;
            copied += count as u64;
            if self.filled < self.buffer.len() {
                return Ok(copied);
            }
            self.write_out()?;
        }
    }

    fn write_out(&mut self) -> io::Result<()> {
        self.output.write_all(&self.buffer[..std::mem::take(&mut self.filled)])
    }
}

impl<W: Write> Write for Buffered<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.copy_from(bytes).map(|_| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_out()?;
        self.output.flush()
    }
}

/// Flushes, so that after an error the entries before it still arrive.
impl<W: Write> Drop for Buffered<W> {
    fn drop(&mut self) {
        let _ = self.write_out();
    }
}
