//! A small saved VM for tests, which no VMM reads.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ramet_protocol::net::{self, Backend};
use ramet_protocol::size::MIB;
use ramet_snapshot::{Capture, Change, Draft, Folder, Machine, PAGE_SIZE, Pages, Runs, SavedMemory, Stack};

/// Of its memory, and of its disk.
pub const PAGES: u64 = 64 * MIB / PAGE_SIZE;

pub fn seeded(seed: &str, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn runs(pages: Pages) -> Runs {
    [pages].into_iter().collect()
}

pub fn on_top(stack: Stack, page: u64, bytes: &[u8]) -> Stack {
    let draft = Draft::in_ram(PAGES).unwrap();
    let data = runs(Pages::covering(page * PAGE_SIZE, bytes.len() as u64));
    draft.file.write_all_at(bytes, page * PAGE_SIZE).unwrap();
    stack.with_layer(draft.seal(data.count()).unwrap(), &Change { data, ..Change::default() })
}

/// Makes a folder with this memory, and with network settings that only its own host should heed.
pub fn store(path: &Path, stack: Stack) {
    let folder = Folder::create(path).unwrap();
    let kernel = tempfile::NamedTempFile::new().unwrap();
    // It ends inside a page.
    fs::write(&kernel, b"kernel".repeat(1000)).unwrap();
    let dns = vec!["127.0.0.1:1".parse().unwrap()];
    let machine = Machine {
        cpus: 1,
        cpu_baseline: Default::default(),
        memory_pages: PAGES,
        kernel: folder.import(kernel.path()).unwrap(),
        initrd: None,
        args: String::new(),
        network: net::Settings { backend: Backend::Tap("tap0".into()), dns, ..Default::default() },
    };
    let disk = on_top(on_top(Stack::zeros(PAGES), 0, &[1; 9000]), PAGES - 1, b"the last page");
    let saved =
        SavedMemory { stack, state: vec![7; 9].into(), working_set: Runs::default(), untrusted: false };
    folder
        .save(&folder.hold_all(&Capture { machine, disk: Some(disk), memory: Some(saved) }).unwrap())
        .unwrap();
}
