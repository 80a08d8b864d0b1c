//! Disks that serve requests while their layers are sealed, merged and shared with forks.
//!
//! As in the VMM, one thread serves a disk, under a lock. A seal holds that thread between two
//! requests, a rebase only takes the lock, and a merge reads the layers with no lock at all.

use std::io::{IoSlice, IoSliceMut};
use std::sync::{Arc, Mutex};

use ramet_snapshot::disk::Disk;
use ramet_snapshot::{Draft, Folder, PAGE_SIZE, Pages, Stack, merge};

use super::checkpoint::{Checkpoint, Checkpoints};
use super::content::{self, Version, ZEROS};
use super::random::Random;
use super::workers::Workers;
use crate::common::{self, twin};

const PAGES: u64 = 256;
const HOT_PAGES: u64 = 32;
const STEPS_PER_WAIT: u64 = 24;

/// A block device, together with the guest that sends it requests.
struct Device {
    disk: Disk,
    versions: Vec<Version>,
    /// The pages that are changed until the next seal. Changing all would leave no older layer in use.
    hot: Pages,
    writes: u64,
    random: Random,
}

impl Device {
    fn step(&mut self) {
        let pages = self.random.part_of(self.hot);
        self.check(pages);
        if self.random.one_in(4) {
            self.disk.discard(pages.offset(), pages.bytes()).unwrap();
            self.versions[pages.start as usize..pages.end as usize].fill(ZEROS);
        } else {
            self.write(pages);
        }
        let page = self.random.below(PAGES);
        self.check(Pages::one(page));
    }

    fn write(&mut self, pages: Pages) {
        let version = content::any_version(&mut self.random);
        let buffers: Vec<_> = (pages.start..pages.end).map(|page| content::bytes(page, version)).collect();
        let mut slices: Vec<_> = buffers.iter().map(|buffer| IoSlice::new(buffer)).collect();
        self.disk.write(pages.offset(), &mut slices).unwrap();
        self.versions[pages.start as usize..pages.end as usize].fill(version);
        self.writes += 1;
    }

    fn check(&self, pages: Pages) {
        let mut bytes = vec![0xee; pages.bytes() as usize];
        self.disk.read(pages.offset(), &mut [IoSliceMut::new(&mut bytes)]).unwrap();
        for (page, found) in (pages.start..).zip(bytes.chunks(PAGE_SIZE as usize)) {
            content::check("a running disk", page, self.versions[page as usize], found);
        }
    }
}

/// A running device, and what its launcher keeps.
struct Vm {
    thread: Workers,
    device: Arc<Mutex<Device>>,
    stack: Stack,
    top: Draft,
}

impl Vm {
    fn start(checkpoint: &Checkpoint, folder: &Folder, random: &mut Random) -> Self {
        let top = folder.top(PAGES).unwrap();
        let device = Arc::new(Mutex::new(Device {
            disk: Disk::new(checkpoint.stack.clone(), twin(&top)),
            versions: checkpoint.versions.clone(),
            hot: hot_pages(random),
            writes: 0,
            random: random.split(),
        }));
        let mut thread = Workers::default();
        let served = device.clone();
        thread.spawn(move || served.lock().unwrap().step());
        Self { thread, device, stack: checkpoint.stack.clone(), top }
    }

    fn seal(&mut self, folder: &Folder, random: &mut Random) -> Checkpoint {
        let sealed = std::mem::replace(&mut self.top, folder.top(PAGES).unwrap());
        self.thread.wait_for_all(STEPS_PER_WAIT);
        let (change, versions) = {
            let _pause = self.thread.pause();
            let mut device = self.device.lock().unwrap();
            device.hot = hot_pages(random);
            (device.disk.seal(twin(&self.top)).unwrap(), device.versions.clone())
        };
        self.stack = self.stack.with_layer(sealed.seal(change.data.count()).unwrap(), &change);
        Checkpoint { stack: self.stack.clone(), versions }
    }

    /// Merges some layers on another thread, seals meanwhile, and moves the disk onto the result.
    fn merge_beside_seal(&mut self, folder: &Folder, random: &mut Random) -> Checkpoint {
        let stack = self.stack.clone();
        let layers = random.layers_of(&stack);
        let draft = folder.draft(PAGES).unwrap();
        let (merged, checkpoint) = std::thread::scope(|scope| {
            let merging = scope.spawn(|| merge::merge(&stack, &layers, draft).unwrap());
            let checkpoint = self.seal(folder, random);
            (merging.join().unwrap(), checkpoint)
        });
        self.stack = self.stack.with_replacement(&layers, merged);
        // The rebase must keep what the new top holds by then.
        self.thread.wait_for_all(STEPS_PER_WAIT);
        self.device.lock().unwrap().disk.rebase(self.stack.clone());
        checkpoint
    }

    fn writes(&self) -> u64 {
        self.device.lock().unwrap().writes
    }

    fn stop(self) {
        drop(self.thread);
        self.device.lock().unwrap().check(Pages::new(0, PAGES));
    }
}

fn hot_pages(random: &mut Random) -> Pages {
    let start = random.below(PAGES - HOT_PAGES + 1);
    Pages::new(start, start + HOT_PAGES)
}

/// Each generation forks the youngest disk, and then seals and merges both the parent and the child.
fn run(seed: u64, generations: u64) {
    let scratch = common::scratch();
    let folder = Folder::open(scratch.path()).unwrap();
    let mut random = Random::new(seed);
    let mut checkpoints = Checkpoints::default();
    let empty = Checkpoint { stack: Stack::zeros(PAGES), versions: vec![ZEROS; PAGES as usize] };
    let mut parent = Vm::start(&empty, &folder, &mut random);
    let mut writes_during_merges = 0;

    for _ in 0..generations {
        checkpoints.add(parent.seal(&folder, &mut random));
        let mut child = Vm::start(checkpoints.newest(), &folder, &mut random);
        for vm in [&mut parent, &mut child] {
            checkpoints.add(vm.seal(&folder, &mut random));
            let writes_before = vm.writes();
            checkpoints.add(vm.merge_beside_seal(&folder, &mut random));
            writes_during_merges += vm.writes() - writes_before;
        }
        std::mem::replace(&mut parent, child).stop();
    }
    parent.stop();
    checkpoints.finish();

    let merges = 2 * generations;
    println!("{writes_during_merges} writes during {merges} merges");
    assert!(writes_during_merges > merges);
}

#[test]
fn busy_disks_and_their_seals_lose_no_write() {
    run(0, 10);
}

#[test]
#[ignore = "seals hundreds of times"]
fn busy_disks_and_their_seals_lose_no_write_in_a_long_run() {
    run(100, 150);
}
