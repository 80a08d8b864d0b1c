//! What the tests of this crate share.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use ramet_snapshot::memory::{Destination, Grain, Memory, PageMap};
use ramet_snapshot::{Capture, Change, Draft, Folder, Layer, Machine, SavedMemory, Stack};

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// In RAM where it can be, since the tests sync thousands of times.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// A draft as the runner has it, while its launcher keeps the original.
pub fn twin(draft: &Draft) -> Draft {
    Draft { id: draft.id, file: draft.file.try_clone().unwrap() }
}

/// What a launcher keeps of a memory, and follows each seal with.
pub struct Layers {
    pub stack: Stack,
    pub top: Draft,
}

/// The draft that a seal was given, until the launcher hears how that went.
pub struct NextLayer {
    draft: Draft,
    is_top: bool,
}

impl Layers {
    pub fn start(stack: Stack, grain: Grain) -> (Self, Memory) {
        let top = Draft::in_ram(stack.all().count()).unwrap();
        let memory = Memory::new(stack.clone(), twin(&top), PageMap::of_this_process().unwrap(), grain);
        (Self { stack, top }, memory.unwrap())
    }

    /// For a file in `folder`, or else for the top.
    pub fn next(&self, folder: Option<&Folder>) -> (NextLayer, Destination) {
        let pages = self.stack.all().count();
        let draft = folder.map_or_else(|| Draft::in_ram(pages), |folder| folder.draft(pages)).unwrap();
        let destination = match folder {
            Some(_) => Destination::File(twin(&draft)),
            None => Destination::Top { next: twin(&draft) },
        };
        (NextLayer { draft, is_top: folder.is_none() }, destination)
    }

    pub fn follow(&mut self, NextLayer { mut draft, is_top }: NextLayer, change: &Change) {
        if is_top {
            std::mem::swap(&mut draft, &mut self.top);
        }
        self.stack = self.stack.with_layer(draft.seal(change.data.count()).unwrap(), change);
    }
}

pub fn kernel(folder: &Folder) -> Arc<Layer> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"a kernel").unwrap();
    folder.import(file.path()).unwrap()
}

pub fn capture(kernel: &Arc<Layer>, disk: Option<Stack>, memory: Option<Stack>) -> Capture {
    let memory_pages = memory.as_ref().map_or(0, |stack| stack.all().count());
    Capture {
        machine: Machine {
            cpus: 1,
            cpu_baseline: Default::default(),
            memory_pages,
            kernel: kernel.clone(),
            initrd: None,
            args: String::new(),
            network: Default::default(),
        },
        disk,
        memory: memory.map(|stack| SavedMemory {
            stack,
            state: vec![7; 5000].into(),
            working_set: Default::default(),
            untrusted: false,
        }),
    }
}
