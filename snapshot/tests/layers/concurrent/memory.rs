//! A family of running VMs, whose memories go through every operation in a random order.

use std::ops::Range;

use ramet_snapshot::memory::{Grain, MAX_MAPPINGS};

use super::checkpoint::Checkpoints;
use super::random::Random;
use super::vm::{Counts, Place, Vm};

const MAX_RUNNING_VMS: usize = 3;
/// So few mappings that a fork copies pieces in, and its seals copy the gaps between changes too. The chunks are
/// so small that the workers' releases make holes for its top.
const FINE: Grain = Grain { max_mappings: 16, chunk_pages: 8 };
const USUAL: Grain = Grain { max_mappings: MAX_MAPPINGS, chunk_pages: 512 };
const ALL_STEPS: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Seal(Place),
    /// A seal that is given up, and then one that must make up for it.
    RetriedSeal,
    Fork,
    Snapshot,
    Trim,
    Merge(Place),
    /// A seal, and only the first step of the rebase after it.
    UnfinishedRebase,
    PageOut,
    /// Copying ahead, a rebase, and then a seal that relies on those copies.
    SealAhead,
    /// A seal that follows a time without a log.
    SealAfterRest(Place),
}

/// A lap has each operation, so no seed leaves one out.
const LAP: [Operation; 14] = [
    Operation::Seal(Place::Ram),
    Operation::Seal(Place::File),
    Operation::RetriedSeal,
    Operation::Fork,
    Operation::Fork,
    Operation::Snapshot,
    Operation::Trim,
    Operation::Merge(Place::Ram),
    Operation::Merge(Place::File),
    Operation::UnfinishedRebase,
    Operation::PageOut,
    Operation::SealAhead,
    Operation::SealAfterRest(Place::Ram),
    Operation::SealAfterRest(Place::File),
];

struct Family {
    /// Oldest first. All of their guests run all the time.
    vms: Vec<Vm>,
    forks: u32,
    checkpoints: Checkpoints,
    random: Random,
}

impl Family {
    /// Boots a VM and forks it, which is its first seal. It then moves off the layer that they share.
    fn start(seed: u64, counts: &mut Counts) -> Self {
        let mut random = Random::new(seed);
        let mut first = Vm::boot(if seed.is_multiple_of(2) { USUAL } else { FINE }, random.split());
        if seed % 2 == 1 {
            first.abandon_seal();
        }
        let mut family = Self { vms: vec![first], forks: 0, checkpoints: Checkpoints::default(), random };
        family.fork(counts);
        family.apply(Operation::Snapshot, 0, counts);
        family
    }

    fn run_lap(&mut self, counts: &mut Counts) {
        let mut lap = LAP;
        self.random.shuffle(&mut lap);
        for operation in lap {
            let index = self.random.index(self.vms.len());
            self.apply(operation, index, counts);
        }
    }

    fn apply(&mut self, operation: Operation, index: usize, counts: &mut Counts) {
        println!("  {operation:?}");
        let vm = &mut self.vms[index];
        match operation {
            Operation::Seal(place) => self.checkpoints.add(vm.seal(place, counts)),
            Operation::RetriedSeal => {
                vm.abandon_seal();
                self.checkpoints.add(vm.seal(Place::Ram, counts));
            }
            Operation::Fork => self.fork(counts),
            Operation::Snapshot => {
                self.checkpoints.add(vm.seal(Place::File, counts));
                vm.save_layers();
                vm.rebase(ALL_STEPS, counts);
            }
            Operation::Trim => {
                vm.trim();
                vm.rebase(ALL_STEPS, counts);
            }
            Operation::Merge(place) => {
                vm.trim();
                self.checkpoints.add(vm.merge_beside_seal(place, counts));
                vm.rebase(ALL_STEPS, counts);
            }
            Operation::UnfinishedRebase => {
                self.checkpoints.add(vm.seal(Place::Ram, counts));
                vm.rebase(1, counts);
            }
            Operation::SealAhead => {
                vm.copy_ahead();
                vm.trim();
                vm.rebase(ALL_STEPS, counts);
                vm.copy_ahead();
                self.checkpoints.add(vm.seal(Place::Ram, counts));
            }
            Operation::SealAfterRest(place) => {
                vm.rebase(ALL_STEPS, counts);
                vm.rest();
                vm.trim();
                vm.rebase(ALL_STEPS, counts);
                self.checkpoints.add(vm.seal(place, counts));
            }
            Operation::PageOut => self.checkpoints.add(vm.page_out(counts)),
        }
    }

    /// Forks the youngest VM, so that each fork is one generation deeper than the last.
    fn fork(&mut self, counts: &mut Counts) {
        if self.vms.len() == MAX_RUNNING_VMS {
            let ancestor = self.random.index(MAX_RUNNING_VMS - 1);
            self.vms.remove(ancestor).stop();
        }
        let parent = self.vms.last_mut().unwrap();
        self.checkpoints.add(parent.seal(Place::Ram, counts));
        self.forks += 1;
        let grain = if self.forks.is_multiple_of(2) { FINE } else { USUAL };
        self.vms.push(Vm::restore(self.checkpoints.newest(), grain, self.random.split()));
    }

    fn finish(self) {
        self.vms.into_iter().for_each(Vm::stop);
        self.checkpoints.finish();
    }
}

fn run(seeds: Range<u64>, laps: u32) {
    let mut counts = Counts::default();
    for seed in seeds {
        println!("seed {seed}");
        let mut family = Family::start(seed, &mut counts);
        for _ in 0..laps {
            family.run_lap(&mut counts);
        }
        family.finish();
    }
    println!("{counts:#?}");

    // The guests really worked meanwhile. The waits for them yield several times these numbers.
    assert!(counts.pages_copied_before_pauses > counts.seals);
    assert!(counts.pages_copied_in_pauses > counts.seals);
    assert!(counts.writes_during_copying > counts.seals);
    assert!(counts.releases_during_seals > counts.seals);
    assert!(counts.writes_during_merges > counts.merges);
    assert!(counts.writes_during_rebases > counts.rebase_steps);
    assert!(counts.partial_rebase_steps > 0);
}

#[test]
fn busy_guests_and_their_seals_lose_no_write() {
    run(0..2, 2);
}

#[test]
#[ignore = "seals hundreds of times"]
fn busy_guests_and_their_seals_lose_no_write_in_a_long_run() {
    run(100..108, 6);
}
