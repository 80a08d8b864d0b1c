//! Seeded random choices.

use ramet_snapshot::{LayerId, Pages, Stack};

/// The SplitMix64 generator.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A separate generator, for another thread.
    pub fn split(&mut self) -> Self {
        Self(self.next())
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }

    pub fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    /// One or more consecutive pages among `pages`.
    pub fn part_of(&mut self, pages: Pages) -> Pages {
        let start = pages.start + self.below(pages.count());
        Pages::new(start, start + 1 + self.below(pages.end - start))
    }

    /// About half of the layers of `stack`.
    pub fn layers_of(&mut self, stack: &Stack) -> Vec<LayerId> {
        // The number of layers depends on timing, and must not shift this generator's later choices.
        let mut coin = self.split();
        stack.layers().iter().filter(|_| coin.one_in(2)).map(|layer| layer.id()).collect()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.index(last + 1));
        }
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}
