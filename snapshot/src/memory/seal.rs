//! Sealing memory, with as little as possible left for the pause.

use std::io;
use std::mem::take;

use ramet_protocol::limits::WRITE_STEP;
use rustix::mm::Advice;

use super::{Backing, Mapping, Memory, Plan, WriteLog};
use crate::space::{WriteBehind, write_back};
use crate::{Change, Context, Draft, Error, PAGE_SIZE, PageSet, Pages, Result, Runs, Stack, sparse};

/// Holes up to this size (256 KiB) stay part of the first layer, to keep its extents few. Larger
/// ones become anonymous memory, since touching a hole of a file in RAM fills it for good.
const SMALL_HOLE_PAGES: u64 = 64;
/// A change in too many pieces to map would be copied in by every child and every resume. Copying
/// gaps up to this size along with it, once, is cheaper, and leaves pieces that they can share.
const SMALL_GAP_PAGES: u64 = 3;
/// A round that copies no more than this (128 KiB) is as short as the pause can use.
const FEW_PAGES: u64 = 32;
const MAX_ROUNDS: usize = 8;

/// A seal under way. Dropping it loses nothing.
pub struct Sealing<'a> {
    memory: &'a mut Memory,
    /// Takes the changed pages; a first seal needs none.
    draft: Option<Draft>,
    behind: WriteBehind,
    data: PageSet,
    zero: PageSet,
    /// Every page that this seal took from the memory's record of changes.
    taken: PageSet,
    copied: u64,
}

pub struct Sealed {
    pub change: Change,
    pub pages_copied_before_pause: u64,
    pub pages_copied_in_pause: u64,
}

/// A seal whose layer is complete, and only remains to be put on the stack.
pub struct Captured<'a> {
    sealing: Sealing<'a>,
    copied_before_pause: u64,
}

impl Memory {
    /// Does the part of a seal for which the guest can run. `draft` is for the new layer, in RAM or
    /// on disk, and is not needed while the memory [is fresh](Memory::is_fresh).
    pub fn begin_seal(&mut self, draft: Option<Draft>, log: &impl WriteLog) -> Result<Sealing<'_>> {
        let (behind, data, zero, taken) = Default::default();
        let draft = draft.filter(|_| !self.is_fresh());
        let mut sealing = Sealing { memory: self, draft, behind, data, zero, taken, copied: 0 };
        if sealing.memory.is_fresh() {
            sealing.find_data().doing("scan the guest's memory")?;
            // Remapping would otherwise tear down every page table inside the pause.
            let mapping = sealing.memory.mapping();
            mapping.advise(mapping.all(), Advice::LinuxDontNeed).doing("unmap the guest's memory")?;
        }
        sealing.catch_up(log)?;
        sealing.write_back()?;
        Ok(sealing)
    }
}

impl<'a> Sealing<'a> {
    /// Copies what has changed so far, while the guest runs.
    pub fn catch_up(&mut self, log: &impl WriteLog) -> Result<()> {
        self.copy_ahead(log).doing("copy the guest's changed memory")
    }

    /// Completes the layer. Nothing may write to the memory during this call.
    ///
    /// If this fails for a first seal, the memory may be half remapped and the guest must not run.
    pub fn capture(mut self, log: &impl WriteLog) -> Result<Captured<'a>> {
        let copied_before_pause = self.copied;
        if self.memory.is_fresh() {
            self.take_over(log)?;
        } else {
            // The guest waits for this round, so it waits for the disk only if it has a whole step to write.
            self.behind = WriteBehind::default();
            self.copy_round(log, None).doing("copy the guest's changed memory")?;
        }
        Ok(Captured { sealing: self, copied_before_pause })
    }

    fn write_back(&self) -> Result<()> {
        self.draft
            .iter()
            .try_for_each(|draft| write_back(&draft.file))
            .doing("write the guest's changed memory")
    }

    /// Adds the pages that the shared file has gained.
    fn find_data(&mut self) -> io::Result<()> {
        let Backing::Fresh(draft) = &self.memory.backing else { return Ok(()) };
        let holes: Vec<Pages> = self
            .data
            .pieces(self.memory.mapping().all())
            .filter(|(_, data)| !data)
            .map(|(hole, _)| hole)
            .collect();
        for hole in holes {
            let runs = sparse::data_runs(&draft.file, hole)?.bridged(SMALL_HOLE_PAGES);
            runs.iter().for_each(|run| self.data.insert(run));
        }
        Ok(())
    }

    /// Makes the shared file the first layer, and maps it privately so that no later write reaches it.
    fn take_over(&mut self, log: &impl WriteLog) -> Result<()> {
        self.find_data().doing("scan the guest's memory")?;
        let Backing::Fresh(draft) = &self.memory.backing else { return Ok(()) };
        let draft = Draft { id: draft.id, file: draft.file.try_clone().doing("seal the guest's memory")? };
        let (mapping, change) = (self.memory.mapping(), self.change());
        let stack = Stack::zeros(mapping.all().count()).with_layer(draft.seal(change.data.count())?, &change);
        let mapped = Plan::new(stack.clone(), self.memory.max_mappings);
        mapping
            .map_private(mapping.all(), None)
            .and_then(|()| mapped.apply_to_zeros(mapping))
            .doing("remap the guest's memory")?;
        log.drain(&mut PageSet::default()).doing("clear the log of written pages")?;
        self.memory.shared.changes().private = true;
        self.memory.backing = Backing::Stacked { stack, mapped };
        Ok(())
    }

    /// Copies for as long as each round has less to do than the one before.
    fn copy_ahead(&mut self, log: &impl WriteLog) -> io::Result<()> {
        let Backing::Stacked { stack, .. } = &self.memory.backing else { return Ok(()) };
        let mut below = Below { views: stack.layers().iter().map(|_| None).collect(), stack: stack.clone() };
        let mut last = u64::MAX;
        for _ in 0..MAX_ROUNDS {
            let count = self.copy_round(log, Some(&mut below))?;
            if count <= FEW_PAGES || count >= last {
                break;
            }
            last = count;
        }
        Ok(())
    }

    /// Takes the record of changes, copies those pages, and returns how many were written.
    fn copy_round(&mut self, log: &impl WriteLog, mut below: Option<&mut Below>) -> io::Result<u64> {
        let draft = self.draft.as_ref().ok_or_else(|| io::Error::other("no layer to copy into"))?;
        let (written, released) = {
            // Under one lock, so that a write after a release is never seen a round before it.
            let mut changes = self.memory.shared.changes();
            log.drain(&mut changes.written)?;
            (take(&mut changes.written), take(&mut changes.released))
        };
        self.taken.insert_all(&written);
        self.taken.insert_all(&released);
        for run in released.runs() {
            // This only frees space, since no extent will name these pages.
            self.data.runs_within(run).for_each(|copied| drop(sparse::punch(&draft.file, copied)));
            self.data.remove(run);
            self.zero.insert(run);
        }
        let mapping = self.memory.mapping();
        let mut changed = Runs::default();
        for page in written.runs().flat_map(|run| run.start..run.end) {
            // The log also has pages that were only read, or written with what they held.
            let unchanged = match below.as_deref_mut() {
                Some(_) if self.zero.contains(page) => mapping.page_equals(page, None),
                Some(below) if !self.data.contains(page) => below.equals(mapping, page)?,
                _ => false,
            };
            if !unchanged {
                changed.push(Pages::one(page));
            }
        }
        if below.is_some() && changed.iter().count() >= self.memory.max_mappings {
            changed = changed.bridged(SMALL_GAP_PAGES);
        }
        for run in changed.iter().flat_map(|run| run.split(WRITE_STEP.0 / PAGE_SIZE)) {
            mapping.store(run, &draft.file)?;
            self.behind.wrote(&draft.file, run.bytes())?;
            self.data.insert(run);
            self.zero.remove(run);
            self.copied += run.count();
        }
        Ok(written.count())
    }

    fn change(&self) -> Change {
        Change { data: self.data.runs().collect(), zero: self.zero.runs().collect() }
    }
}

impl Drop for Sealing<'_> {
    fn drop(&mut self) {
        self.memory.shared.changes().written.insert_all(&self.taken);
    }
}

impl Captured<'_> {
    /// Waits until the disk has taken a layer that is not in RAM. The guest may run again before this,
    /// and after an error the seal can still be dropped.
    pub fn write_back(&self) -> Result<()> {
        self.sealing.write_back()
    }

    /// Puts the layer on the stack. The guest may run again before this.
    pub fn finish(mut self) -> Result<Sealed> {
        let sealing = &mut self.sealing;
        let change = sealing.change();
        let Backing::Stacked { stack, .. } = &mut sealing.memory.backing else {
            return Err(Error::Invalid("the memory was not captured".to_owned()));
        };
        if let Some(draft) = sealing.draft.take() {
            *stack = stack.with_layer(draft.seal(change.data.count())?, &change);
        }
        sealing.taken = PageSet::default();
        let pages_copied_in_pause = sealing.copied - self.copied_before_pause;
        Ok(Sealed { change, pages_copied_before_pause: self.copied_before_pause, pages_copied_in_pause })
    }
}

/// The sealed content, to compare pages with. A layer is mapped when it is first needed.
struct Below {
    stack: Stack,
    views: Vec<Option<Mapping>>,
}

impl Below {
    fn equals(&mut self, mapping: &Mapping, page: u64) -> io::Result<bool> {
        let Some((_, Some(index))) = self.stack.indexed_pieces(Pages::one(page)).next() else {
            return Ok(mapping.page_equals(page, None));
        };
        if self.views[index].is_none() {
            let view = Mapping::new(mapping.all().count())?;
            view.map_private(view.all(), Some(self.stack.layers()[index].file()))?;
            self.views[index] = Some(view);
        }
        Ok(mapping.page_equals(page, self.views[index].as_ref()))
    }
}
