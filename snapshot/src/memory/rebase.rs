//! Moving a running memory onto other layers with the same content.
//!
//! This one step frees the pages that a seal has copied, leaves layers in RAM for their files on disk, and
//! lets go of layers that were merged.

use std::collections::VecDeque;
use std::io;

use super::{Guest, MAX_SPARE_PAGES, Memory, Plan};
use crate::{Context, PAGE_SIZE, PageSet, Pages, Result, Stack, sparse};

/// The most that one pause remaps (8 MiB, or else one chunk), and in how many pieces.
const STEP_PAGES: u64 = 2048;
const STEP_PIECES: usize = 128;

/// A rebase under way. It may be given up between steps, at the cost of repeating them later.
pub struct Rebase {
    plan: Plan,
    pending: VecDeque<Pages>,
    can_wait: bool,
}

impl Rebase {
    /// Whether what it frees is bounded, and much of that is pages which the guest may well write again.
    pub fn can_wait(&self) -> bool {
        self.can_wait
    }
}

impl Memory {
    /// `new` must have the content of the present stack. Seals build on it from now on, and the
    /// returned steps, if any, which a seal or a trim makes void, move the mappings.
    pub fn begin_rebase(&mut self, new: Stack) -> Option<Rebase> {
        self.stack = new.clone();
        let is_kept = |held| new.layers().iter().any(|layer| layer.is(held));
        let dropped: u64 =
            self.mapped.layers().iter().filter(|held| !is_kept(held)).map(|held| held.pages()).sum();
        let plan = Plan::new(new, self.grain.max_mappings);
        let mut differences: PageSet = plan.mapped().differences(&self.mapped).iter().collect();
        if differences.count() == 0 {
            self.end_rebase(&plan);
            return None;
        }
        // The top is left in whole chunks.
        let top = self.shared.top();
        let in_top: Vec<_> = top.pages.runs().flat_map(|run| differences.runs_within(run)).collect();
        for run in in_top {
            differences.insert(run.widened(self.grain.chunk_pages).intersect(self.stack.all()));
        }
        let can_wait = !self.partly_rebased
            && dropped <= 2 * self.hot_pages
            && dropped + differences.count() <= MAX_SPARE_PAGES;
        let pending = differences.runs().flat_map(|run| run.split_aligned(self.step_pages())).collect();
        Some(Rebase { plan, pending, can_wait })
    }

    /// Remaps a bounded part, and returns what is left to do. Nothing may write to the memory
    /// during this call, and after an error the guest must not run.
    pub fn continue_rebase(&mut self, mut rebase: Rebase, guest: &impl Guest) -> Result<Option<Rebase>> {
        let mut pages = 0;
        let count = rebase.pending.iter().take(STEP_PIECES).take_while(|piece| {
            let has_room = pages < STEP_PAGES;
            pages += piece.count();
            has_room
        });
        let step: Vec<Pages> = rebase.pending.drain(..count.count()).collect();
        self.partly_rebased = true;
        self.remap(&step, &rebase.plan, guest).doing("remap the guest's memory")?;
        if rebase.pending.is_empty() {
            self.end_rebase(&rebase.plan);
            return Ok(None);
        }
        Ok(Some(Rebase { can_wait: false, ..rebase }))
    }

    /// Frees every page that has not been written since the last seal, and makes a rebase void. A rebase
    /// leaves those that a seal found to equal the layer below. Nothing may write to the memory during this
    /// call, and after an error the guest must not run.
    pub fn remap_all(&mut self, guest: &impl Guest) -> Result<()> {
        let plan = Plan::new(self.stack.clone(), self.grain.max_mappings);
        let all: Vec<Pages> = self.stack.all().split_aligned(self.step_pages()).collect();
        self.remap(&all, &plan, guest).doing("remap the guest's memory")?;
        self.end_rebase(&plan);
        Ok(())
    }

    fn step_pages(&self) -> u64 {
        STEP_PAGES.next_multiple_of(self.grain.chunk_pages)
    }

    fn end_rebase(&mut self, plan: &Plan) {
        self.mapped = plan.mapped();
        self.copied_in = plan.copied_pages();
        self.hot_pages = 0;
        self.partly_rebased = false;
    }

    /// Makes `pieces`, which are in order, show the plan, except where they have changed since the last seal.
    fn remap(&mut self, pieces: &[Pages], plan: &Plan, guest: &impl Guest) -> io::Result<()> {
        let Some((first, last)) = pieces.first().zip(pieces.last()) else { return Ok(()) };
        self.update_changes(Pages::new(first.start, last.end), guest, None)?;
        self.forget_emptied()?;
        let mapping = &self.shared.mapping;
        let changes = &self.changes;
        for &pages in pieces {
            let written: Vec<_> =
                changes.written.runs_within(pages).map(|run| (run, mapping.read(run))).collect();
            for (piece, is_released) in changes.released.pieces(pages) {
                if is_released { mapping.map_private(piece, None) } else { plan.apply(mapping, piece) }?;
            }
            self.shared.top().leave(pages)?;
            for (run, bytes) in &written {
                for (page, bytes) in (run.start..).zip(bytes.chunks(PAGE_SIZE as usize)) {
                    // A page that was written and then released stays in the log, and must not be allocated
                    // again.
                    if bytes != sparse::ZERO_PAGE || !mapping.holds(page, bytes) {
                        mapping.write(page, bytes);
                    }
                }
            }
        }
        Ok(())
    }
}
