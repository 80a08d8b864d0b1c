//! Folders: what they share, and what they refuse.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ramet_snapshot::{Capture, Change, Draft, Folder, PAGE_SIZE, Pages, Pool, Stack, stored_bytes};

use crate::common;

const PAGES: u64 = 64;

/// A memory in RAM and a disk, each with data in pages 8 to 15.
fn sample(folder: &Folder) -> Capture {
    let stack = |draft: Draft| {
        let pages = Pages::new(8, 16);
        draft.file.write_all_at(&vec![5; pages.bytes() as usize], pages.offset()).unwrap();
        Stack::zeros(PAGES).with_layer(
            draft.seal(8).unwrap(),
            &Change { data: [pages].into_iter().collect(), ..Change::default() },
        )
    };
    common::capture(
        &common::kernel(folder),
        Some(stack(folder.top(PAGES).unwrap())),
        Some(stack(Draft::in_ram(PAGES).unwrap())),
    )
}

fn saved(path: &Path) -> Folder {
    let folder = Folder::create(path).unwrap();
    folder.save(&folder.hold_all(&sample(&folder)).unwrap()).unwrap();
    folder
}

fn files(folder: &Folder) -> Vec<File> {
    let open = |path| File::options().read(true).write(true).open(path).unwrap();
    fs::read_dir(folder.path()).unwrap().map(|entry| open(entry.unwrap().path())).collect()
}

#[test]
fn verify_finds_one_flipped_bit_anywhere_in_any_file() {
    let scratch = common::scratch();
    let folder = saved(&scratch.path().join("a"));
    assert_eq!(files(&folder).len(), 4);
    for file in files(&folder) {
        let length = file.metadata().unwrap().len();
        // The header, data, a hole and the last byte.
        for offset in [0, 9, 20, 9 * PAGE_SIZE + 1, 40 * PAGE_SIZE, length - 1]
            .into_iter()
            .filter(|offset| *offset < length)
        {
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
            assert!(folder.verify().is_err(), "byte {offset} of {length}");
            file.write_all_at(&byte, offset).unwrap();
            folder.verify().unwrap();
        }
    }
}

#[test]
fn a_cut_file_is_refused_before_anything_is_mapped() {
    let scratch = common::scratch();
    for index in 0..4 {
        let folder = saved(&scratch.path().join(index.to_string()));
        let mut files = files(&folder);
        files.sort_by_key(|file| file.metadata().unwrap().len());
        files[index].set_len(files[index].metadata().unwrap().len() - 1).unwrap();
        assert!(folder.load().unwrap_err().to_string().contains("is not a usable snapshot"));
    }
}

#[test]
fn a_foreign_or_newer_manifest_is_named_as_such() {
    let scratch = common::scratch();
    let folder = saved(&scratch.path().join("a"));
    let manifest = File::options().write(true).open(folder.path().join("manifest")).unwrap();
    manifest.write_all_at(&[2], 8).unwrap();
    assert!(folder.load().unwrap_err().to_string().contains("format 2"));
    manifest.write_all_at(b"QEVM", 0).unwrap();
    assert!(folder.load().unwrap_err().to_string().contains("not Ramet's"));
}

#[test]
fn vms_that_share_a_layer_in_ram_write_it_once() {
    let scratch = common::scratch();
    let pool = Pool::new(&scratch.path().join("pool"));
    let [first, second] = ["a", "b"]
        .map(|name| Folder::create(&scratch.path().join(name)).unwrap().with_pool(Some(pool.clone())));
    let capture = sample(&first);
    first.hold_all(&capture).unwrap();
    let before = stored_bytes(scratch.path()).unwrap();
    // The second time is as after a save that was given up.
    (0..2).for_each(|_| drop(second.hold_all(&capture).unwrap()));
    assert_eq!((second.written_bytes(), stored_bytes(scratch.path()).unwrap()), (0, before));
}

#[test]
fn a_clone_outlives_its_source_and_can_be_moved() {
    let scratch = common::scratch();
    let source = saved(&scratch.path().join("a"));
    let clone = source.clone_to(&scratch.path().join("b")).unwrap();
    assert_eq!(clone.inspect().unwrap().unique_bytes, 0);
    fs::remove_dir_all(source.path()).unwrap();
    fs::rename(clone.path(), scratch.path().join("c")).unwrap();
    let moved = Folder::open(&scratch.path().join("c")).unwrap();
    moved.verify().unwrap();
    let report = moved.inspect().unwrap();
    assert!(report.has_memory && report.unique_bytes == report.stored_bytes);
}

#[test]
fn a_sealed_layer_in_ram_cannot_be_written_and_knows_its_holders() {
    let draft = Draft::in_ram(PAGES).unwrap();
    let writer = draft.file.try_clone().unwrap();
    let parent = draft.seal(0).unwrap().reopen().unwrap();
    assert!(writer.write_all_at(b"x", 0).is_err() && writer.set_len(0).is_err());
    let child = parent.reopen().unwrap();
    assert!(parent.has_other_holders());
    drop(child);
    assert!(!parent.has_other_holders());
}

#[test]
fn a_layer_that_is_a_symbolic_link_is_refused() {
    let scratch = common::scratch();
    let folder = saved(&scratch.path().join("a"));
    let layer = folder.path().join(format!("{}.layer", folder.manifest().unwrap().machine.kernel.id));
    fs::rename(&layer, scratch.path().join("outside")).unwrap();
    std::os::unix::fs::symlink("../outside", &layer).unwrap();
    assert!(folder.load().is_err());
}

#[test]
fn a_manifest_never_names_a_layer_that_its_folder_lacks() {
    let scratch = common::scratch();
    let folder = saved(&scratch.path().join("a"));
    let other = saved(&scratch.path().join("b"));
    assert!(folder.commit(&other.load().unwrap(), None).is_err());
    folder.verify().unwrap();
}
