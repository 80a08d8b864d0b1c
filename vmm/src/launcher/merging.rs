//! Deciding which of a VM's layers to merge, and putting the result in their place.

use std::sync::Arc;

use ramet_protocol::limits::MAX_MERGE_IN_RAM;
use ramet_snapshot::memory::pages_to_copy_in;
use ramet_snapshot::{Draft, Folder, Layer, LayerId, PAGE_SIZE, Stack, merge};

use super::vm::Vm;
use crate::Result;

/// A merge that is decided, and can be carried out without the VM's lock.
pub struct Job {
    stack: Stack,
    layers: Vec<LayerId>,
    draft: Draft,
}

pub struct Merged {
    old: Vec<LayerId>,
    new: Arc<Layer>,
}

impl Job {
    /// Plans a merge if the stack is too deep, or has a mostly dead layer that no one else needs.
    fn plan(stack: &Stack, folder: &Folder) -> Result<Option<Self>> {
        let mut layers = merge::too_many(stack);
        layers
            .extend(merge::mostly_dead(stack).filter(|layer| !folder.shares(layer)).map(|layer| layer.id()));
        if layers.is_empty() {
            return Ok(None);
        }
        let mut chosen = stack.live_pages();
        chosen.retain(|(layer, _)| layers.contains(&layer.id()));
        let bytes: u64 = chosen.iter().map(|(_, live)| live * PAGE_SIZE).sum();
        let in_ram = bytes <= MAX_MERGE_IN_RAM.0 && chosen.iter().any(|(layer, _)| layer.is_in_ram());
        let draft =
            if in_ram { Draft::in_ram(stack.all().count()) } else { folder.draft(stack.all().count()) }?;
        Ok(Some(Self { stack: stack.clone(), layers, draft }))
    }

    pub fn id(&self) -> LayerId {
        self.draft.id
    }

    pub fn run(self) -> Result<Merged> {
        Ok(Merged { new: merge::merge(&self.stack, &self.layers, self.draft)?.reopen()?, old: self.layers })
    }
}

impl Vm {
    pub fn plan_merges(&self, folder: &Folder) -> Result<Vec<Job>> {
        self.stacks().filter_map(|stack| Job::plan(stack, folder).transpose()).collect()
    }

    pub fn apply_merges(&mut self, merged: Vec<Merged>) -> Result<()> {
        for Merged { old, new } in merged {
            if !new.is_in_ram() {
                self.schedule.settle_soon();
            }
            for stack in self.disk.iter_mut().chain([&mut self.memory]) {
                *stack = stack.with_replacement(&old, new.clone());
            }
        }
        self.rebase()
    }

    /// Merges at once if a stack is at its maximum depth. That happens when seals come faster than upkeep
    /// merges, as along a chain of forks.
    pub fn merge_if_deepest(&mut self, folder: &Folder) -> Result<()> {
        if self.stacks().all(|stack| stack.layers().len() < merge::DEEPEST) {
            return Ok(());
        }
        let merged = self.plan_merges(folder).and_then(|jobs| jobs.into_iter().map(Job::run).collect());
        self.apply_merges(merged.inspect_err(|_| self.prune(folder))?)
    }

    /// Flattens the memory's stack if it is so fragmented that a rebase would copy much of it back into
    /// private memory. The caller must then rebase.
    pub fn flatten_if_scattered(&mut self, folder: &Folder) -> Result<()> {
        let stack = &mut self.memory;
        let live: u64 = stack.live_pages().iter().map(|(_, pages)| pages).sum();
        if pages_to_copy_in(stack) > (live / 8).max(MAX_MERGE_IN_RAM.0 / PAGE_SIZE) {
            *stack = merge::flatten(stack, folder.draft(stack.all().count())?)?;
        }
        Ok(())
    }

    /// The layers in RAM that are mostly dead.
    pub fn dead_ram(&self) -> impl Iterator<Item = &Arc<Layer>> {
        merge::mostly_dead(&self.memory).filter(|layer| layer.is_in_ram())
    }
}

/// `stack`, with the live part of its mostly dead layers in RAM written to `folder` in their place.
pub fn without_dead_ram(stack: &Stack, folder: &Folder) -> Result<Stack> {
    let dead: Vec<_> =
        merge::mostly_dead(stack).filter(|layer| layer.is_in_ram()).map(|layer| layer.id()).collect();
    if dead.is_empty() {
        return Ok(stack.clone());
    }
    let merged =
        Job { stack: stack.clone(), layers: dead, draft: folder.draft(stack.all().count())? }.run()?;
    folder.count_written(merged.new.file());
    Ok(stack.with_replacement(&merged.old, merged.new))
}
