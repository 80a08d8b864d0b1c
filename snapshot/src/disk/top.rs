//! The writable top of a disk: a sparse image, then a bitmap of the pages that it holds.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use crate::pages::CHUNK_PAGES;
use crate::{Change, Draft, PAGE_SIZE, PageSet, Pages, Stack, space, sparse};

/// How much a top may grow between two checks of the host's free space.
const GROWTH_STEP_BYTES: u64 = 1 << 20;

pub(super) fn length(pages: u64) -> u64 {
    (pages + pages.div_ceil(CHUNK_PAGES)) * PAGE_SIZE
}

pub(super) struct Top {
    draft: Draft,
    disk: Pages,
    written: PageSet,
    /// The written pages that were then discarded.
    zero: PageSet,
    /// The pages of the bitmap that differ from the file's.
    stale: BTreeSet<u64>,
    /// Whether a stale bit hides data in a layer below.
    hides_data: bool,
    /// Whether a flush has failed. Linux reports a failed write-back only once, and then marks the lost pages
    /// clean.
    failed: bool,
    /// How much more it may grow before the next check of free space.
    may_grow: u64,
}

impl Top {
    pub fn new(draft: Draft, disk: Pages) -> Self {
        let (written, zero) = Default::default();
        Self {
            draft,
            disk,
            written,
            zero,
            stale: BTreeSet::new(),
            hides_data: false,
            failed: false,
            may_grow: 0,
        }
    }

    pub fn file(&self) -> &File {
        &self.draft.file
    }

    pub fn written(&self) -> &PageSet {
        &self.written
    }

    /// Fails if writing these pages would take space, and the host's disk counts as full.
    pub fn check_room(&mut self, pages: Pages) -> io::Result<()> {
        let unwritten = self.written.pieces(pages).filter(|(_, known)| !known).map(|(new, _)| new);
        let needed: u64 = unwritten.chain(self.zero.runs_within(pages)).map(Pages::bytes).sum();
        if needed > self.may_grow {
            self.may_grow = space::require_spare_bytes(self.file())?.min(GROWTH_STEP_BYTES);
        }
        self.may_grow = self.may_grow.saturating_sub(needed);
        Ok(())
    }

    pub fn note_written(&mut self, pages: Pages, below: &Stack) {
        for (new, _) in self.written.pieces(pages).filter(|(_, known)| !known) {
            self.stale.extend(new.start / CHUNK_PAGES..new.end.div_ceil(CHUNK_PAGES));
            self.hides_data = self.hides_data || below.pieces(new).any(|(_, layer)| layer.is_some());
        }
        self.written.insert(pages);
        self.zero.remove(pages);
    }

    pub fn discard(&mut self, pages: Pages, below: &Stack) -> io::Result<()> {
        let mut holds_data: Vec<Pages> = self.written.runs_within(pages).collect();
        if !holds_data.is_empty() {
            match sparse::punch(self.file(), pages) {
                // Discarding is advice, which a file system without holes cannot follow.
                Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
                result => result?,
            }
        }
        holds_data.extend(below.pieces(pages).filter(|(_, layer)| layer.is_some()).map(|(piece, _)| piece));
        for piece in holds_data {
            self.note_written(piece, below);
            self.zero.insert(piece);
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        // A bit that reached the disk before its page would show zeros after a power cut. That is
        // the old content unless a layer below holds the page, so only then is a second sync needed.
        if self.hides_data {
            self.sync()?;
        }
        for &chunk in &self.stale {
            self.draft.write((self.disk.end + chunk) * PAGE_SIZE, &self.written.chunk_bytes(chunk))?;
        }
        self.sync()?;
        self.stale.clear();
        self.hides_data = false;
        Ok(())
    }

    pub fn check(&self) -> io::Result<()> {
        if self.failed { Err(io::Error::other("an earlier flush of the disk failed")) } else { Ok(()) }
    }

    fn sync(&mut self) -> io::Result<()> {
        self.check()?;
        self.draft.file.sync_data().inspect_err(|_| self.failed = true)
    }

    pub fn finish(mut self) -> (Draft, Change) {
        self.zero.runs().for_each(|run| self.written.remove(run));
        (self.draft, Change { data: self.written.runs().collect(), zero: self.zero.runs().collect() })
    }
}

/// What the top of a VM that is gone held at its last flush.
pub(crate) fn recover(file: &File, disk: Pages) -> io::Result<Change> {
    let mut written = PageSet::default();
    // A top that was never flushed may have lost its length in a power cut.
    let length = length(disk.end).min(file.metadata()?.len());
    sparse::visit_data(
        file,
        length,
        [Pages::new(disk.end, length / PAGE_SIZE)].into_iter(),
        |offset, bytes| {
            let words: Vec<u64> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
            written.insert_bitmap((offset - disk.bytes()) * 8, &words);
            Ok(())
        },
    )?;
    Ok(Change { data: written.runs_within(disk).collect(), ..Change::default() })
}
