//! Choices that are the same on every run, unless `$RAMET_TEST_SEED` asks for others.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    /// The seed is in the output of a test that fails.
    pub fn seeded(default: u64) -> Self {
        let seed = std::env::var("RAMET_TEST_SEED").map_or(default, |seed| seed.parse().unwrap());
        eprintln!("RAMET_TEST_SEED={seed}");
        Self(seed)
    }

    /// A generator for another thread.
    pub fn split(&mut self) -> Self {
        Self(self.number())
    }

    pub fn number(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.number() % limit as u64) as usize
    }

    /// From 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        (self.number() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}
