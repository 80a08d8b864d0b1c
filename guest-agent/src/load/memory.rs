//! The memory that the load holds.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::io;

use rustix::mm::{Advice, madvise};

use super::random_below;

const WORDS: usize = 512;
const SAMPLED_PAGES: usize = 256;
pub const PAGE_BYTES: u64 = size_of::<Page>() as u64;

#[repr(align(4096))]
struct Page([u64; WORDS]);

/// Has an effect only on memory that starts at a page, and was not touched yet.
pub fn ask_for_huge_pages<T>(memory: &mut [T]) {
    // SAFETY: the range is the slice's own, and this advice changes none of its bytes.
    let _ = unsafe { madvise(memory.as_mut_ptr().cast(), size_of_val(memory), Advice::LinuxHugepage) };
}

pub fn checksum(words: impl Iterator<Item = u64>) -> u64 {
    words.fold(0, |sum, word| sum.wrapping_mul(0x100_0000_01b3).wrapping_add(word))
}

#[derive(Default)]
pub struct Memory {
    pages: Vec<Page>,
    /// Moves on with each change, so that the next one falls on other pages.
    cursor: usize,
}

impl Memory {
    pub fn fill(&mut self, bytes: u64) -> io::Result<()> {
        *self = Self::default();
        let count = bytes.div_ceil(PAGE_BYTES);
        self.pages.try_reserve_exact(count as usize).map_err(io::Error::other)?;
        // With huge pages, what is contiguous here is contiguous for the host too.
        ask_for_huge_pages(self.pages.spare_capacity_mut());
        let word = |page: u64, index: usize| (page << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.pages.extend((1..=count).map(|page| Page(std::array::from_fn(|index| word(page, index)))));
        Ok(())
    }

    pub fn dirty(&mut self, bytes: u64) -> io::Result<()> {
        let count = self.count(bytes)?;
        self.change(count, 1);
        self.cursor += count;
        Ok(())
    }

    pub fn scatter(&mut self, bytes: u64) -> io::Result<()> {
        let count = self.count(bytes)?;
        self.change(count, self.pages.len() / count.max(1));
        self.cursor += 1;
        Ok(())
    }

    /// Makes the next change start at the first page.
    pub fn rewind(&mut self) -> &mut Self {
        self.cursor = 0;
        self
    }

    /// A checksum of the word that changes, in some pages from all over.
    pub fn sample(&self) -> u64 {
        // An odd stride meets the pages of a scattered change, and those between them.
        let stride = (self.pages.len() / SAMPLED_PAGES) | 1;
        checksum(self.pages.iter().step_by(stride).map(|page| page.0[0]))
    }

    pub fn sum(&self, bytes: u64) -> io::Result<u64> {
        Ok(checksum(self.pages[..self.count(bytes)?].iter().flat_map(|page| &page.0).copied()))
    }

    pub fn spin(&mut self, steps: u64) -> io::Result<()> {
        self.count(PAGE_BYTES)?;
        let mut state = 1;
        let words = (self.pages.len() * WORDS) as u64;
        for _ in 0..steps {
            let index = random_below(&mut state, words) as usize;
            let word = &mut self.pages[index / WORDS].0[index % WORDS];
            *word = (0..16).fold(*word, |word, _| black_box(word.rotate_left(7).wrapping_add(state)));
        }
        Ok(())
    }

    /// One word is enough: a host tracks and copies whole pages.
    fn change(&mut self, count: usize, stride: usize) {
        let held = self.pages.len();
        for step in 0..count {
            let word = &mut self.pages[(self.cursor + step * stride) % held].0[0];
            *word = word.wrapping_add(1);
        }
    }

    fn count(&self, bytes: u64) -> io::Result<usize> {
        let count = bytes.div_ceil(PAGE_BYTES) as usize;
        if count > self.pages.len() {
            return Err(io::Error::other("that is more memory than is held; fill it first"));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed_by(work: impl FnOnce(&mut Memory) -> io::Result<()>) -> Vec<usize> {
        let [mut memory, mut untouched] = [Memory::default(), Memory::default()];
        memory.fill(8 * PAGE_BYTES).and(untouched.fill(8 * PAGE_BYTES)).and(work(&mut memory)).unwrap();
        (0..8).filter(|&page| memory.pages[page].0 != untouched.pages[page].0).collect()
    }

    #[test]
    fn dirtying_goes_on_from_where_it_stopped() {
        assert_eq!(changed_by(|memory| memory.dirty(2 * PAGE_BYTES).and(memory.dirty(1))), [0, 1, 2]);
    }

    #[test]
    fn after_a_rewind_the_same_pages_change_again() {
        let twice =
            |memory: &mut Memory| memory.dirty(2 * PAGE_BYTES).and(memory.rewind().dirty(2 * PAGE_BYTES));
        assert_eq!(changed_by(twice), [0, 1]);
    }

    #[test]
    fn scattering_spreads_over_all_that_is_held() {
        assert_eq!(changed_by(|memory| memory.scatter(4 * PAGE_BYTES)), [0, 2, 4, 6]);
    }
}
