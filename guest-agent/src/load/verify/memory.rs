//! Memory that is verified and rewritten without rest.

use std::hint::black_box;
use std::io;

use super::pattern::Page;
use crate::load::random_below;

/// 8 MiB. The first half changes all the time. The rest changes a little after each call, so that a
/// VM's stack has pages of many ages.
const PAGES: u32 = 2048;
const HOT_PAGES: u32 = PAGES / 2;
const WRITES_PER_PASS: u32 = 256;
const COLD_STRIDE: u64 = 13;
const PAGES_BETWEEN_CHECKS: usize = 64;

pub struct Memory {
    pages: Vec<Page>,
    versions: Vec<u32>,
    /// The number in the first page, which is another on each CPU.
    first: u32,
    calls: u64,
    random: u64,
}

impl Memory {
    pub fn new(cpu: u64) -> Self {
        let first = cpu as u32 * PAGES;
        let pages = (0..PAGES).map(|index| Page::new(first + index, 0)).collect();
        Self { pages, versions: vec![0; PAGES as usize], first, calls: 0, random: cpu }
    }

    /// Calls `also` now and then.
    pub fn pass(&mut self, calls: u64, also: impl Fn() -> io::Result<()>) -> io::Result<()> {
        for (index, (page, version)) in self.pages.iter().zip(&self.versions).enumerate() {
            black_box(page).verify(self.first + index as u32, *version, "memory")?;
            if index % PAGES_BETWEEN_CHECKS == 0 {
                also()?;
            }
        }
        for _ in 0..WRITES_PER_PASS {
            let index = random_below(&mut self.random, HOT_PAGES.into());
            self.rewrite(index as usize);
        }
        if std::mem::replace(&mut self.calls, calls) != calls {
            let start = u64::from(HOT_PAGES) + calls % COLD_STRIDE;
            (start as usize..PAGES as usize)
                .step_by(COLD_STRIDE as usize)
                .for_each(|index| self.rewrite(index));
        }
        Ok(())
    }

    fn rewrite(&mut self, index: usize) {
        self.versions[index] = self.versions[index].wrapping_add(1);
        self.pages[index].fill(self.first + index as u32, self.versions[index]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_has_gone_back_is_named() {
        let mut memory = Memory::new(0);
        let old = memory.pages[1025].clone();
        memory.pass(1, || Ok(())).unwrap();
        memory.pass(1, || Ok(())).unwrap();
        memory.pages[1025] = old;
        assert_eq!(
            memory.pass(1, || Ok(())).unwrap_err().to_string(),
            "word 0 of page 1025 of its memory is 0x1000040100000000, not 0x1000040100000001"
        );
    }
}
