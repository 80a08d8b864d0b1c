//! Ranges, lists and sets of 4 KiB pages: the unit of both memory and disk.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub const PAGE_SIZE: u64 = 4096;

/// The pages from `start` up to, not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub start: u64,
    pub end: u64,
}

impl Pages {
    pub const fn new(start: u64, end: u64) -> Self {
        Self { start, end }
    }

    pub const fn one(page: u64) -> Self {
        Self::new(page, page + 1)
    }

    /// The pages that these bytes touch.
    pub const fn covering(offset: u64, bytes: u64) -> Self {
        Self::new(offset / PAGE_SIZE, (offset + bytes).div_ceil(PAGE_SIZE))
    }

    /// The pages that these bytes fill.
    pub const fn inside(offset: u64, bytes: u64) -> Self {
        Self::new(offset.div_ceil(PAGE_SIZE), (offset + bytes) / PAGE_SIZE)
    }

    pub const fn count(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub const fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub const fn offset(self) -> u64 {
        self.start * PAGE_SIZE
    }

    pub const fn bytes(self) -> u64 {
        self.count() * PAGE_SIZE
    }

    pub fn intersect(self, other: Self) -> Self {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    /// Consecutive pieces of at most `count` pages.
    pub fn split(self, count: u64) -> impl Iterator<Item = Self> {
        (self.start..self.end)
            .step_by(count as usize)
            .map(move |start| Self::new(start, self.end.min(start + count)))
    }

    /// The pieces between the multiples of `count`.
    pub fn split_aligned(self, count: u64) -> impl Iterator<Item = Self> {
        self.widened(count)
            .split(count)
            .map(move |piece| piece.intersect(self))
            .filter(|piece| !piece.is_empty())
    }

    /// Out to the nearest multiples of `count`.
    pub const fn widened(self, count: u64) -> Self {
        Self::new(self.start / count * count, self.end.next_multiple_of(count))
    }
}

/// Page ranges in rising order, none touching the next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<Pages>);

impl Runs {
    /// Adds a range that starts no lower than the last one.
    pub fn push(&mut self, pages: Pages) {
        self.push_bridging(pages, 0);
    }

    /// These runs, with each gap of at most `gap` pages filled.
    pub fn bridged(&self, gap: u64) -> Self {
        let mut runs = Self::default();
        self.iter().for_each(|run| runs.push_bridging(run, gap));
        runs
    }

    fn push_bridging(&mut self, pages: Pages, gap: u64) {
        match self.0.last_mut() {
            _ if pages.is_empty() => {}
            Some(last) if pages.start <= last.end + gap => last.end = last.end.max(pages.end),
            _ => self.0.push(pages),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Pages> + '_ {
        self.0.iter().copied()
    }

    pub fn count(&self) -> u64 {
        self.iter().map(Pages::count).sum()
    }

    /// One past the highest page.
    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |last| last.end)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Pages> for Runs {
    fn from_iter<I: IntoIterator<Item = Pages>>(ranges: I) -> Self {
        let mut runs = Self::default();
        ranges.into_iter().for_each(|pages| runs.push(pages));
        runs
    }
}

/// Packs rows of numbers as little-endian 32-bit words, which reach 16 TiB when they count pages.
pub(crate) fn pack<const N: usize>(rows: impl Iterator<Item = [u64; N]>) -> Vec<u8> {
    rows.flatten().flat_map(|number| (number as u32).to_le_bytes()).collect()
}

pub(crate) fn unpack<const N: usize>(bytes: &[u8]) -> Option<impl Iterator<Item = [u64; N]>> {
    let (words, []) = bytes.as_chunks::<4>() else { return None };
    let (rows, []) = words.as_chunks::<N>() else { return None };
    Some(rows.iter().map(|row| row.map(|word| u32::from_le_bytes(word).into())))
}

impl Serialize for Runs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&pack(self.iter().map(|run| [run.start, run.count()])))
    }
}

impl<'de> Deserialize<'de> for Runs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        let mut runs = Self::default();
        for [start, count] in unpack(&bytes).ok_or_else(|| de::Error::custom("a page list is cut"))? {
            if start < runs.end() {
                return Err(de::Error::custom("a page list is out of order"));
            }
            runs.push(Pages::new(start, start + count));
        }
        Ok(runs)
    }
}

const CHUNK_WORDS: usize = PAGE_SIZE as usize / 8;
/// The pages whose bits fill one page.
pub(crate) const CHUNK_PAGES: u64 = PAGE_SIZE * 8;

/// A bitmap of pages that takes memory only for the regions in use.
#[derive(Clone, Debug, Default)]
pub struct PageSet {
    chunks: Vec<Option<Box<[u64; CHUNK_WORDS]>>>,
}

impl PageSet {
    pub fn insert(&mut self, pages: Pages) {
        for (index, mask) in masks(pages) {
            *self.word_mut(index) |= mask;
        }
    }

    pub fn remove(&mut self, pages: Pages) {
        for (index, mask) in masks(pages) {
            if self.word(index) & mask != 0 {
                *self.word_mut(index) &= !mask;
            }
        }
    }

    /// Adds a plain bitmap whose lowest bit stands for `first_page`, a multiple of 64.
    pub fn insert_bitmap(&mut self, first_page: u64, words: &[u64]) {
        for (index, word) in words.iter().enumerate().filter(|(_, word)| **word != 0) {
            *self.word_mut(first_page as usize / 64 + index) |= word;
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        for (index, chunk) in other.chunks.iter().enumerate() {
            if let Some(chunk) = chunk {
                self.insert_bitmap(index as u64 * CHUNK_PAGES, &chunk[..]);
            }
        }
    }

    pub fn remove_all(&mut self, other: &Self) {
        for (own, other) in self.chunks.iter_mut().zip(&other.chunks) {
            if let Some((own, other)) = own.as_mut().zip(other.as_ref()) {
                own.iter_mut().zip(other.iter()).for_each(|(own, other)| *own &= !other);
            }
        }
    }

    pub fn has_any(&self, pages: Pages) -> bool {
        self.next_unlike(pages.start, false, pages.end) < pages.end
    }

    pub fn contains(&self, page: u64) -> bool {
        self.word(page as usize / 64) >> (page % 64) & 1 == 1
    }

    pub fn count(&self) -> u64 {
        self.chunks
            .iter()
            .flatten()
            .flat_map(|chunk| chunk.iter())
            .map(|word| u64::from(word.count_ones()))
            .sum()
    }

    pub fn runs(&self) -> impl Iterator<Item = Pages> + '_ {
        self.runs_within(Pages::new(0, self.chunks.len() as u64 * CHUNK_PAGES))
    }

    pub fn runs_within(&self, pages: Pages) -> impl Iterator<Item = Pages> + '_ {
        self.pieces(pages).filter(|(_, inside)| *inside).map(|(run, _)| run)
    }

    pub fn gaps_within(&self, pages: Pages) -> impl Iterator<Item = Pages> + '_ {
        self.pieces(pages).filter(|(_, inside)| !inside).map(|(gap, _)| gap)
    }

    /// Cuts `pages` into the longest pieces that are wholly in the set (`true`) or wholly out of it.
    pub fn pieces(&self, pages: Pages) -> impl Iterator<Item = (Pages, bool)> + '_ {
        let mut start = pages.start;
        std::iter::from_fn(move || {
            (start < pages.end).then(|| {
                let inside = self.contains(start);
                let piece = Pages::new(start, self.next_unlike(start, inside, pages.end));
                start = piece.end;
                (piece, inside)
            })
        })
    }

    /// The bits of chunk `index`, lowest page first.
    pub(crate) fn chunk_bytes(&self, index: u64) -> Vec<u8> {
        let first = index as usize * CHUNK_WORDS;
        (first..first + CHUNK_WORDS).flat_map(|index| self.word(index).to_le_bytes()).collect()
    }

    fn next_unlike(&self, mut page: u64, inside: bool, limit: u64) -> u64 {
        while page < limit {
            let Some(Some(chunk)) = self.chunks.get((page / CHUNK_PAGES) as usize) else {
                if inside {
                    return page;
                }
                page = (page + 1).next_multiple_of(CHUNK_PAGES);
                continue;
            };
            let word = chunk[page as usize / 64 % CHUNK_WORDS];
            let unlike = (if inside { !word } else { word }) >> (page % 64);
            if unlike != 0 {
                return limit.min(page + u64::from(unlike.trailing_zeros()));
            }
            page = (page + 1).next_multiple_of(64);
        }
        limit
    }

    fn word(&self, index: usize) -> u64 {
        match self.chunks.get(index / CHUNK_WORDS) {
            Some(Some(chunk)) => chunk[index % CHUNK_WORDS],
            _ => 0,
        }
    }

    fn word_mut(&mut self, index: usize) -> &mut u64 {
        let chunk = index / CHUNK_WORDS;
        if self.chunks.len() <= chunk {
            self.chunks.resize(chunk + 1, None);
        }
        &mut self.chunks[chunk].get_or_insert_with(|| Box::new([0; CHUNK_WORDS]))[index % CHUNK_WORDS]
    }
}

impl FromIterator<Pages> for PageSet {
    fn from_iter<I: IntoIterator<Item = Pages>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|pages| set.insert(pages));
        set
    }
}

/// The index of each word that holds some of `pages`, and their bits in it.
fn masks(pages: Pages) -> impl Iterator<Item = (usize, u64)> {
    let words = if pages.is_empty() { 0..0 } else { pages.start / 64..pages.end.div_ceil(64) };
    words.map(move |index| {
        let part = pages.intersect(Pages::new(index * 64, index * 64 + 64));
        (index as usize, u64::MAX >> (64 - part.count()) << (part.start % 64))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cbor;

    #[test]
    fn a_set_keeps_runs_across_words_and_chunks() {
        let mut set = PageSet::default();
        set.insert(Pages::new(60, 130));
        set.insert(Pages::new(3 * CHUNK_PAGES - 1, 4 * CHUNK_PAGES));
        set.remove(Pages::new(64, 128));
        let expected =
            [Pages::new(60, 64), Pages::new(128, 130), Pages::new(3 * CHUNK_PAGES - 1, 4 * CHUNK_PAGES)];
        assert_eq!(set.runs().collect::<Vec<_>>(), expected);
        assert_eq!(set.count(), 7 + CHUNK_PAGES);
        let pieces: Vec<_> = set.pieces(Pages::new(62, 70)).collect();
        assert_eq!(pieces, [(Pages::new(62, 64), true), (Pages::new(64, 70), false)]);
    }

    #[test]
    fn a_page_list_out_of_order_is_refused() {
        let bytes = serde_bytes::ByteBuf::from(pack([[5, 2], [6, 1]].into_iter()));
        assert!(cbor::decode::<Runs>(&cbor::encode(&bytes).unwrap()).is_err());
    }
}
