//! Files with holes: finding their data, describing it in GNU tar's sparse headers, and writing them so
//! that zeros take no space.

use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::{buffer, invalid};

/// The smallest hole that common file systems keep.
const PAGE_BYTES: u64 = 4096;
pub(crate) const TAR_BLOCK_BYTES: usize = 512;
/// The headers for this many extents stay within what an unpacker accepts before an entry's content.
const MAX_EXTENTS: usize = 2048;

/// A part of a file that holds data.
pub(crate) type Extent = Range<u64>;

/// The extents of a file, in order, or `None` if it has no holes.
pub(crate) fn find_extents(file: &File, metadata: &Metadata) -> io::Result<Option<Vec<Extent>>> {
    let length = metadata.len();
    if metadata.blocks() * 512 >= length {
        return Ok(None);
    }
    let mut extents: Vec<Extent> = Vec::new();
    // Holes of up to this size are sent as zeros. It grows while there are too many extents.
    let mut bridged = 0;
    let mut position = 0;
    while position < length {
        let start = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start < length => start,
            Ok(_) | Err(Errno::NXIO) => break,
            // The file system cannot tell.
            Err(_) => return Ok(None),
        };
        let end = seek(file, SeekFrom::Hole(start))?.max(start + 1);
        position = end.next_multiple_of(PAGE_BYTES).min(length);
        extents.push(start - start % PAGE_BYTES..position);
        match &mut extents[..] {
            [.., earlier, last] if last.start - earlier.end <= bridged => {
                earlier.end = last.end;
                extents.pop();
            }
            _ => {}
        }
        while extents.len() > MAX_EXTENTS {
            bridged = (bridged * 2).max(PAGE_BYTES);
            extents.dedup_by(|later, earlier| {
                let is_near = later.start - earlier.end <= bridged;
                if is_near {
                    earlier.end = later.end;
                }
                is_near
            });
        }
    }
    Ok((extents.first() != Some(&(0..length))).then_some(extents))
}

/// Makes `header` that of a sparse file. Returns the further headers that must follow it.
pub(crate) fn describe(header: &mut Header, extents: &[Extent], length: u64) -> Vec<u8> {
    header.set_entry_type(EntryType::GNUSparse);
    header.set_size(extents.iter().map(|extent| extent.end - extent.start).sum());
    // An empty extent marks the file's end.
    let mut rest = extents.iter().cloned().chain(std::iter::once(length..length)).peekable();
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, extent) in slots.iter_mut().zip(&mut rest) {
            slot.set_offset(extent.start);
            slot.set_length(extent.end - extent.start);
        }
        rest.peek().is_some()
    };
    let mut has_more = false;
    if let Some(gnu) = header.as_gnu_mut() {
        has_more = fill(&mut gnu.sparse);
        gnu.set_is_extended(has_more);
        gnu.set_real_size(length);
    }
    let mut further = Vec::new();
    while has_more {
        let mut next = GnuExtSparseHeader::new();
        has_more = fill(&mut next.sparse);
        next.set_is_extended(has_more);
        further.extend(next.as_bytes());
    }
    further
}

/// The reverse of [`describe`]. The tar library has checked the extents' order and sizes.
pub(crate) fn described(header: &Header, further: &[u8]) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::new();
    let mut take = |slots: &[GnuSparseHeader]| {
        for slot in slots.iter().filter(|slot| !slot.is_empty()) {
            let start = slot.offset()?;
            extents.push(start..start.saturating_add(slot.length()?));
        }
        io::Result::Ok(())
    };
    take(header.as_gnu().map_or(&[], |gnu| &gnu.sparse))?;
    for block in further.as_chunks::<TAR_BLOCK_BYTES>().0 {
        let mut next = GnuExtSparseHeader::new();
        *next.as_mut_bytes() = *block;
        take(&next.sparse)?;
    }
    Ok(extents)
}

/// Reads a file's extents one after another. It gives as many bytes as they have, or an error.
pub(crate) struct Extents(pub File, pub VecDeque<Extent>);

impl Read for Extents {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, extents) = self;
        while extents.front().is_some_and(Extent::is_empty) {
            extents.pop_front();
        }
        let Some(extent) = extents.front_mut() else { return Ok(0) };
        let wanted = (extent.end - extent.start).min(buffer.len() as u64) as usize;
        let count = file.read_at(&mut buffer[..wanted], extent.start)?;
        if count == 0 && wanted > 0 {
            return Err(invalid("it shrank while it was read"));
        }
        extent.start += count as u64;
        Ok(count)
    }
}

/// Copies all of `content` to `offset`, as [`write_leaving_holes`] does. Returns its length.
pub(crate) fn copy(mut content: impl Read, file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<u64> {
    let mut copied = 0;
    while let count @ 1.. = buffer::fill(&mut content, buffer)? {
        write_leaving_holes(file, &buffer[..count], offset + copied)?;
        copied += count as u64;
    }
    Ok(copied)
}

/// Extends a file that ends in a hole. Asking first is cheaper than a truncation that changes nothing.
pub(crate) fn extend(file: &File, length: u64) -> io::Result<()> {
    if file.metadata()?.len() == length { Ok(()) } else { file.set_len(length) }
}

/// Writes to a part of a file that holds no data yet, and skips the pages that are all zeros. If the last
/// one is, the file stays too short until the caller extends it.
pub fn write_leaving_holes(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let write = |part: Range<usize>| file.write_all_at(&bytes[part.clone()], offset + part.start as u64);
    let mut pending = 0..0;
    while pending.end < bytes.len() {
        let page_rest = PAGE_BYTES - (offset + pending.end as u64) % PAGE_BYTES;
        let page = pending.end..bytes.len().min(pending.end + page_rest as usize);
        if bytes[page.clone()] == [0; PAGE_BYTES as usize][..page.len()] {
            write(pending)?;
            pending = page.end..page.end;
        } else {
            pending.end = page.end;
        }
    }
    write(pending)
}
