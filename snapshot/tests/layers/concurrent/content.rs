//! What the tests write into pages. One number stands for a page's bytes, so a model is cheap to copy.

use ramet_snapshot::PAGE_SIZE;

use super::random::Random;

/// Together with the number of a page, this decides all of the page's bytes.
pub type Version = u32;

pub const ZEROS: Version = 0;

/// Often zeros or a version that the page has had before, since a seal skips a page that equals the
/// layer below, and a merge skips a page of zeros.
pub fn any_version(random: &mut Random) -> Version {
    let choices = if random.one_in(2) { 3 } else { Version::MAX };
    random.below(choices.into()) as Version
}

pub fn bytes(page: u64, version: Version) -> Vec<u8> {
    let word = if version == ZEROS { 0 } else { page << 32 | u64::from(version) };
    word.to_le_bytes().repeat(PAGE_SIZE as usize / 8)
}

/// Panics unless `found` is that version of that page. `place` says where it was read.
#[track_caller]
pub fn check(place: &str, page: u64, version: Version, found: &[u8]) {
    if found == bytes(page, version) {
        return;
    }
    let mut words: Vec<u64> = found.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    words.dedup();
    let parts: Vec<_> = words.iter().map(|word| (word >> 32, *word as Version)).collect();
    panic!(
        "page {page} of {place} should have version {version}, but holds these (page, version): {parts:?}"
    );
}
