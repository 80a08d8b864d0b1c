//! One round of copying changed pages into the next layer, which two threads can share.
//!
//! The guest runs meanwhile, so a copy may be torn. The page is then in the log, and the next round has it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::mm::Advice;

use super::Mapping;
use crate::space::WriteBehind;
use crate::{PAGE_SIZE, Pages, Runs, Stack, sparse};

/// How many of a dense region's pages are compared, before it is taken to have changed all over.
const SAMPLES: u64 = 4;

#[derive(Clone)]
pub enum Target {
    /// A shared mapping of a file in RAM. Unlike writes to the file, it takes several threads at once.
    Ram(Arc<Mapping>),
    File(Arc<File>, Arc<Mutex<WriteBehind>>),
}

impl Target {
    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File(file, _) => Some(file),
            Self::Ram(_) => None,
        }
    }
}

/// The work within the span of one huge page.
pub struct Task {
    pub region: Pages,
    /// Whether so much of the region has changed that it is best copied whole.
    pub is_dense: bool,
    pub changed: Runs,
    /// Pages that are copied only if they differ from the stack. KVM also logs some that were only read.
    pub suspects: Runs,
}

impl Task {
    pub fn empty(region: Pages) -> Self {
        Self { region, is_dense: false, changed: Runs::default(), suspects: Runs::default() }
    }

    pub fn pages(&self) -> u64 {
        self.changed.count() + self.suspects.count()
    }
}

#[derive(Default)]
pub struct Outcome {
    /// The pages that were copied, including those whose copy failed halfway.
    pub copied: Vec<Pages>,
    pub unchanged: Vec<Pages>,
    pub error: Option<io::Error>,
}

pub struct Round {
    tasks: Vec<Task>,
    /// What the suspects are compared with.
    below: Stack,
    target: Target,
    next: AtomicUsize,
    lacks_huge_pages: AtomicBool,
    outcome: Mutex<Outcome>,
}

impl Round {
    pub fn new(tasks: Vec<Task>, below: Stack, target: Target) -> Self {
        let (next, lacks_huge_pages, outcome) = Default::default();
        Self { tasks, below, target, next, lacks_huge_pages, outcome }
    }

    /// Does the next task, and returns whether there was one.
    pub fn step(&self, memory: &Mapping) -> bool {
        let Some(task) = self.tasks.get(self.next.fetch_add(1, Relaxed)) else { return false };
        let (mut copied, mut unchanged) = Default::default();
        let result = self.run_task(task, memory, &mut copied, &mut unchanged);
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        outcome.copied.extend(copied);
        outcome.unchanged.extend(unchanged.iter());
        if let Err(error) = result {
            outcome.error = Some(error);
            self.next.store(self.tasks.len(), Relaxed);
        }
        true
    }

    pub fn finish(self) -> Outcome {
        self.outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_task(
        &self,
        task: &Task,
        memory: &Mapping,
        copied: &mut Vec<Pages>,
        unchanged: &mut Runs,
    ) -> io::Result<()> {
        if task.is_dense && self.mostly_differ(&task.suspects, memory)? {
            copied.push(task.region);
            return self.store(task.region, memory);
        }
        let mut differing = Runs::default();
        for batch in task.suspects.iter().flat_map(|run| run.split(sparse::BATCH_PAGES)) {
            self.compare(batch, memory, |page, is_same| match is_same {
                true => unchanged.push(page),
                false => differing.push(page),
            })?;
        }
        copied.extend(task.changed.iter().chain(differing.iter()));
        copied.iter().try_for_each(|run| self.store(*run, memory))
    }

    fn mostly_differ(&self, suspects: &Runs, memory: &Mapping) -> io::Result<bool> {
        let stride = suspects.count().div_ceil(SAMPLES).max(1) as usize;
        let mut balance = 0;
        for page in suspects.iter().flat_map(|run| run.start..run.end).step_by(stride) {
            self.compare(Pages::one(page), memory, |_, is_same| balance += if is_same { -1 } else { 1 })?;
        }
        Ok(balance >= 0)
    }

    /// Tells `note` of each page, and whether the stack has the same.
    fn compare(&self, pages: Pages, memory: &Mapping, mut note: impl FnMut(Pages, bool)) -> io::Result<()> {
        for (piece, layer) in self.below.pieces(pages) {
            let mut sealed = vec![0; piece.bytes() as usize];
            if let Some(layer) = layer {
                layer.file().read_exact_at(&mut sealed, piece.offset())?;
            }
            for (page, sealed) in (piece.start..).zip(sealed.chunks(PAGE_SIZE as usize)) {
                note(Pages::one(page), memory.holds(page, sealed));
            }
        }
        Ok(())
    }

    fn store(&self, pages: Pages, memory: &Mapping) -> io::Result<()> {
        match &self.target {
            Target::File(file, behind) => {
                memory.store(pages, file)?;
                behind.lock().unwrap_or_else(PoisonError::into_inner).wrote(file, pages.bytes())
            }
            Target::Ram(layer) => {
                // Stop asking after one failure: a host that has no huge pages to give is slow to find that
                // out.
                if !self.lacks_huge_pages.load(Relaxed) && layer.fill_huge(pages).is_err() {
                    self.lacks_huge_pages.store(true, Relaxed);
                }
                // Populate first: a page that cannot be allocated is an error here, but would be a signal
                // during the copy.
                match layer.advise(pages, Advice::LinuxPopulateWrite) {
                    // Before Linux 5.14.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                    populated => populated?,
                }
                layer.copy_from(memory, pages);
                Ok(())
            }
        }
    }
}
