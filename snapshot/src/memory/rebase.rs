//! Moving a running memory onto other layers with the same content.
//!
//! This one step frees the private pages that a seal has copied, leaves layers in RAM for their
//! files on disk, and lets go of layers that were merged.

use std::collections::VecDeque;

use super::{Backing, Changes, Mapping, Memory, Plan, WriteLog};
use crate::{Context, Error, Pages, Result, Stack};

/// The most that one pause remaps (8 MiB), and in how many pieces.
const STEP_PAGES: u64 = 2048;
const STEP_PIECES: usize = 128;
/// The most that a rebase which waits may leave private (512 MiB). The host cannot reclaim it.
const MAX_WAITING_PAGES: u64 = 1 << 17;

/// A rebase under way. It may be given up between steps, at the cost of repeating them later.
pub struct Rebase {
    plan: Plan,
    pending: VecDeque<Pages>,
    can_wait: bool,
}

impl Rebase {
    /// Whether all that it frees is a bounded number of private pages whose copies are on disk.
    pub fn can_wait(&self) -> bool {
        self.can_wait
    }
}

impl Memory {
    /// `new` must have the content of the present stack. Seals build on it from now on, and the
    /// returned steps, if any, which a seal or a trim makes void, move the mappings.
    pub fn begin_rebase(&mut self, new: Stack) -> Result<Option<Rebase>> {
        let Backing::Stacked { stack, mapped } = &mut self.backing else {
            return Err(Error::Invalid("memory that was never sealed has no layers to leave".to_owned()));
        };
        *stack = new.clone();
        let on_disk = new.layers().iter().all(|layer| !layer.is_in_ram());
        let only_private = on_disk && mapped.is_within(&new) && !self.partly_rebased;
        let plan = Plan::new(new, self.max_mappings);
        let differences = plan.differences(mapped);
        if differences.is_empty() {
            *mapped = plan;
            return Ok(None);
        }
        let can_wait = only_private && differences.count() <= MAX_WAITING_PAGES;
        let pending = differences.iter().flat_map(|run| run.split(STEP_PAGES)).collect();
        Ok(Some(Rebase { plan, pending, can_wait }))
    }

    /// Remaps a bounded part, and returns what is left to do. Nothing may write to the memory
    /// during this call, and after an error the guest must not run.
    pub fn continue_rebase(&mut self, mut rebase: Rebase, log: &impl WriteLog) -> Result<Option<Rebase>> {
        let mut changes = self.shared.changes();
        log.drain(&mut changes.written).doing("read the log of written pages")?;
        let mapping = &self.shared.mapping;
        let (mut pages, mut pieces) = (0, 0);
        self.partly_rebased = true;
        while pages < STEP_PAGES && pieces < STEP_PIECES {
            let Some(next) = rebase.pending.pop_front() else {
                if let Backing::Stacked { mapped, .. } = &mut self.backing {
                    *mapped = rebase.plan;
                }
                self.partly_rebased = false;
                return Ok(None);
            };
            remap(mapping, next, &rebase.plan, &changes)?;
            pages += next.count();
            pieces += 1;
        }
        Ok(Some(rebase))
    }

    /// Frees every private page that has not been written since the last seal, and makes a rebase void. A
    /// rebase leaves those that a seal found to equal the layer below. Nothing may write to the memory
    /// during this call, and after an error the guest must not run.
    pub fn remap_all(&mut self, log: &impl WriteLog) -> Result<()> {
        let Backing::Stacked { stack, mapped } = &mut self.backing else { return Ok(()) };
        let mut changes = self.shared.changes();
        log.drain(&mut changes.written).doing("read the log of written pages")?;
        *mapped = Plan::new(stack.clone(), self.max_mappings);
        self.partly_rebased = false;
        stack
            .all()
            .split(STEP_PAGES)
            .try_for_each(|pages| remap(&self.shared.mapping, pages, mapped, &changes))
    }
}

/// Makes `pages` show the plan, except where they have changed since the last seal.
fn remap(mapping: &Mapping, pages: Pages, plan: &Plan, changes: &Changes) -> Result<()> {
    // Released pages are anonymous already, and must stay zeros.
    for (piece, _) in changes.released.pieces(pages).filter(|(_, released)| !released) {
        let written: Vec<_> =
            changes.written.runs_within(piece).map(|run| (run.start, mapping.read(run))).collect();
        plan.apply(mapping, piece).doing("remap the guest's memory")?;
        written.iter().for_each(|(first, bytes)| mapping.write(*first, bytes));
    }
    Ok(())
}
