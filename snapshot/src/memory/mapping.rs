//! A stretch of address space whose pages can be mapped from any layer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind::WouldBlock};
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{PAGE_SIZE, Pages};

const HUGE_PAGE_SIZE: usize = 2 << 20;
/// How many pages a huge one has.
pub const HUGE_PAGES: u64 = HUGE_PAGE_SIZE as u64 / PAGE_SIZE;
/// Linux refuses to collapse a page that is in use at that moment.
const COLLAPSE_TRIES: usize = 3;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Every page is mapped for as long as this lives. A guest may change any byte at any time, so the
/// content is only ever reached through raw pointers.
#[derive(Debug)]
pub struct Mapping {
    reserved: usize,
    base: usize,
    pages: u64,
}

impl Mapping {
    /// Zeros, aligned so that KVM can use huge pages.
    pub fn new(pages: u64) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that is not in use.
        let reserved =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), Self::reserved_bytes(pages), READ_WRITE, PRIVATE) }?;
        let reserved = reserved.expose_provenance();
        Ok(Self { reserved, base: reserved.next_multiple_of(HUGE_PAGE_SIZE), pages })
    }

    fn reserved_bytes(pages: u64) -> usize {
        (pages * PAGE_SIZE) as usize + HUGE_PAGE_SIZE
    }

    pub fn all(&self) -> Pages {
        Pages::new(0, self.pages)
    }

    /// The address of the first of `pages`, which must lie inside the mapping.
    pub fn address(&self, pages: Pages) -> *mut u8 {
        assert!(pages.start <= pages.end && pages.end <= self.pages, "{pages:?} is outside the mapping");
        ptr::with_exposed_provenance_mut(self.base + pages.offset() as usize)
    }

    /// Shows `file`, or zeros, at `pages`; writes stay in this process.
    pub fn map_private(&self, pages: Pages, file: Option<&File>) -> io::Result<()> {
        self.map(pages, file, PRIVATE)
    }

    pub fn map_shared(&self, pages: Pages, file: &File) -> io::Result<()> {
        self.map(pages, Some(file), MapFlags::SHARED)
    }

    fn map(&self, pages: Pages, file: Option<&File>, flags: MapFlags) -> io::Result<()> {
        let address = self.address(pages).cast();
        let length = pages.bytes() as usize;
        let flags = flags | MapFlags::FIXED;
        // SAFETY: this replaces only pages of this mapping, to which no reference exists.
        unsafe {
            match file {
                Some(file) => mm::mmap(address, length, READ_WRITE, flags, file, pages.offset()),
                None => mm::mmap_anonymous(address, length, READ_WRITE, flags),
            }
        }?;
        Ok(())
    }

    pub fn advise(&self, pages: Pages, advice: Advice) -> io::Result<()> {
        // SAFETY: advice can at most change the content of these pages, to which no reference exists.
        Ok(unsafe { mm::madvise(self.address(pages).cast(), pages.bytes() as usize, advice) }?)
    }

    /// Backs the whole huge pages among `pages` of a shared file with huge pages now. Unlike a hint,
    /// this works whatever the host's setting for files in RAM, from Linux 6.1 on.
    pub fn fill_huge(&self, pages: Pages) -> io::Result<()> {
        for huge in pages.split_aligned(HUGE_PAGES).filter(|huge| huge.count() == HUGE_PAGES) {
            // Linux collapses only a range that has a page in it.
            self.advise(Pages::one(huge.start), Advice::LinuxPopulateRead)?;
            let is_busy =
                |result: &io::Result<()>| matches!(result, Err(error) if error.kind() == WouldBlock);
            let done = (0..COLLAPSE_TRIES).map(|_| self.collapse(huge)).find(|result| !is_busy(result));
            done.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    fn collapse(&self, pages: Pages) -> io::Result<()> {
        // SAFETY: the range is inside the mapping, and its content does not change.
        match unsafe {
            libc::madvise(self.address(pages).cast(), pages.bytes() as usize, libc::MADV_COLLAPSE)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Copies `pages` from the same place in another mapping.
    pub fn copy_from(&self, other: &Self, pages: Pages) {
        // SAFETY: both ranges are that long, and no slice refers to either.
        unsafe { ptr::copy(other.address(pages), self.address(pages), pages.bytes() as usize) };
    }

    /// Copies `pages` to the same place in `file`.
    pub fn store(&self, pages: Pages, file: &File) -> io::Result<()> {
        // SAFETY: `transfer` passes a range inside the mapping.
        self.transfer(pages, |address, length, offset| unsafe {
            libc::pwrite(file.as_raw_fd(), address.cast(), length, offset)
        })
    }

    /// Fills `pages` from the same place in `file`, or with zeros.
    pub fn load(&self, pages: Pages, file: Option<&File>) -> io::Result<()> {
        // SAFETY: `transfer` passes a range inside the mapping.
        self.transfer(pages, |address, length, offset| unsafe {
            match file {
                Some(file) => libc::pread(file.as_raw_fd(), address.cast(), length, offset),
                None => {
                    address.write_bytes(0, length);
                    length as isize
                }
            }
        })
    }

    fn transfer(&self, pages: Pages, step: impl Fn(*mut u8, usize, i64) -> isize) -> io::Result<()> {
        let address = self.address(pages);
        let length = pages.bytes() as usize;
        let mut done = 0;
        while done < length {
            match step(address.wrapping_add(done), length - done, pages.offset() as i64 + done as i64) {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count @ 1.. => done += count as usize,
                _ if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }

    pub fn read(&self, pages: Pages) -> Vec<u8> {
        let mut bytes = vec![0; pages.bytes() as usize];
        // SAFETY: both ranges are that long, and the vector is not part of the mapping.
        unsafe { ptr::copy_nonoverlapping(self.address(pages), bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    /// Writes `bytes` from the start of page `first` on.
    pub fn write(&self, first: u64, bytes: &[u8]) {
        let address = self.address(Pages::covering(first * PAGE_SIZE, bytes.len() as u64));
        // SAFETY: both ranges are that long, and no slice refers to the mapping.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), address, bytes.len()) };
    }

    /// Whether the memory holds exactly `bytes` from the start of page `first` on.
    pub fn holds(&self, first: u64, bytes: &[u8]) -> bool {
        let address = self.address(Pages::covering(first * PAGE_SIZE, bytes.len() as u64));
        // SAFETY: both ranges are that long.
        unsafe { libc::memcmp(address.cast(), bytes.as_ptr().cast(), bytes.len()) == 0 }
    }

    /// Whether a page here equals the same page of `other`, or zeros.
    pub fn page_equals(&self, page: u64, other: Option<&Self>) -> bool {
        let page = Pages::one(page);
        let other = other.map_or(crate::sparse::ZERO_PAGE.as_ptr(), |other| other.address(page));
        // SAFETY: both point at a whole mapped page.
        unsafe { libc::memcmp(self.address(page).cast(), other.cast(), PAGE_SIZE as usize) == 0 }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` reserved, and it is not used again.
        let _ = unsafe {
            mm::munmap(ptr::with_exposed_provenance_mut(self.reserved), Self::reserved_bytes(self.pages))
        };
    }
}
