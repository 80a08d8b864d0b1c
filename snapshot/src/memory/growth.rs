//! Giving huge pages to a guest that is filling its top.
//!
//! Most hosts give a file in RAM no huge page by themselves, and one for each touch would make an idle fork
//! large. So a helper looks at the top while the guest runs, and asks for them where the guest is at work.

use std::io;

use super::Handle;
use super::mapping::HUGE_PAGES;
use crate::{Pages, allocated_bytes, sparse};

/// A guest that has filled this much of a huge page (512 KiB) will probably fill the rest.
const BEGUN_PAGES: u64 = HUGE_PAGES / 4;
/// Linux hands memory out in blocks of this size (4 MiB), each from its low end, but in either order.
const BLOCK_PAGES: u64 = 2 * HUGE_PAGES;
/// The most that is filled on a guess (16 MiB).
const MAX_GUESS_PAGES: u64 = 8 * HUGE_PAGES;

pub struct Growth {
    allocated: u64,
    /// The run of adjacent pages that was filled most recently.
    streak: Pages,
}

impl Default for Growth {
    fn default() -> Self {
        Self { allocated: 0, streak: Pages::new(u64::MAX, u64::MAX) }
    }
}

impl Growth {
    /// Gives huge pages to the regions that the guest is filling, and returns whether it gave any. Pass
    /// `is_growing` if it did so a moment ago.
    pub fn follow(&mut self, memory: &Handle, is_growing: bool) -> io::Result<bool> {
        let file = memory.0.top().file.clone();
        let allocated = allocated_bytes(&file);
        if allocated == std::mem::replace(&mut self.allocated, allocated) {
            return Ok(false);
        }
        let small: Vec<Pages> = memory.0.top().small.runs().collect();
        let begun = sparse::chunks_with_data(&file, small.into_iter(), HUGE_PAGES)?;
        let mut has_given = false;
        let pieces = begun.iter().flat_map(|run| run.split_aligned(HUGE_PAGES));
        for huge in pieces.filter(|piece| piece.count() == HUGE_PAGES) {
            let is_new = {
                let mut top = memory.0.top();
                if !top.small.contains(huge.start) {
                    continue;
                }
                let is_new = !top.begun.has_any(huge);
                top.begun.insert(huge);
                is_new
            };
            if is_new && is_growing || sparse::data_runs(&file, huge)?.count() >= BEGUN_PAGES {
                memory.give_huge_pages(self.guess(huge));
                has_given = true;
            }
        }
        Ok(has_given)
    }

    /// What the guest is about to fill, now that it has begun on `huge`.
    fn guess(&mut self, huge: Pages) -> Pages {
        let Pages { start, end } = self.streak;
        let reach = self.streak.count().clamp(BLOCK_PAGES, MAX_GUESS_PAGES) / BLOCK_PAGES * BLOCK_PAGES;
        let guess = match start.checked_sub(huge.start) {
            _ if huge.start == end => Pages::new(end, end + self.streak.count().min(MAX_GUESS_PAGES)),
            Some(1..=BLOCK_PAGES) => Pages::new(start.saturating_sub(reach), start),
            _ => {
                self.streak = huge;
                return huge;
            }
        };
        self.streak = Pages::new(start.min(guess.start), end.max(guess.end));
        guess
    }
}

impl Handle {
    /// Applies to those of `pages` that are in the top. Where it fails, the guest just gets small pages.
    pub fn give_huge_pages(&self, pages: Pages) {
        for huge in pages.intersect(self.mapping().all()).split_aligned(HUGE_PAGES) {
            // Before Linux 6.4, `SEEK_DATA` takes a page that is being collapsed for a hole. So this holds the lock
            // under which seals and rebases scan the top, and never works on one that has become a layer.
            let mut top = self.0.top();
            if huge.count() == HUGE_PAGES && top.small.gaps_within(huge).next().is_none() {
                top.small.remove(huge);
                let _ = self.mapping().fill_huge(huge);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of these huge pages a guest begins on before they are filled, and how many are filled in all.
    fn misses_and_fills(order: impl Iterator<Item = u64>) -> (usize, u64) {
        let mut growth = Growth::default();
        let mut filled = crate::PageSet::default();
        let mut misses = 0;
        for huge in order.map(|index| Pages::new(index * HUGE_PAGES, (index + 1) * HUGE_PAGES)) {
            if !filled.has_any(huge) {
                misses += 1;
                filled.insert(growth.guess(huge));
                assert!(filled.contains(huge.start));
            }
        }
        (misses, filled.count() / HUGE_PAGES)
    }

    #[test]
    fn a_guest_that_fills_blocks_in_either_order_is_soon_foreseen() {
        assert_eq!(misses_and_fills(100..228), (19, 128));
        assert_eq!(misses_and_fills((50..114).rev().flat_map(|block| [2 * block, 2 * block + 1])), (19, 128));
    }

    #[test]
    fn a_guest_that_fills_blocks_here_and_there_gets_nothing_that_it_does_not_use() {
        assert_eq!(misses_and_fills([40, 9, 77, 20].into_iter().flat_map(|at| [2 * at, 2 * at + 1])), (8, 8));
    }
}
