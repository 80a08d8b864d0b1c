//! What the VMM does to the memory of a running guest, call by call.
//!
//! This follows `vmm/src/runner/seal.rs` and `vm.rs`, and the launcher's `upkeep.rs` and `snapshot.rs`.
//! Keep it in step with them. Wherever the real guest may run between two calls, this one does.

use std::thread;

use ramet_snapshot::memory::{Grain, Memory};
use ramet_snapshot::{Draft, Folder, Stack, merge};
use tempfile::TempDir;

use super::checkpoint::Checkpoint;
use super::content::{self, Version, ZEROS};
use super::guest::Guest;
use super::random::Random;
use crate::common::{self, Layers};

/// 16 MiB, which is more than one step of a rebase can remap.
const PAGES: u64 = 4096;

/// Where a new layer goes.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Ram,
    File,
}

/// How much the VMM did, and how much the guests did meanwhile.
#[derive(Debug, Default)]
pub struct Counts {
    pub seals: u64,
    pub pages_copied_before_pauses: u64,
    pub pages_copied_in_pauses: u64,
    /// Only those made inside a call that copies pages.
    pub writes_during_copying: u64,
    pub releases_during_seals: u64,
    pub merges: u64,
    /// From the choice of the layers until the result is used.
    pub writes_during_merges: u64,
    pub rebase_steps: u64,
    /// Steps after which the guest ran on a memory that was only partly rebased.
    pub partial_rebase_steps: u64,
    pub writes_during_rebases: u64,
}

pub struct Vm {
    guest: Guest,
    memory: Memory,
    layers: Layers,
    folder: Folder,
    _directory: TempDir,
    random: Random,
}

impl Vm {
    /// Starts with data in three quarters of the memory, and large holes in between.
    pub fn boot(grain: Grain, mut random: Random) -> Self {
        let (layers, memory) = Layers::start(Stack::zeros(PAGES), grain);
        let versions: Vec<Version> =
            (0..PAGES).map(|page| if page % 1024 < 768 { 1 } else { ZEROS }).collect();
        for (page, &version) in (0..).zip(&versions).filter(|(_, version)| **version != ZEROS) {
            memory.mapping().write(page, &content::bytes(page, version));
        }
        let directory = common::scratch();
        Self {
            guest: Guest::start(&memory, &versions, &mut random),
            memory,
            layers,
            folder: Folder::open(directory.path()).unwrap(),
            _directory: directory,
            random,
        }
    }

    /// Starts a fork, which shares the layers of `checkpoint`.
    pub fn restore(checkpoint: &Checkpoint, grain: Grain, mut random: Random) -> Self {
        let directory = common::scratch();
        let folder = Folder::open(directory.path()).unwrap();
        let stack = checkpoint
            .stack
            .try_map(&mut |layer| if layer.is_in_ram() { layer.reopen() } else { folder.hold(layer) })
            .unwrap();
        let (layers, memory) = Layers::start(stack, grain);
        let guest = Guest::start(&memory, &checkpoint.versions, &mut random);
        Self { guest, memory, layers, folder, _directory: directory, random }
    }

    pub fn seal(&mut self, place: Place, counts: &mut Counts) -> Checkpoint {
        let (next, destination) = self.layers.next(self.folder_for(place));
        let guest = &self.guest;
        guest.wait_for_work();
        let releases_before = guest.releases();

        let writes_before = guest.writes();
        let mut sealing = self.memory.begin_seal(destination, guest).unwrap();
        counts.writes_during_copying += guest.writes() - writes_before;
        guest.wait_for_work();

        let writes_before = guest.writes();
        sealing.catch_up(guest).unwrap();
        counts.writes_during_copying += guest.writes() - writes_before;
        guest.wait_for_work();

        let pause = guest.pause();
        let versions = guest.versions(&pause);
        let captured = sealing.capture(guest).unwrap();
        let pause = captured.needs_pause().then_some(pause);
        if pause.is_none() {
            guest.wait_for_work();
        }
        captured.write_back().unwrap();
        let sealed = captured.finish().unwrap();
        drop(pause);
        self.layers.follow(next, &sealed.change);

        counts.seals += 1;
        counts.pages_copied_before_pauses += sealed.pages_copied_before_pause;
        counts.pages_copied_in_pauses += sealed.pages_copied_in_pause;
        counts.releases_during_seals += guest.releases() - releases_before;
        Checkpoint { stack: self.layers.stack.clone(), versions }
    }

    /// Gives up a seal before or after its pause, as the VMM does when the host's disk is full.
    pub fn abandon_seal(&mut self) {
        let reaches_pause = self.random.one_in(2);
        let place = [Place::Ram, Place::File][self.random.index(2)];
        let (_, destination) = self.layers.next(self.folder_for(place));
        self.guest.wait_for_work();
        let sealing = self.memory.begin_seal(destination, &self.guest).unwrap();
        self.guest.wait_for_work();
        if reaches_pause {
            let pause = self.guest.pause();
            let _captured = sealing.capture(&self.guest).unwrap();
            drop(pause);
            self.guest.wait_for_work();
        }
    }

    /// Copies the layers that are in RAM to files, as a snapshot does. A rebase should follow.
    pub fn save_layers(&mut self) {
        self.layers.stack = self.layers.stack.try_map(&mut |layer| self.folder.hold(layer)).unwrap();
    }

    pub fn copy_ahead(&mut self) {
        self.guest.wait_for_work();
        self.memory.copy_ahead(&self.guest).unwrap();
    }

    /// After a whole rebase, this stops the log.
    pub fn rest(&mut self) {
        self.memory.rest(&self.guest).unwrap();
        assert!(!self.memory.is_logged());
    }

    /// Takes the released pages out of the stack.
    pub fn trim(&mut self) {
        self.guest.wait_for_work();
        self.layers.stack = self.layers.stack.with_zeros(&self.memory.trim());
    }

    /// Merges some layers on another thread, and seals meanwhile. A rebase should follow.
    pub fn merge_beside_seal(&mut self, place: Place, counts: &mut Counts) -> Checkpoint {
        let writes_before = self.guest.writes();
        let stack = self.layers.stack.clone();
        let layers = self.random.layers_of(&stack);
        let draft = self.draft(place);
        let (merged, checkpoint) = thread::scope(|scope| {
            let merging = scope.spawn(|| merge::merge(&stack, &layers, draft).unwrap());
            let checkpoint = self.seal(Place::Ram, counts);
            (merging.join().unwrap(), checkpoint)
        });
        self.layers.stack = self.layers.stack.with_replacement(&layers, merged);
        counts.merges += 1;
        counts.writes_during_merges += self.guest.writes() - writes_before;
        checkpoint
    }

    /// Moves the memory onto the launcher's stack, with a pause for each step. It stops after
    /// `max_steps`, as the VMM does when the next seal or trim comes before the rebase is done.
    pub fn rebase(&mut self, max_steps: usize, counts: &mut Counts) {
        let writes_before = self.guest.writes();
        let mut rest = self.memory.begin_rebase(self.layers.stack.clone());
        for _ in 0..max_steps {
            let Some(rebase) = rest else { break };
            self.guest.wait_for_work();
            let _pause = self.guest.pause();
            rest = self.memory.continue_rebase(rebase, &self.guest).unwrap();
            counts.rebase_steps += 1;
            counts.partial_rebase_steps += u64::from(rest.is_some());
        }
        counts.writes_during_rebases += self.guest.writes() - writes_before;
    }

    /// Seals into a file, and remaps all of the memory in one pause.
    pub fn page_out(&mut self, counts: &mut Counts) -> Checkpoint {
        let checkpoint = self.seal(Place::File, counts);
        self.save_layers();
        if self.random.one_in(2) {
            self.layers.stack = merge::flatten(&self.layers.stack, self.draft(Place::File)).unwrap();
        }
        self.memory.begin_rebase(self.layers.stack.clone());
        self.guest.wait_for_work();
        let _pause = self.guest.pause();
        self.memory.remap_all(&self.guest).unwrap();
        checkpoint
    }

    /// Checks the pages that no worker has read lately too, and ends the VM.
    pub fn stop(self) {
        self.guest.wait_for_work();
        self.guest.check_all_pages(&self.guest.pause());
    }

    fn folder_for(&self, place: Place) -> Option<&Folder> {
        matches!(place, Place::File).then_some(&self.folder)
    }

    fn draft(&self, place: Place) -> Draft {
        match place {
            Place::Ram => Draft::in_ram(PAGES).unwrap(),
            Place::File => self.folder.draft(PAGES).unwrap(),
        }
    }
}
