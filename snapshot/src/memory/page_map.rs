//! Asking the kernel about a process's pages (admin-guide/mm/pagemap.rst).
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use crate::{PAGE_SIZE, Pages, Runs};

/// From linux/fs.h.
pub const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610;
const PAGE_IS_FILE: u64 = 1 << 2;
const PAGE_IS_PRESENT_OR_SWAPPED: u64 = 0b11 << 3;
/// The same, in an entry of the file.
const ENTRY_IS_FILE: u64 = 1 << 61;
const ENTRY_IS_PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
const BATCH: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Touched,
    /// Touched, and no longer the page of a file.
    Private,
}

/// `struct pm_scan_arg`.
#[derive(Default)]
#[repr(C)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

pub struct PageMap(File);

impl PageMap {
    pub fn of_this_process() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    pub fn of(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/pagemap")).map(Self)
    }

    /// The pages of that kind among `within`. All count from the address `base`.
    pub fn find(&self, kind: Kind, base: u64, within: &Runs) -> io::Result<Runs> {
        match self.scan(kind, base, within) {
            // Before Linux 6.7.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read(kind, base, within),
            found => found,
        }
    }

    /// Takes time only for what is mapped.
    fn scan(&self, kind: Kind, base: u64, within: &Runs) -> io::Result<Runs> {
        let unwanted = if kind == Kind::Private { PAGE_IS_FILE } else { 0 };
        let mut found = Runs::default();
        // Each is a `struct page_region`.
        let mut regions = vec![[0u64; 3]; BATCH as usize];
        for pages in within.iter() {
            let mut scan = Scan {
                size: size_of::<Scan>() as u64,
                start: base + pages.offset(),
                end: base + pages.offset() + pages.bytes(),
                vec: regions.as_mut_ptr() as u64,
                vec_len: BATCH,
                category_inverted: unwanted,
                category_mask: unwanted,
                category_anyof_mask: PAGE_IS_PRESENT_OR_SWAPPED,
                ..Scan::default()
            };
            while scan.start < scan.end {
                // SAFETY: the call updates `scan`, and writes at most `vec_len` regions.
                let count = unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) };
                let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
                regions[..count]
                    .iter()
                    .for_each(|[start, end, _]| found.push(Pages::covering(start - base, end - start)));
                // Some kernels leave `walk_end` before regions that they have returned.
                scan.start = scan.walk_end.max(base + found.end() * PAGE_SIZE);
            }
        }
        Ok(found)
    }

    fn read(&self, kind: Kind, base: u64, within: &Runs) -> io::Result<Runs> {
        let unwanted = if kind == Kind::Private { ENTRY_IS_FILE } else { 0 };
        let mut found = Runs::default();
        let mut buffer = vec![0; BATCH as usize * 8];
        for batch in within.iter().flat_map(|run| run.split(BATCH)) {
            let entries = &mut buffer[..batch.count() as usize * 8];
            self.0.read_exact_at(entries, (base / PAGE_SIZE + batch.start) * 8)?;
            for (entry, page) in
                entries.as_chunks().0.iter().map(|entry| u64::from_le_bytes(*entry)).zip(batch.start..)
            {
                if entry & ENTRY_IS_PRESENT_OR_SWAPPED != 0 && entry & unwanted == 0 {
                    found.push(Pages::one(page));
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Draft;
    use crate::memory::Mapping;

    #[test]
    fn old_and_new_kernels_tell_a_written_page_from_one_that_was_read_in_any_number_of_pieces() {
        const PAGES: u64 = 3 * BATCH;
        let mapping = Mapping::new(PAGES).unwrap();
        let file = Draft::in_ram(PAGES).unwrap().file;
        mapping.map_private(mapping.all(), Some(&file)).unwrap();
        let written: Runs = (0..PAGES).step_by(2).map(Pages::one).collect();
        written.iter().for_each(|page| mapping.write(page.start, &[1]));
        assert!(mapping.page_equals(7, None));

        let map = PageMap::of_this_process().unwrap();
        let base = mapping.address(mapping.all()) as u64;
        let all = [mapping.all()].into_iter().collect();
        for find in [PageMap::find, PageMap::read] {
            assert_eq!(find(&map, Kind::Private, base, &all).unwrap(), written);
            assert!(
                find(&map, Kind::Touched, base, &all).unwrap().iter().any(|run| run.start < 7 && run.end > 7)
            );
        }
    }
}
