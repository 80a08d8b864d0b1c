//! A running VM's layers, as its launcher keeps them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ramet_protocol::vmm::{Exit, FailureCode, RAM_LAYER_BYTES, SealReport, WAITS_FOR_SPACE};
use ramet_snapshot::{
    Capture, Change, Draft, Folder, Layer, LayerId, Machine, Runs, SavedMemory, Stack, allocated_bytes,
};

use super::cgroup::Cgroup;
use super::home::Home;
use super::process::Runner;
use super::spare::Child;
use super::upkeep::Schedule;
use super::warn;
use crate::Result;
use crate::orders::{Counters, Order, Purpose, Sealed};
use crate::stopwatch::Stopwatch;

pub struct Vm {
    pub runner: Runner,
    pub cgroup: Option<Cgroup>,
    pub machine: Machine,
    pub disk: Option<Stack>,
    /// The file that the disk is written to. Present exactly if the VM has a disk.
    pub top: Option<Draft>,
    pub memory: Stack,
    pub memory_top: Draft,
    pub memory_address: u64,
    pub working_set: Runs,
    pub paused: bool,
    /// Files that a merge is writing.
    pub merging: Vec<LayerId>,
    /// A process started ahead for the next fork's child, once this VM has forked.
    pub next_child: Option<Child>,
    pub schedule: Schedule,
    /// Whether a full disk keeps the manifest, and so the guest's flushes, waiting.
    pub settle_lacks_space: bool,
}

pub fn descriptors<'a>(
    layers: impl IntoIterator<Item = &'a Arc<Layer>>,
) -> impl Iterator<Item = BorrowedFd<'a>> {
    layers.into_iter().map(|layer| layer.file().as_fd())
}

fn stacked(below: &Stack, draft: Draft, change: &Change) -> Result<Stack> {
    // On a read-only descriptor, which is the only kind that a fork is given.
    Ok(below.with_layer(draft.seal(change.data.count())?.reopen()?, change))
}

impl Vm {
    pub fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.runner.ask::<()>(&if paused { Order::Pause } else { Order::Resume }, &[])?;
        self.paused = paused;
        Ok(())
    }

    /// Seals memory and disk at one instant, and returns the VM as it was then.
    pub fn seal(
        &mut self,
        folder: &Folder,
        purpose: Purpose,
        watch: &mut Stopwatch,
    ) -> Result<(Capture, SealReport)> {
        // After an error, remove what was written, so that it does not keep a full disk full.
        self.try_to_seal(folder, purpose, watch).inspect_err(|_| self.prune(folder))
    }

    fn try_to_seal(
        &mut self,
        folder: &Folder,
        purpose: Purpose,
        watch: &mut Stopwatch,
    ) -> Result<(Capture, SealReport)> {
        self.merge_if_deepest(folder)?;
        self.cgroup.iter().try_for_each(|cgroup| cgroup.limit_memory(&self.machine))?;
        let pages = self.machine.memory_pages;
        let mut layer = if purpose == Purpose::Share { Draft::in_ram(pages) } else { folder.draft(pages) }?;
        let next_top = self.disk.as_ref().map(|stack| folder.top(stack.all().count())).transpose()?;

        let order = Order::Seal { memory: layer.id, top: next_top.as_ref().map(|top| top.id), purpose };
        let files: Vec<_> = [&layer].into_iter().chain(&next_top).map(|draft| draft.file.as_fd()).collect();
        self.schedule.after_seal();
        let sealed: Sealed = self.runner.ask(&order, &files)?;
        if purpose == Purpose::Share {
            std::mem::swap(&mut layer, &mut self.memory_top);
        } else {
            folder.count_written(&layer.file);
        }

        self.follow(&sealed, layer, next_top).inspect_err(|_| self.abandon())?;
        watch.lap_around("prepare", sealed.phases);

        let saved = SavedMemory {
            stack: self.memory.clone(),
            state: sealed.state,
            working_set: self.working_set.clone(),
            untrusted: false,
        };
        Ok((Capture { memory: Some(saved), ..self.without_memory() }, sealed.report))
    }

    /// Applies a seal to the launcher's stacks, as the runner has applied it to its own.
    fn follow(&mut self, sealed: &Sealed, layer: Draft, next_top: Option<Draft>) -> Result<()> {
        self.follow_disk(&sealed.disk, next_top)?;
        self.memory = stacked(&self.memory, layer, &sealed.memory)?;
        Ok(())
    }

    pub fn follow_disk(&mut self, change: &Change, next_top: Option<Draft>) -> Result<()> {
        if let (Some(below), Some(top)) = (&self.disk, std::mem::replace(&mut self.top, next_top)) {
            self.disk = Some(stacked(below, top, change)?);
        }
        Ok(())
    }

    /// Gives up a VM whose launcher and runner disagree on its layers. Its folder is still consistent, and is
    /// left as it is.
    pub fn abandon(&mut self) {
        self.runner.kill();
        self.schedule = Schedule::default();
    }

    /// Records durably that the VM runs on its present layers and top, and lets its flushes complete.
    pub fn settle(&mut self, folder: &Folder) -> Result<()> {
        if self.schedule.settle.is_some() {
            let committed = self.commit(folder);
            self.settle_lacks_space =
                committed.as_ref().is_err_and(|error| error.0.code == FailureCode::NoSpace);
            committed?;
            self.runner.ask::<()>(&Order::Settled, &[])?;
            self.schedule.settle = None;
            self.prune(folder);
        }
        Ok(())
    }

    pub fn commit(&self, folder: &Folder) -> Result<()> {
        Ok(folder.commit(&self.without_memory(), self.top.as_ref().map(|top| top.id))?)
    }

    /// Removes the files that this VM no longer needs.
    pub fn prune(&self, folder: &Folder) {
        let stacked = self.stacks().flat_map(Stack::layers);
        let layers =
            stacked.chain([&self.machine.kernel]).chain(&self.machine.initrd).map(|layer| layer.id());
        folder
            .prune(layers.chain(self.top.as_ref().map(|top| top.id)).chain(self.merging.iter().copied()))
            .unwrap_or_else(warn);
    }

    /// Moves the runner onto the layers that the stacks now have.
    pub fn rebase(&self) -> Result<()> {
        let order =
            Order::Rebase { disk: self.disk.as_ref().map(Stack::record), memory: self.memory.record() };
        let files: Vec<_> = descriptors(self.stacks().flat_map(Stack::layers)).collect();
        self.runner.ask(&order, &files)
    }

    pub fn counters(&self) -> Counters {
        let mut counters: Counters = self.runner.ask(&Order::Count, &[]).unwrap_or_default();
        for (name, stack) in [("memory", Some(&self.memory)), ("disk", self.disk.as_ref())] {
            counters.insert(format!("{name}.layers"), stack.map_or(0, |stack| stack.layers().len() as u64));
            counters.insert(format!("{name}.extents"), stack.map_or(0, |stack| stack.extent_count() as u64));
        }
        counters.insert("upkeepPending".to_owned(), self.schedule.is_busy().into());
        *counters.entry(WAITS_FOR_SPACE.to_owned()).or_default() |= u64::from(self.settle_lacks_space);
        let sealed = self.memory.layers().iter().filter(|layer| layer.is_in_ram());
        let in_ram = sealed.map(|layer| layer.file()).chain([&self.memory_top.file]);
        counters.insert(RAM_LAYER_BYTES.to_owned(), in_ram.map(allocated_bytes).sum());
        counters
    }

    /// The disk's, if there is one, and the memory's.
    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.disk.iter().chain([&self.memory])
    }

    pub fn without_memory(&self) -> Capture {
        Capture { machine: self.machine.clone(), disk: self.disk.clone(), memory: None }
    }

    /// Kills the runner, and leaves the folder with no more than the VM that it will hold.
    pub fn end(self, home: &Home, exit: &Exit) {
        let stopped = self.without_memory();
        let top = self.top.as_ref().map(|top| top.id);
        let unrecorded = match exit {
            Exit::Suspended => false,
            // If it crashed right after a resume, the manifest still has its memory.
            Exit::Crashed { .. } => home.folder.is_empty(),
            _ => self.schedule.settle.is_some(),
        };
        drop(self);
        if !home.is_temporary() {
            let recorded = if unrecorded { home.folder.commit(&stopped, top) } else { Ok(()) };
            recorded.and_then(|()| home.folder.prune([])).unwrap_or_else(warn);
        }
    }
}
