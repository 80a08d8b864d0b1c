//! The fuzz target `snapshot`: a forged manifest with a right checksum, as a folder on disk and as
//! it comes from another host. Its layers are all holes, so that any length costs nothing.

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ciborium::Value;
use ramet_fuzz_kit::{Input, Target, join, scratch, split};
use ramet_protocol::limits::MIN_MEMORY;
use ramet_protocol::net::Settings;

use super::{Folder, Outline, Staging, layer_path, manifest_file};
use crate::disk::Disk;
use crate::memory;
use crate::{Capture, Change, Draft, Machine, Manifest, PAGE_SIZE, Pages, Runs, SavedMemory, Stack, cbor};

pub const TARGET: Target = Target { name: "snapshot", run, seeds };

const PAGES: u64 = MIN_MEMORY.0 / PAGE_SIZE;
/// A top's bitmap is read whole, holes and all.
const MAX_PAGES_UNDER_TOP: u64 = 1 << 24;

/// The parts are the manifest's CBOR, choices of numbers to change in it, and the bitmap of its top.
fn run(input: &[u8]) -> bool {
    let parts = split(input);
    let [body, changes, bitmap] = [0, 1, 2].map(|index| parts.get(index).copied().unwrap_or_default());
    let bytes = manifest_file::with_header(&with_changes(body, changes).unwrap_or_else(|| body.to_vec()));
    let Ok(manifest) = manifest_file::decode(&bytes) else { return false };
    let root = scratch();
    let is_received = receive(&root.path().join("received"), &bytes);
    let folder = Folder::create(&root.path().join("found")).unwrap();
    fs::write(folder.path().join("manifest"), &bytes).unwrap();
    make_layers(folder.path(), &manifest, bitmap);
    let Ok(capture) = folder.load() else { return false };
    let report = folder.inspect().unwrap();
    for (layer, reported) in capture.layers().zip(&report.layers) {
        assert!(reported.live_bytes <= layer.length().next_multiple_of(PAGE_SIZE));
    }
    read(&capture);
    folder.verify().is_ok() && (is_received || manifest.top.is_some())
}

/// A number's length in CBOR depends on its value, so changes of bytes seldom make a small one large.
fn with_changes(body: &[u8], changes: &[u8]) -> Option<Vec<u8>> {
    fn numbers(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Integer(_) => vec![value],
            Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
            Value::Map(fields) => fields.iter_mut().flat_map(|(_, value)| numbers(value)).collect(),
            _ => Vec::new(),
        }
    }
    let mut input = Some(Input::new(changes)).filter(|input| !input.is_empty())?;
    let mut value: Value = cbor::decode(body).ok()?;
    let mut numbers = numbers(&mut value);
    while !input.is_empty() && !numbers.is_empty() {
        let index = input.below(numbers.len());
        *numbers[index] = input.number().into();
    }
    cbor::encode(&value).ok()
}

/// What is accepted from another host can be loaded, and sent on.
fn receive(path: &Path, bytes: &[u8]) -> bool {
    let staged = Outline::decode(bytes).and_then(|outline| Staging::create(path, &outline));
    let Ok(folder) = staged.and_then(|staging| staging.finish(Settings::default())) else { return false };
    let outline = Outline::of(&folder.load().unwrap()).unwrap();
    let sent_on = Outline::decode(&outline.encode().unwrap()).unwrap();
    assert_eq!(sent_on.fingerprint().unwrap(), outline.fingerprint().unwrap());
    true
}

fn make_layers(folder: &Path, manifest: &Manifest, bitmap: &[u8]) {
    let Manifest { machine, disk, top, memory } = manifest;
    let create = |id| File::create(layer_path(folder, id)).unwrap();
    let stacks = disk.iter().chain(memory.iter().map(|saved| &saved.stack));
    for layer in [&machine.kernel].into_iter().chain(&machine.initrd).chain(stacks.flat_map(|it| &it.layers))
    {
        // A length that no file can have makes a layer that is cut.
        let _ = create(layer.id).set_len(layer.length);
    }
    if let (Some(id), Some(disk)) = (top, disk)
        && disk.pages <= MAX_PAGES_UNDER_TOP
    {
        let file = create(*id);
        file.set_len(Disk::top_length(disk.pages)).unwrap();
        file.write_all_at(bitmap, disk.pages * PAGE_SIZE).unwrap();
    }
}

/// Reads the last page of each piece, where a layer that is too short would fail or raise SIGBUS.
fn read(capture: &Capture) {
    let last_pages =
        |stack: &Stack| Vec::from_iter(stack.pieces(stack.all()).map(|(piece, _)| piece.end - 1));
    if let Some(stack) = &capture.disk {
        let disk = Disk::new(stack.clone(), Draft::in_ram(0).unwrap());
        for page in last_pages(stack) {
            disk.read((page + 1) * PAGE_SIZE - 512, &mut [IoSliceMut::new(&mut [0; 512])]).unwrap();
        }
    }
    if let Some(SavedMemory { stack, .. }) = &capture.memory
        && let Ok(memory) = memory::view(stack, 64)
    {
        assert!(last_pages(stack).into_iter().all(|page| memory.page_equals(page, None)));
    }
}

/// A VM that is suspended, one that is stopped, and one that was running.
fn seeds() -> Vec<Vec<u8>> {
    let layer = |pages| Draft::in_ram(pages).unwrap().seal(1).unwrap();
    let runs = |start| Runs::from_iter([Pages::new(start, start + 4), Pages::new(PAGES - start, PAGES)]);
    let on_top = |stack: Stack, start| {
        stack.with_layer(layer(PAGES), &Change { data: runs(start), ..Change::default() })
    };
    let stack = || [9, 7].into_iter().fold(Stack::zeros(PAGES), on_top);
    let mut network = Settings { dns: vec![([127, 0, 0, 1], 53).into()], ..Settings::default() };
    network.egress.deny.push("10.0.0.0/8:25".parse().unwrap());
    let machine = Machine {
        cpus: 1,
        cpu_baseline: Default::default(),
        memory_pages: PAGES,
        kernel: layer(2),
        initrd: Some(layer(1)),
        args: "quiet".into(),
        network,
    };
    let memory = SavedMemory { stack: stack(), state: vec![7].into(), working_set: runs(1), untrusted: true };
    let capture = Capture { machine, disk: Some(stack()), memory: Some(memory) };
    let suspended = Outline::of(&capture).unwrap().manifest().clone();
    let stopped = Manifest { memory: None, ..suspended.clone() };
    let running = Manifest { top: Some(layer(0).id()), ..stopped.clone() };
    let seed = |manifest| join(&[&cbor::encode(&manifest).unwrap()[..], &[], &[0x0f, 0, 0xff]]);
    [suspended, stopped, running].map(seed).into()
}

#[test]
fn known_inputs_pass_and_each_seed_is_accepted() {
    assert_eq!(TARGET.replay(), 1.0);
}
