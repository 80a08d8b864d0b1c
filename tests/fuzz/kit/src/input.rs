//! A fuzzer's bytes, read as choices.

/// Past its end it reads as zeros, which make each choice the first or the usual one.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Fewer than 64.
    pub fn bytes(&mut self) -> &'a [u8] {
        let length = self.below(64).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word(if limit <= 256 { 1 } else { 3 }) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    /// For one byte in sixteen.
    pub fn rarely(&mut self) -> bool {
        self.byte() >= 240
    }

    /// Mostly a small one, or one at an edge.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ 0..64 => small.into(),
            64..128 => self.word(2),
            bit @ 128..192 => (1u64 << (bit - 128)).wrapping_add_signed(self.pick(&[0, -1, 1])),
            near @ 192..224 => u64::MAX - u64::from(near - 192),
            224.. => self.word(8),
        }
    }

    /// `usual`, and rarely any other number.
    pub fn usually(&mut self, usual: u64) -> u64 {
        if self.rarely() { self.number() } else { usual }
    }

    /// Changes a few bytes, and rarely cuts the end off.
    pub fn spoil(&mut self, bytes: &mut Vec<u8>) {
        if bytes.is_empty() {
            return;
        }
        for _ in 0..=self.below(3) {
            let at = self.below(bytes.len());
            bytes[at] = self.byte();
        }
        if self.rarely() {
            bytes.truncate(self.below(bytes.len()));
        }
    }

    fn word(&mut self, bytes: usize) -> u64 {
        (0..bytes).map(|place| u64::from(self.byte()) << (8 * place)).sum()
    }
}
