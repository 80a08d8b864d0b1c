//! Whole reads and writes of scattered buffers.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};

use rustix::io::{pread, preadv, pwritev, retry_on_intr};

/// Fills the next `length` bytes of `buffers`, from `file` or with zeros, and moves past them.
pub fn read(
    file: Option<&File>,
    mut offset: u64,
    mut length: usize,
    buffers: &mut &mut [IoSliceMut<'_>],
) -> io::Result<()> {
    IoSliceMut::advance_slices(buffers, 0);
    while length > 0 {
        let mut total = 0;
        let fitting = buffers.iter().take_while(|buffer| {
            total += buffer.len();
            total <= length
        });
        let whole = fitting.count();
        let done = match (file, &mut **buffers) {
            (_, []) => 0,
            (Some(file), [first, ..]) if whole == 0 => {
                retry_on_intr(|| pread(file, &mut first[..length], offset))?
            }
            (Some(file), buffers) => retry_on_intr(|| preadv(file, &mut buffers[..whole], offset))?,
            (None, [first, ..]) => {
                let count = length.min(first.len());
                first[..count].fill(0);
                count
            }
        };
        if done == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(buffers, done);
        offset += done as u64;
        length -= done;
    }
    Ok(())
}

pub fn write(file: &File, mut offset: u64, mut buffers: &mut [IoSlice<'_>]) -> io::Result<()> {
    IoSlice::advance_slices(&mut buffers, 0);
    while !buffers.is_empty() {
        let done = retry_on_intr(|| pwritev(file, buffers, offset))?;
        if done == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut buffers, done);
        offset += done as u64;
    }
    Ok(())
}
