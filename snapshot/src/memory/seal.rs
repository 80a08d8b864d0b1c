//! Sealing memory, with as little as possible left for the pause.

use std::io;
use std::mem::take;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::mm::Advice;

use super::copy::{Outcome, Round, Target, Task};
use super::top::{self, Top};
use super::{Guest, MAX_SPARE_PAGES, Mapping, Memory};
use crate::space::write_back;
use crate::{Change, Context, Draft, PageSet, Result, Runs, sparse};

/// Once a round copies no more than this (128 KiB), further rounds would not shorten the pause.
const FEW_PAGES: u64 = 32;
/// A guest is not throttled if the pause would copy no more than this (4 MiB).
const MANY_PAGES: u64 = 1024;
const MAX_ROUNDS: usize = 12;
/// A guest that writes faster than the copy is stopped while up to this many regions are copied, and then
/// runs for one.
const MAX_BRAKE: u32 = 7;
/// A region is dense if one in this many of its pages has changed. A huge page then takes less time than the
/// small ones, and leaves one piece to map.
pub const DENSE_ONE_IN: u64 = 4;
/// One step of copying ahead (64 MiB).
const AHEAD_PAGES: u64 = 16_384;

/// Where a seal puts the changed pages.
pub enum Destination {
    /// The top becomes the layer, so what the guest wrote there is not copied. `next` takes its place.
    Top { next: Draft },
    /// An empty file on disk. The guest keeps its pages, and its top.
    File(Draft),
}

/// A seal under way. Dropping it loses nothing.
pub struct Sealing<'a> {
    memory: &'a mut Memory,
    /// Gone once the seal is finished.
    destination: Option<Destination>,
    target: Target,
    brake: u32,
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
    /// Does the part of a seal for which the guest can run.
    pub fn begin_seal(&mut self, destination: Destination, guest: &impl Guest) -> Result<Sealing<'_>> {
        let target = match &destination {
            Destination::Top { .. } => {
                // Remapping would otherwise tear down every page table inside the pause.
                let pages: Runs = self.shared.top().pages.runs().collect();
                let unmapped =
                    pages.iter().try_for_each(|run| self.mapping().advise(run, Advice::LinuxDontNeed));
                unmapped.doing("unmap the guest's memory")?;
                self.top_as_target()?
            }
            Destination::File(draft) => {
                self.discard_copies_in_top()?;
                Target::File(Arc::new(draft.file.try_clone().doing("open the new layer")?), Arc::default())
            }
        };
        let mut sealing =
            Sealing { memory: self, destination: Some(destination), target, brake: 0, copied: 0 };
        sealing.catch_up(guest)?;
        sealing.write_back()?;
        Ok(sealing)
    }

    /// Does a bounded part of the next fork's copying now, and returns whether more could be done.
    pub fn copy_ahead(&mut self, guest: &impl Guest) -> Result<bool> {
        let target = self.top_as_target()?;
        self.copy_some(&target, guest).doing("copy the guest's changed memory")
    }

    fn copy_some(&mut self, target: &Target, guest: &impl Guest) -> io::Result<bool> {
        self.start_logging(guest)?;
        let mut tasks = self.plan_round(target, true, guest)?;
        let room = MAX_SPARE_PAGES.saturating_sub(self.changes.stored.count());
        let all = tasks.len();
        let mut pages = 0;
        tasks.retain(|task| {
            pages += if task.is_dense { task.region.count() } else { task.pages() };
            pages <= AHEAD_PAGES.min(room)
        });
        let has_more = (1..all).contains(&tasks.len());
        self.copy(tasks, target, 0, guest).map(|_| has_more)
    }

    /// How many pages the top holds for the next fork.
    pub fn copied_ahead(&self) -> u64 {
        self.changes.stored.count()
    }

    fn top_as_target(&mut self) -> Result<Target> {
        if let Some(view) = &self.top_view {
            return Ok(Target::Ram(view.clone()));
        }
        let view = Mapping::new(self.stack.all().count()).doing("map the next layer")?;
        view.map_shared(view.all(), &self.shared.top().file).doing("map the next layer")?;
        Ok(Target::Ram(self.top_view.insert(Arc::new(view)).clone()))
    }

    /// Finds the changed pages, and divides those that `target` lacks into tasks.
    fn plan_round(&mut self, target: &Target, compares: bool, guest: &impl Guest) -> io::Result<Vec<Task>> {
        self.update_changes(self.stack.all(), guest, target.file())?;
        self.forget_emptied()?;
        let mut lacking = self.changes.written.clone();
        lacking.remove_all(&self.changes.copied);
        if target.file().is_none() {
            lacking.remove_all(&self.shared.top().pages);
        }
        // In a file, gaps cost disk space. They are worth it only for a change in too many pieces to map, which
        // every child and every resume would copy in.
        let fills_gaps = target.file().is_none() || lacking.runs().count() >= self.grain.max_mappings;

        let size = self.grain.region_pages();
        let mut tasks: Vec<Task> = Vec::new();
        for run in lacking.runs().flat_map(|run| run.split_aligned(size)) {
            let region = run.widened(size).intersect(self.stack.all());
            let mut task = tasks.pop_if(|last| last.region == region).unwrap_or_else(|| Task::empty(region));
            for (piece, is_stored) in self.changes.stored.pieces(run) {
                // An old copy must be replaced even by a page that equals the stack's again.
                if compares && !is_stored { task.suspects.push(piece) } else { task.changed.push(piece) }
            }
            tasks.push(task);
        }
        for task in &mut tasks {
            task.is_dense = fills_gaps && task.pages() * DENSE_ONE_IN >= size;
        }
        Ok(tasks)
    }

    /// Returns how many pages it has copied.
    fn copy(&mut self, tasks: Vec<Task>, target: &Target, brake: u32, guest: &impl Guest) -> io::Result<u64> {
        let is_shared = tasks.len() > 1 && target.file().is_none();
        let below = match tasks.iter().any(|task| !task.suspects.is_empty()) {
            true => self.stack.with_zeros(&self.changes.released.runs().collect()),
            false => self.stack.clone(),
        };
        let round = Round::new(tasks, below, target.clone());
        let work = |round: &Round| {
            while round.step(self.mapping()) {
                if brake > 0 {
                    guest.while_stopped(&mut || _ = (0..brake).all(|_| round.step(self.mapping())));
                }
            }
        };
        let round = if is_shared {
            let slot = &self.shared.round;
            *slot.write().unwrap_or_else(PoisonError::into_inner) = Some(round);
            guest.wake_helper();
            slot.read().unwrap_or_else(PoisonError::into_inner).iter().for_each(work);
            // This waits for the helper's last task.
            slot.write().unwrap_or_else(PoisonError::into_inner).take()
        } else {
            Some(round).inspect(work)
        };

        let Outcome { copied, unchanged, error } = round.map(Round::finish).unwrap_or_default();
        copied.iter().for_each(|run| self.changes.stored.insert(*run));
        if let Some(error) = error {
            return Err(error);
        }
        unchanged.iter().for_each(|run| self.changes.written.remove(*run));
        for run in &copied {
            self.changes.written.insert(*run);
            self.changes.copied.insert(*run);
        }
        Ok(copied.iter().map(|run| run.count()).sum())
    }

    /// The written pages, and the zeros around them in each chunk that was a hole, which keeps extents few.
    fn pages_of_next_layer(&self) -> PageSet {
        let mut data = self.changes.written.clone();
        for hole in top::holes(&self.stack, self.grain.chunk_pages).iter() {
            let begun = self.changes.written.runs_within(hole).map(|run| run.widened(self.grain.chunk_pages));
            for chunks in begun.collect::<Runs>().iter() {
                self.changes.stored.gaps_within(chunks.intersect(hole)).for_each(|zeros| data.insert(zeros));
            }
        }
        data
    }

    /// Makes the top a layer, and leaves no shared mapping of it through which a later write could reach a fork.
    fn take_over(&mut self, next: Draft) -> Result<Change> {
        let mut data = self.pages_of_next_layer();
        let mapping = &self.shared.mapping;
        let mut top = self.shared.top();
        let filled = sparse::chunks_with_data(&top.file, top.pages.runs(), self.grain.chunk_pages);
        let filled = filled.doing("scan the guest's memory")?;
        data.remove_all(&top.pages);
        filled.iter().for_each(|run| data.insert(run));
        self.changes.released.insert_all(&top.pages);
        let change = change_of(&data, take(&mut self.changes.released));

        let draft = Draft { id: top.id, file: top.file.try_clone().doing("seal the guest's memory")? };
        let layer = draft.seal(change.data.count())?;
        self.stack = self.stack.with_layer(layer.clone(), &change);
        // The rest of the old top is among these.
        let holes = top::holes(&self.stack, self.grain.chunk_pages);
        let remapped = filled.iter().try_for_each(|run| mapping.map_private(run, Some(layer.file())));
        *top = remapped.and_then(|()| Top::map(next, &holes, mapping)).doing("remap the guest's memory")?;
        self.mapped = self.mapped.with_layer(layer, &Change { data: filled, zero: holes });
        self.top_view = None;
        Ok(change)
    }
}

fn change_of(data: &PageSet, mut released: PageSet) -> Change {
    released.remove_all(data);
    Change { data: data.runs().collect(), zero: released.runs().collect() }
}

impl<'a> Sealing<'a> {
    /// Copies what has changed so far, while the guest runs.
    pub fn catch_up(&mut self, guest: &impl Guest) -> Result<()> {
        self.converge(guest).doing("copy the guest's changed memory")
    }

    /// Completes the layer. Nothing may write to the memory during this call.
    pub fn capture(mut self, guest: &impl Guest) -> Result<Captured<'a>> {
        let copied_before_pause = self.copied;
        if let Target::File(_, behind) = &mut self.target {
            // The guest waits for this round, so it waits for the disk only if it has a whole step to write.
            *behind = Arc::new(Mutex::default());
        }
        if self.has_copies() {
            let tasks = self.memory.plan_round(&self.target, false, guest);
            let copied = tasks.and_then(|tasks| self.memory.copy(tasks, &self.target, 0, guest));
            self.copied += copied.doing("copy the guest's changed memory")?;
        }
        Ok(Captured { sealing: self, copied_before_pause })
    }

    /// Copies for as long as each round has less to do than the one before. Into RAM, it brakes a guest that
    /// keeps the rounds long. Into a file it does not, as the guest would stand still while the disk does.
    fn converge(&mut self, guest: &impl Guest) -> io::Result<()> {
        if !self.has_copies() {
            return Ok(());
        }
        let is_in_ram = self.target.file().is_none();
        self.memory.start_logging(guest)?;
        let mut last = u64::MAX;
        for _ in 0..MAX_ROUNDS {
            let tasks = self.memory.plan_round(&self.target, true, guest)?;
            let count: u64 = tasks.iter().map(Task::pages).sum();
            let brakes = is_in_ram && count > MANY_PAGES.max(last / 2) && self.brake < MAX_BRAKE;
            if brakes {
                self.brake = 2 * self.brake + 1;
            }
            self.copied += self.memory.copy(tasks, &self.target, self.brake, guest)?;
            if count <= FEW_PAGES || count >= last && !brakes {
                break;
            }
            last = count;
        }
        Ok(())
    }

    /// Whether this seal copies pages. It copies none, and needs no log, if the top is all of the memory (as
    /// after a boot) and becomes the layer.
    fn has_copies(&self) -> bool {
        let all = self.memory.stack.all();
        self.target.file().is_some() || self.memory.shared.top().pages.gaps_within(all).next().is_some()
    }

    fn write_back(&self) -> Result<()> {
        if let Some(file) = self.target.file() {
            write_back(file).doing("write the guest's changed memory")?;
        }
        Ok(())
    }
}

impl Drop for Sealing<'_> {
    /// Copies in the top stay good for the next try.
    fn drop(&mut self) {
        if self.target.file().is_some() {
            (self.memory.changes.copied, self.memory.changes.stored) = Default::default();
        }
    }
}

impl Captured<'_> {
    /// Whether [`Self::finish`] must be in the same pause as the capture.
    pub fn needs_pause(&self) -> bool {
        self.sealing.target.file().is_none()
    }

    /// Waits until the disk has taken a layer that is not in RAM. After an error the seal can still be dropped.
    pub fn write_back(&self) -> Result<()> {
        self.sealing.write_back()
    }

    /// Puts the layer on the stack. After an error the memory may be half remapped, and the guest must not run.
    pub fn finish(mut self) -> Result<Sealed> {
        let memory = &mut *self.sealing.memory;
        let change = match self.sealing.destination.take() {
            Some(Destination::Top { next }) => memory.take_over(next)?,
            Some(Destination::File(draft)) => {
                let change = change_of(&memory.pages_of_next_layer(), take(&mut memory.changes.released));
                memory.stack = memory.stack.with_layer(draft.seal(change.data.count())?, &change);
                change
            }
            None => Change::default(),
        };
        memory.hot_pages = take(&mut memory.changes).copied.count();
        let pages_copied_in_pause = self.sealing.copied - self.copied_before_pause;
        Ok(Sealed { change, pages_copied_before_pause: self.copied_before_pause, pages_copied_in_pause })
    }
}
