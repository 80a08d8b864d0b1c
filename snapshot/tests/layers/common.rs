//! What the tests of this crate share.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use ramet_snapshot::{Capture, Draft, Folder, Layer, Machine, SavedMemory, Stack};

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
