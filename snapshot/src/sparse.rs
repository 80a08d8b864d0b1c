//! Walking the data of sparse files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::{PAGE_SIZE, Pages, Runs};

/// How much one read or write moves: enough to spread a system call, and still fit a CPU's cache.
pub(crate) const BATCH_PAGES: u64 = 64;

pub(crate) static ZERO_PAGE: [u8; PAGE_SIZE as usize] = [0; PAGE_SIZE as usize];

/// The first byte of `within` that may be data.
pub(crate) fn first_data(file: &File, within: Pages) -> io::Result<Option<u64>> {
    if within.is_empty() {
        return Ok(None);
    }
    match seek(file, SeekFrom::Data(within.offset())) {
        Ok(start) => Ok(Some(start).filter(|start| *start < within.end * PAGE_SIZE)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The parts of `within` that may hold data. The rest reads as zeros.
pub(crate) fn data_runs(file: &File, mut within: Pages) -> io::Result<Runs> {
    let mut runs = Runs::default();
    while let Some(start) = first_data(file, within)? {
        let run = Pages::covering(start, seek(file, SeekFrom::Hole(start))?.saturating_sub(start));
        runs.push(run.intersect(within));
        within.start = run.end.max(within.start + 1);
    }
    Ok(runs)
}

/// As [`data_runs`], in whole aligned chunks, and without looking at each page.
pub(crate) fn chunks_with_data(
    file: &File,
    ranges: impl Iterator<Item = Pages>,
    chunk_pages: u64,
) -> io::Result<Runs> {
    let mut chunks = Runs::default();
    for mut range in ranges {
        while let Some(start) = first_data(file, range)? {
            let chunk = Pages::one(start / PAGE_SIZE).widened(chunk_pages);
            chunks.push(chunk.intersect(range));
            range.start = chunk.end;
        }
    }
    Ok(chunks)
}

/// Calls `visit` with the offset and bytes of each stretch of `ranges` that has no all-zero page.
/// `length` is the file's, which may end inside a page.
pub(crate) fn visit_data(
    file: &File,
    length: u64,
    ranges: impl Iterator<Item = Pages>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; (BATCH_PAGES * PAGE_SIZE) as usize];
    for batch in ranges.flat_map(|range| range.split(BATCH_PAGES)) {
        let bytes = &mut buffer[..batch.bytes().min(length.saturating_sub(batch.offset())) as usize];
        file.read_exact_at(bytes, batch.offset())?;
        let pages = bytes.chunks(PAGE_SIZE as usize).zip(0..);
        let used: Runs = pages
            .filter(|(page, _)| **page != ZERO_PAGE[..page.len()])
            .map(|(_, index)| Pages::one(index))
            .collect();
        for run in used.iter() {
            let end = bytes.len().min((run.end * PAGE_SIZE) as usize);
            visit(batch.offset() + run.offset(), &bytes[run.offset() as usize..end])?;
        }
    }
    Ok(())
}

/// Frees the storage of `pages`, which then read as zeros.
pub(crate) fn punch(file: &File, pages: Pages) -> io::Result<()> {
    Ok(fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        pages.offset(),
        pages.bytes(),
    )?)
}
