//! Random steps on a family of disks, checked against plain byte arrays.

use std::io::{IoSlice, IoSliceMut};
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use ramet_snapshot::disk::Disk;
use ramet_snapshot::{Draft, Folder, Layer, PAGE_SIZE, Pages, Stack, merge, stored_bytes};

use crate::common::{self, twin};

const PAGES: u64 = 48;
const SECTOR: u64 = 512;
/// The most that a disk grows to.
const SIZE: u64 = PAGES * PAGE_SIZE;

#[derive(Clone, Copy, Debug)]
struct Span {
    offset: u64,
    length: u64,
    /// Where the request's first buffer ends.
    cut: usize,
}

impl Span {
    fn of(self, bytes: &mut [u8]) -> &mut [u8] {
        &mut bytes[self.offset as usize..][..self.length as usize]
    }
}

#[derive(Clone, Debug)]
enum Step {
    Write(Span, u8),
    Read(Span),
    Discard(Span),
    Seal,
    /// By this many pages.
    Grow(u64),
    Fork,
    /// A bit for each layer to merge.
    Merge(u8),
    /// The guest flushes, its process is killed, and it boots again.
    Crash,
    Delete,
    Collect,
}

fn step() -> impl Strategy<Value = Step> {
    let span = || {
        (0..SIZE / SECTOR, 1..60u64, any::<usize>()).prop_map(|(sector, count, cut)| {
            let length = (count * SECTOR).min(SIZE - sector * SECTOR);
            Span { offset: sector * SECTOR, length, cut: cut % (length as usize + 1) }
        })
    };
    prop_oneof![
        8 => (span(), any::<u8>()).prop_map(|(span, byte)| Step::Write(span, byte)),
        3 => span().prop_map(Step::Read),
        2 => span().prop_map(Step::Discard),
        3 => Just(Step::Seal),
        2 => (1..12u64).prop_map(Step::Grow),
        1 => Just(Step::Fork),
        2 => any::<u8>().prop_map(Step::Merge),
        1 => Just(Step::Crash),
        1 => Just(Step::Delete),
        1 => Just(Step::Collect),
    ]
}

/// A runner's disk, and what its launcher keeps.
struct Vm {
    disk: Disk,
    model: Vec<u8>,
    stack: Stack,
    top: Draft,
    folder: Folder,
}

impl Vm {
    fn start(folder: Folder, stack: &Stack, model: Vec<u8>) -> Self {
        let stack = stack.try_map(&mut |layer| folder.hold(layer)).unwrap();
        let top = folder.top(stack.all().count()).unwrap();
        Self { disk: Disk::new(stack.clone(), twin(&top)), model, stack, top, folder }
    }

    fn seal(&mut self, more_pages: u64) {
        let pages = PAGES.min(self.stack.all().count() + more_pages);
        let sealed = std::mem::replace(&mut self.top, self.folder.top(pages).unwrap());
        let change = self.disk.grow(twin(&self.top), pages).unwrap();
        self.model.resize((pages * PAGE_SIZE) as usize, 0);
        self.stack = self
            .stack
            .with_layer(sealed.seal(change.data.count()).unwrap().reopen().unwrap(), &change)
            .grown(pages);
    }

    fn settle(&self, kernel: &Arc<Layer>) {
        let capture = self.folder.hold_all(&common::capture(kernel, Some(self.stack.clone()), None)).unwrap();
        self.folder.commit(&capture, Some(self.top.id)).unwrap();
        self.folder.prune([]).unwrap();
    }

    fn crash(mut self, kernel: &Arc<Layer>) -> Self {
        self.settle(kernel);
        self.disk.flush().unwrap();
        let Self { disk, model, stack, top, folder } = self;
        drop((disk, stack, top));
        let stack = folder.load().unwrap().disk.unwrap();
        Self::start(folder, &stack, model)
    }

    fn agrees(&mut self, span: Span) -> bool {
        let mut bytes = vec![0xee; span.length as usize];
        let (first, second) = bytes.split_at_mut(span.cut);
        self.disk.read(span.offset, &mut [IoSliceMut::new(first), IoSliceMut::new(second)]).unwrap();
        bytes == span.of(&mut self.model)
    }
}

fn folder(root: &Path, name: usize) -> Folder {
    Folder::create(&root.join(name.to_string())).unwrap()
}

proptest! {
    #![proptest_config(common::seeded(100))]

    #[test]
    fn every_disk_agrees_with_its_model(steps in prop::collection::vec((any::<usize>(), step()), 1..80)) {
        let scratch = common::scratch();
        let elsewhere = common::scratch();
        let kernel = common::kernel(&Folder::open(elsewhere.path()).unwrap());
        let mut vms = vec![Vm::start(folder(scratch.path(), usize::MAX), &Stack::zeros(PAGES / 2), vec![0; SIZE as usize / 2])];

        for (index, (which, step)) in steps.into_iter().enumerate() {
            let which = which % vms.len();
            let alone = vms.len() == 1;
            let vm = &mut vms[which];
            match step {
                Step::Write(span, _) | Step::Read(span) | Step::Discard(span) if span.offset + span.length > vm.disk.size() => {
                    prop_assert!(vm.disk.discard(span.offset, span.length).is_err());
                }
                Step::Write(span, byte) => {
                    let bytes = span.of(&mut vm.model);
                    bytes.iter_mut().zip(0u8..=250).for_each(|(target, salt)| *target = byte ^ salt);
                    bytes[251..].fill(byte);
                    let (first, second) = bytes.split_at(span.cut);
                    vm.disk.write(span.offset, &mut [IoSlice::new(first), IoSlice::new(second)]).unwrap();
                }
                Step::Read(span) => prop_assert!(vm.agrees(span)),
                Step::Discard(span) => {
                    vm.disk.discard(span.offset, span.length).unwrap();
                    let whole = Pages::inside(span.offset, span.length);
                    Span { offset: whole.offset(), length: whole.bytes(), cut: 0 }.of(&mut vm.model).fill(0);
                }
                Step::Seal => vm.seal(0),
                Step::Grow(pages) => vm.seal(pages),
                Step::Fork => {
                    vm.seal(0);
                    let child = Vm::start(folder(scratch.path(), index), &vm.stack, vm.model.clone());
                    vms.push(child);
                }
                Step::Merge(bits) => {
                    let chosen = vm.stack.layers().iter().enumerate().filter(|(index, _)| bits >> (index % 8) & 1 == 1);
                    let ids: Vec<_> = chosen.map(|(_, layer)| layer.id()).collect();
                    let merged = merge::merge(&vm.stack, &ids, vm.folder.draft(PAGES).unwrap()).unwrap();
                    vm.stack = vm.stack.with_replacement(&ids, merged);
                    vm.disk.rebase(vm.stack.clone());
                }
                Step::Crash => {
                    let restarted = vms.swap_remove(which).crash(&kernel);
                    vms.push(restarted);
                }
                Step::Delete if alone => {}
                Step::Delete => std::fs::remove_dir_all(vms.swap_remove(which).folder.path()).unwrap(),
                Step::Collect => vm.settle(&kernel),
            }
            for vm in &mut vms {
                prop_assert!(vm.agrees(Span { offset: 0, length: vm.model.len() as u64, cut: 0 }), "after step {}", index);
            }
        }
        vms.iter().for_each(|vm| std::fs::remove_dir_all(vm.folder.path()).unwrap());
        prop_assert_eq!(stored_bytes(scratch.path()).unwrap(), 0);
    }
}

#[test]
fn a_request_past_the_end_is_refused() {
    let scratch = common::scratch();
    let mut vm = Vm::start(folder(scratch.path(), 0), &Stack::zeros(PAGES), Vec::new());
    assert!(vm.disk.write(SIZE - SECTOR, &mut [IoSlice::new(&[1; 1024])]).is_err());
    assert!(vm.disk.discard(u64::MAX, 2).is_err());
}

#[test]
fn merging_keeps_hundreds_of_seals_shallow_and_copies_each_page_few_times() {
    const SEALS: u64 = 300;
    let scratch = common::scratch();
    let folder = folder(scratch.path(), 0);
    let mut stack = Stack::zeros(SEALS);
    let mut copied = 0;
    for page in 0..SEALS {
        let change =
            ramet_snapshot::Change { data: [Pages::one(page)].into_iter().collect(), ..Default::default() };
        stack = stack.with_layer(folder.draft(SEALS).unwrap().seal(1).unwrap(), &change);
        let ids = merge::too_many(&stack);
        let merged = merge::merge(&stack, &ids, folder.draft(SEALS).unwrap()).unwrap();
        copied += merged.pages();
        stack = stack.with_replacement(&ids, merged);
        assert!(stack.layers().len() <= merge::SHALLOW);
    }
    assert!(copied < SEALS * u64::from(SEALS.ilog2()), "{copied} pages were copied");
}
