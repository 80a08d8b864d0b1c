//! Workers that use a memory as a guest's vCPUs and devices do.
//!
//! The memory is dealt out to the workers in stripes. Only its owner touches a page, so the owner
//! always knows what it must hold, while a run of pages that a seal copies can have several writers.
//!
//! Workers that wrote anywhere at full speed would soon have dirtied every page. Each seal would then
//! copy everything, and a write that it had lost would be hidden by the next write to that page. So a
//! worker spends its time on a few *hot* runs of pages, which race with the copying, and changes other,
//! *cold* pages only a few times in each *phase*. A phase ends at each drain of the log, and whenever
//! the VMM waits for the guest. One hot run is then left alone, so that any mistake in it lasts.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use ramet_snapshot::memory::{self, Growth, Handle, Memory};
use ramet_snapshot::{PageSet, Pages};

use super::content::{self, Version, ZEROS};
use super::dirty_log::DirtyLog;
use super::random::Random;
use super::workers::{Pause, Workers};

const WORKERS: usize = 3;
/// The number of the worker that stands for a device. It releases no pages, so it never waits for a
/// lock of the memory. The others stand for vCPUs, and release pages as the balloon does for them.
const DEVICE: usize = 0;
const STRIPE_PAGES: u64 = 16;
const HOT_RUNS: usize = 3;
const COLD_CHANGES_PER_PHASE: u32 = 3;
/// Enough for a worker to make most of a phase's cold changes.
const STEPS_PER_WAIT: u64 = 24;

pub struct Guest {
    shared: Arc<Shared>,
    workers: Workers,
    helper: mpsc::Sender<()>,
}

struct Shared {
    memory: Handle,
    log: DirtyLog,
    /// What each page must hold. Others than the page's owner read this only in a pause.
    versions: Vec<AtomicU32>,
    phase: AtomicU64,
    writes: AtomicU64,
    releases: AtomicU64,
}

impl Guest {
    /// Starts the workers on a memory that holds `versions`.
    pub fn start(memory: &Memory, versions: &[Version], random: &mut Random) -> Self {
        let shared = Arc::new(Shared {
            memory: memory.handle(),
            log: DirtyLog::new(memory.mapping().all().count()),
            versions: versions.iter().copied().map(AtomicU32::new).collect(),
            phase: AtomicU64::new(0),
            writes: AtomicU64::new(0),
            releases: AtomicU64::new(0),
        });
        let mut workers = Workers::default();
        for number in 0..WORKERS {
            let mut worker = Worker::new(shared.clone(), number, random.split());
            workers.spawn(move || worker.step());
        }
        let (sender, words) = mpsc::channel();
        let handle = memory.handle();
        // Like the VMM's, it knows of no pause.
        thread::spawn(move || {
            let mut growth = Growth::default();
            for () in words {
                handle.help();
                growth.follow(&handle, true).unwrap();
            }
        });
        Self { shared, workers, helper: sender }
    }

    /// Returns once each worker has done some more work. They go on afterwards too.
    pub fn wait_for_work(&self) {
        self.shared.phase.fetch_add(1, Relaxed);
        self.helper.send(()).unwrap();
        self.workers.wait_for_all(STEPS_PER_WAIT);
    }

    pub fn pause(&self) -> Pause<'_> {
        self.workers.pause()
    }

    pub fn versions(&self, _: &Pause) -> Vec<Version> {
        self.shared.versions.iter().map(|version| version.load(Relaxed)).collect()
    }

    pub fn check_all_pages(&self, _: &Pause) {
        self.shared.check(self.shared.memory.mapping().all());
    }

    pub fn writes(&self) -> u64 {
        self.shared.writes.load(Relaxed)
    }

    pub fn releases(&self) -> u64 {
        self.shared.releases.load(Relaxed)
    }

    /// The memory may be locked during a drain, so waiting there for a vCPU could deadlock.
    fn wait_for_device(&self) {
        if !self.workers.are_paused() {
            self.workers.wait_for(DEVICE, STEPS_PER_WAIT / 4);
        }
    }
}

impl memory::Guest for Guest {
    /// The waits put writes on both sides of the change.
    fn set_logging(&self, on: bool) -> io::Result<()> {
        self.wait_for_device();
        self.shared.log.set_on(on);
        self.shared.phase.fetch_add(1, Relaxed);
        self.wait_for_device();
        Ok(())
    }

    fn while_stopped(&self, work: &mut dyn FnMut()) {
        let _pause = self.pause();
        work();
    }

    fn wake_helper(&self) {
        self.helper.send(()).unwrap();
    }

    /// The waits put writes on both sides of the drain in every round of copying, even on one core.
    fn drain(&self, written: &mut PageSet) -> io::Result<()> {
        self.wait_for_device();
        self.shared.log.drain(written);
        self.shared.phase.fetch_add(1, Relaxed);
        self.wait_for_device();
        Ok(())
    }
}

impl Shared {
    fn version(&self, page: u64) -> Version {
        self.versions[page as usize].load(Relaxed)
    }

    fn check(&self, pages: Pages) {
        for page in pages.start..pages.end {
            let found = self.memory.mapping().read(Pages::one(page));
            content::check("a running memory", page, self.version(page), &found);
        }
    }

    fn write(&self, pages: Pages, version: Version) {
        for page in pages.start..pages.end {
            self.memory.mapping().write(page, &content::bytes(page, version));
            self.versions[page as usize].store(version, Relaxed);
        }
        self.log.mark(pages);
        self.writes.fetch_add(1, Relaxed);
    }

    /// Like the balloon, this neither marks the pages nor clears their marks.
    fn release(&self, pages: Pages) {
        self.memory.release(pages).unwrap();
        for page in pages.start..pages.end {
            self.versions[page as usize].store(ZEROS, Relaxed);
        }
        self.releases.fetch_add(1, Relaxed);
    }
}

struct Worker {
    shared: Arc<Shared>,
    random: Random,
    may_release: bool,
    stripes: Vec<Pages>,
    hot: Vec<Pages>,
    /// The last phase that this worker has noticed.
    phase: u64,
    cold_changes_left: u32,
}

impl Worker {
    fn new(shared: Arc<Shared>, number: usize, random: Random) -> Self {
        let stripes =
            shared.memory.mapping().all().split(STRIPE_PAGES).skip(number).step_by(WORKERS).collect();
        let may_release = number != DEVICE;
        let mut worker =
            Self { shared, random, may_release, stripes, hot: Vec::new(), phase: 0, cold_changes_left: 0 };
        worker.hot = (0..HOT_RUNS).map(|_| worker.any_run()).collect();
        worker
    }

    fn step(&mut self) {
        self.follow_phase();
        let pages = self.pages_to_change();
        // Check first, or the change could hide damage.
        self.shared.check(pages);
        match self.random.below(8) {
            0 | 1 if self.may_release => self.shared.release(pages),
            // KVM also logs some pages that the guest has only read.
            2 => self.shared.log.mark(pages),
            _ => self.shared.write(pages, content::any_version(&mut self.random)),
        }

        let page = self.any_run().start;
        // Reading a hole of the top fills it, and a seal should find some holes.
        if self.random.one_in(64) && page % 1024 < 768 || self.shared.version(page) != ZEROS {
            self.shared.check(Pages::one(page));
        }
    }

    fn follow_phase(&mut self) {
        let phase = self.shared.phase.load(Relaxed);
        if phase != self.phase {
            self.phase = phase;
            self.cold_changes_left = COLD_CHANGES_PER_PHASE;
            let replaced = self.random.index(HOT_RUNS);
            self.hot[replaced] = self.any_run();
        }
    }

    fn pages_to_change(&mut self) -> Pages {
        if self.cold_changes_left > 0 && self.random.one_in(8) {
            self.cold_changes_left -= 1;
            return self.any_run();
        }
        let run = self.hot[self.random.index(HOT_RUNS)];
        self.random.part_of(run)
    }

    fn any_run(&mut self) -> Pages {
        let stripe = self.stripes[self.random.index(self.stripes.len())];
        self.random.part_of(stripe)
    }
}
