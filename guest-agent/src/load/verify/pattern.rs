//! The content of a page, from which both a stale page and a misplaced one can be told.

use std::io;

pub const PAGE_BYTES: usize = 4096;

/// Aligned as direct I/O needs it.
#[derive(Clone)]
#[repr(align(4096))]
pub struct Page(pub [u8; PAGE_BYTES]);

impl Page {
    pub fn new(number: u32, version: u32) -> Self {
        let mut page = Self([0; PAGE_BYTES]);
        page.fill(number, version);
        page
    }

    pub fn fill(&mut self, number: u32, version: u32) {
        for (bytes, place) in self.0.as_chunks_mut().0.iter_mut().zip(0..) {
            *bytes = word(number, version, place).to_le_bytes();
        }
    }

    /// `what` says where the page is kept.
    pub fn verify(&self, number: u32, version: u32, what: &str) -> io::Result<()> {
        let words = self.0.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        match words.zip(0..).find(|&(found, place)| found != word(number, version, place)) {
            None => Ok(()),
            Some((found, place)) => Err(io::Error::other(format!(
                "word {place} of page {number} of its {what} is {found:#x}, not {:#x}",
                word(number, version, place)
            ))),
        }
    }
}

/// In hexadecimal: a 1, three digits of the place, four of the page's number and eight of its version.
fn word(number: u32, version: u32, place: u64) -> u64 {
    1 << 60 | place << 48 | u64::from(number) << 32 | u64::from(version)
}
