//! Knowing which pages differ from the stack.

use std::fs::File;
use std::io;
use std::mem::take;

use super::{Guest, Kind, Memory};
use crate::{Context, PageSet, Pages, Result, Runs, sparse};

#[derive(Default)]
pub struct Changes {
    /// Pages that may have been written since the last seal.
    pub written: PageSet,
    /// Pages that are zeros, unless they are in `written`.
    pub released: PageSet,
    /// The written pages of which the next layer has a copy that was right at the last update. That layer is the
    /// top, except during a seal into a file.
    pub copied: PageSet,
    /// All pages that have ever been copied into the next layer. Its other pages are zeros.
    pub stored: PageSet,
}

impl Memory {
    /// Starts the log of writes. From then on, [`Self::update_changes`] finds every write without pausing the guest.
    pub(super) fn start_logging(&mut self, guest: &impl Guest) -> io::Result<()> {
        if !self.is_logged {
            // In this order, so that each write is in the log or before the scan.
            guest.set_logging(true)?;
            let written = self.scan(self.stack.all())?;
            self.record_writes(&written, None);
            self.is_logged = true;
        }
        Ok(())
    }

    /// Brings the changes up to date, at least among `pages`. `draft` is that of a seal into a file.
    pub(super) fn update_changes(
        &mut self,
        pages: Pages,
        guest: &impl Guest,
        draft: Option<&File>,
    ) -> io::Result<()> {
        let mut written = PageSet::default();
        if self.is_logged {
            guest.drain(&mut written)?;
        } else {
            written = self.scan(pages)?;
        }
        self.record_writes(&written, draft);
        Ok(())
    }

    /// What the kernel knows: the pages that were written at any time since they were mapped.
    fn scan(&self, pages: Pages) -> io::Result<PageSet> {
        let (mut written, elsewhere): (PageSet, Runs) = {
            let top = self.shared.top();
            (top.data(pages)?.iter().collect(), top.pages.gaps_within(pages).collect())
        };
        let base = self.mapping().address(self.stack.all()) as u64;
        self.page_map.find(Kind::Private, base, &elsewhere)?.iter().for_each(|run| written.insert(run));
        Ok(written)
    }

    /// Adds the releases so far, and then `written`. A release that came before one of those writes is among
    /// them, and one that came after it leaves a page of zeros to be copied, which does no harm.
    pub(super) fn record_writes(&mut self, written: &PageSet, draft: Option<&File>) {
        let changes = &mut self.changes;
        let mut top = self.shared.top();
        let released = take(&mut top.released);
        for run in released.runs() {
            // This only frees space, since no extent will name these pages.
            changes
                .stored
                .runs_within(run)
                .for_each(|run| drop(sparse::punch(draft.unwrap_or(&top.file), run)));
        }
        changes.released.insert_all(&released);
        changes.written.remove_all(&released);
        changes.written.insert_all(written);
        changes.copied.remove_all(&released);
        changes.copied.remove_all(written);
    }

    /// A page that was written and then released stays in the log. Forget it, since reading it from the top
    /// would allocate it again.
    pub(super) fn forget_emptied(&mut self) -> io::Result<()> {
        let changes = &mut self.changes;
        let top = self.shared.top();
        let released = changes.released.runs().flat_map(|run| top.pages.runs_within(run));
        for piece in released.flat_map(|run| run.split_aligned(self.grain.region_pages())) {
            if changes.written.has_any(piece) && sparse::first_data(&top.file, piece)?.is_none() {
                changes.written.remove(piece);
            }
        }
        Ok(())
    }

    pub(super) fn discard_copies_in_top(&mut self) -> Result<()> {
        (self.changes.copied, self.top_view) = Default::default();
        let top = self.shared.top();
        let punched = self.changes.stored.runs().try_for_each(|run| sparse::punch(&top.file, run));
        punched.doing("free the pages that were copied ahead")?;
        self.changes.stored = PageSet::default();
        Ok(())
    }
}
