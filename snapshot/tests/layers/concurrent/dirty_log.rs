//! A log of written pages that promises no more than the VMM's does.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use ramet_snapshot::{PageSet, Pages};

/// One bit for each page.
///
/// The VMM has two logs. A device marks a page after it has written it. KVM marks a page at the
/// guest's first write, and protects it again when the log is drained. Both promise only that a write
/// which ends after one drain is reported by a later one, and that a drain in a pause misses nothing.
/// Marking after the write gives just that, so all workers do it.
pub struct DirtyLog {
    on: AtomicBool,
    words: Vec<AtomicU64>,
}

impl DirtyLog {
    /// A log that ignores marks until it is started.
    pub fn new(pages: u64) -> Self {
        Self {
            on: AtomicBool::new(false),
            words: (0..pages.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// KVM forgets its marks when it stops.
    pub fn set_on(&self, on: bool) {
        self.on.store(on, SeqCst);
        if !on {
            self.drain(&mut PageSet::default());
        }
    }

    pub fn mark(&self, pages: Pages) {
        if self.on.load(SeqCst) {
            for page in pages.start..pages.end {
                self.words[page as usize / 64].fetch_or(1 << (page % 64), SeqCst);
            }
        }
    }

    /// Moves the marks to `written`, one word at a time, while others may be marking.
    pub fn drain(&self, written: &mut PageSet) {
        let words: Vec<u64> = self.words.iter().map(|word| word.swap(0, SeqCst)).collect();
        written.insert_bitmap(0, &words);
    }
}
