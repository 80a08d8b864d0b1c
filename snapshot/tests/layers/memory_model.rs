//! Random steps on a family of memories, checked against plain byte arrays.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::*;
use ramet_snapshot::memory::{self, Grain, MAX_MAPPINGS, Memory, Rebase};
use ramet_snapshot::{
    Change, Draft, Folder, Layer, PAGE_SIZE, PageSet, Pages, Pool, Stack, allocated_bytes, merge,
    stored_bytes,
};

use crate::common::{self, Layers};

const PAGES: u64 = 200;
/// So few mappings that most stacks have pieces copied in, and chunks of which the last is short.
const GRAIN: Grain = Grain { max_mappings: 9, chunk_pages: 16 };

#[derive(Clone, Debug)]
enum Touch {
    Write(Pages, u8),
    /// KVM logs a page that the guest only read.
    Log(Pages),
    Release(Pages),
}

#[derive(Clone, Debug)]
enum Step {
    Touch(Touch),
    /// With what the guest does between the rounds of copying, and whether it is into a file.
    Seal(Vec<Touch>, Vec<Touch>, bool),
    /// Whether it was into a file.
    AbandonSeal(bool),
    CopyAhead,
    Rest,
    Fork,
    Snapshot,
    Restore(usize),
    Trim,
    /// A bit for each layer to merge.
    Merge(u8),
    ContinueRebase,
    /// As for a page-out, with or without flattening.
    RemapAll(bool),
    Delete,
    DeleteSnapshot(usize),
    Collect,
}

fn touch() -> impl Strategy<Value = Touch> {
    let pages = |most: u64| {
        (0..PAGES, 1..most).prop_map(|(start, count)| Pages::new(start, PAGES.min(start + count)))
    };
    prop_oneof![
        5 => (pages(12), 0..4u8).prop_map(|(pages, byte)| Touch::Write(pages, byte)),
        1 => pages(40).prop_map(Touch::Log),
        1 => pages(80).prop_map(Touch::Release),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let touches = || prop::collection::vec(touch(), 0..4);
    prop_oneof![
        10 => touch().prop_map(Step::Touch),
        3 => (touches(), touches(), any::<bool>()).prop_map(|(early, late, to_disk)| Step::Seal(early, late, to_disk)),
        1 => any::<bool>().prop_map(Step::AbandonSeal),
        2 => Just(Step::CopyAhead),
        2 => Just(Step::Rest),
        2 => Just(Step::Fork),
        2 => Just(Step::Snapshot),
        1 => any::<usize>().prop_map(Step::Restore),
        1 => Just(Step::Trim),
        2 => any::<u8>().prop_map(Step::Merge),
        3 => Just(Step::ContinueRebase),
        2 => any::<bool>().prop_map(Step::RemapAll),
        1 => Just(Step::Delete),
        1 => any::<usize>().prop_map(Step::DeleteSnapshot),
        1 => Just(Step::Collect),
    ]
}

/// A guest: it writes by address, as a real one does while a seal has the memory borrowed.
struct Guest {
    handle: ramet_snapshot::memory::Handle,
    /// Absent while it is off.
    log: RefCell<Option<PageSet>>,
    stops: Cell<u32>,
    /// What it writes each time that the log has been drained.
    busy_with: Cell<Option<Pages>>,
    model: RefCell<Vec<u8>>,
}

impl memory::Guest for Guest {
    fn set_logging(&self, on: bool) -> std::io::Result<()> {
        self.log.replace(on.then(PageSet::default));
        Ok(())
    }

    fn drain(&self, written: &mut PageSet) -> std::io::Result<()> {
        written.insert_all(&self.log.replace(Some(PageSet::default())).expect("KVM has no log to drain"));
        self.busy_with.get().into_iter().for_each(|pages| self.touch(&Touch::Write(pages, 9)));
        Ok(())
    }

    fn while_stopped(&self, work: &mut dyn FnMut()) {
        self.stops.set(self.stops.get() + 1);
        work();
    }

    fn wake_helper(&self) {}
}

impl Guest {
    fn touch(&self, touch: &Touch) {
        let fill = |pages: Pages, byte| {
            self.model.borrow_mut()[pages.offset() as usize..][..pages.bytes() as usize].fill(byte)
        };
        match *touch {
            Touch::Write(pages, byte) => {
                fill(pages, byte);
                self.handle.mapping().write(pages.start, &vec![byte; pages.bytes() as usize]);
                self.touch(&Touch::Log(pages));
            }
            Touch::Log(pages) => self.log.borrow_mut().iter_mut().for_each(|log| log.insert(pages)),
            Touch::Release(pages) => {
                fill(pages, 0);
                self.handle.release(pages).unwrap();
            }
        }
    }
}

/// A runner's memory, and what its launcher keeps.
struct Vm {
    memory: Memory,
    guest: Guest,
    rebase: Option<Rebase>,
    layers: Layers,
    folder: Folder,
}

impl Vm {
    fn on_stack(folder: Folder, stack: &Stack, model: Vec<u8>, grain: Grain) -> Self {
        let stack = stack
            .try_map(&mut |layer| if layer.is_in_ram() { layer.reopen() } else { folder.hold(layer) })
            .unwrap();
        let (layers, memory) = Layers::start(stack, grain);
        let (log, stops, busy_with) = Default::default();
        let guest = Guest { handle: memory.handle(), log, stops, busy_with, model: model.into() };
        Self { memory, guest, rebase: None, layers, folder }
    }

    /// One with real huge pages for chunks.
    fn large(scratch: &Path, pages: u64) -> Self {
        let stack = Stack::zeros(pages);
        let zeros = vec![0; (pages * PAGE_SIZE) as usize];
        Self::on_stack(Folder::open(scratch).unwrap(), &stack, zeros, Grain::of(&stack))
    }

    fn write(&self, start: u64, end: u64, byte: u8) {
        self.guest.touch(&Touch::Write(Pages::new(start, end), byte));
    }

    /// Returns how many pages it has copied.
    fn seal(&mut self, early: &[Touch], late: &[Touch], to_disk: bool) -> u64 {
        self.rebase = None;
        let (next, destination) = self.layers.next(to_disk.then_some(&self.folder));
        let mut sealing = self.memory.begin_seal(destination, &self.guest).unwrap();
        early.iter().for_each(|touch| self.guest.touch(touch));
        sealing.catch_up(&self.guest).unwrap();
        late.iter().for_each(|touch| self.guest.touch(touch));
        self.guest.busy_with.take();
        let sealed = sealing.capture(&self.guest).unwrap().finish().unwrap();
        assert_eq!(self.memory.first_difference().unwrap(), None);
        self.layers.follow(next, &sealed.change);
        sealed.pages_copied_before_pause + sealed.pages_copied_in_pause
    }

    fn begin_rebase(&mut self) {
        self.rebase = self.memory.begin_rebase(self.layers.stack.clone());
    }

    fn continue_rebase(&mut self) {
        self.rebase =
            self.rebase.take().and_then(|rebase| self.memory.continue_rebase(rebase, &self.guest).unwrap());
    }

    /// To read a hole of the top fills it, so the pages that should be zeros are only read `with_zeros`.
    fn agrees_with_its_model(&self, with_zeros: bool) -> bool {
        let model = self.guest.model.borrow();
        let pages = (0..).zip(model.chunks(PAGE_SIZE as usize));
        pages
            .filter(|(_, bytes)| with_zeros || bytes[0] != 0)
            .all(|(page, bytes)| self.memory.mapping().holds(page, bytes))
    }
}

struct Family {
    root: PathBuf,
    pool: Pool,
    names: u32,
    vms: Vec<Vm>,
    snapshots: Vec<(Folder, Vec<u8>)>,
}

impl Family {
    fn of_one(root: &Path) -> Self {
        let (root, pool) = (root.to_owned(), Pool::new(&root.join("pool")));
        let mut family = Self { root, pool, names: 0, vms: Vec::new(), snapshots: Vec::new() };
        let zeros = vec![0; (PAGES * PAGE_SIZE) as usize];
        let first = Vm::on_stack(family.folder(), &Stack::zeros(PAGES), zeros, GRAIN);
        family.vms.push(first);
        family
    }

    fn folder(&mut self) -> Folder {
        self.names += 1;
        Folder::create(&self.root.join(self.names.to_string())).unwrap().with_pool(Some(self.pool.clone()))
    }

    fn take(&mut self, which: usize, step: &Step, kernel: &Arc<Layer>) {
        let which = which % self.vms.len();
        let vm = &mut self.vms[which];
        match step {
            Step::Touch(touch) => vm.guest.touch(touch),
            Step::Seal(early, late, to_disk) => _ = vm.seal(early, late, *to_disk),
            Step::AbandonSeal(to_disk) => {
                let (_, destination) = vm.layers.next(to_disk.then_some(&vm.folder));
                drop(vm.memory.begin_seal(destination, &vm.guest).unwrap().capture(&vm.guest).unwrap());
            }
            Step::CopyAhead => _ = vm.memory.copy_ahead(&vm.guest).unwrap(),
            Step::Rest => vm.memory.rest(&vm.guest).unwrap(),
            Step::Fork => {
                vm.seal(&[], &[], false);
                let (stack, model) = (vm.layers.stack.clone(), vm.guest.model.borrow().clone());
                let child = Vm::on_stack(self.folder(), &stack, model, GRAIN);
                self.vms.push(child);
            }
            Step::Snapshot => {
                vm.seal(&[], &[], true);
                let held = vm
                    .folder
                    .hold_all(&common::capture(kernel, None, Some(vm.layers.stack.clone())))
                    .unwrap();
                vm.layers.stack = held.memory.clone().unwrap().stack;
                vm.folder.prune(held.layers().map(|layer| layer.id())).unwrap();
                vm.begin_rebase();
                let model = vm.guest.model.borrow().clone();
                let folder = self.folder();
                folder.save(&folder.hold_all(&held).unwrap()).unwrap();
                self.snapshots.push((folder, model));
            }
            Step::Restore(index) if !self.snapshots.is_empty() => {
                let (folder, model) = &self.snapshots[index % self.snapshots.len()];
                folder.verify().unwrap();
                let stack = folder.load().unwrap().memory.unwrap().stack;
                let model = model.clone();
                let restored = Vm::on_stack(self.folder(), &stack, model, GRAIN);
                self.vms.push(restored);
            }
            Step::Trim => {
                vm.layers.stack = vm.layers.stack.with_zeros(&vm.memory.trim());
                vm.begin_rebase();
            }
            Step::Merge(bits) => {
                let chosen = vm
                    .layers
                    .stack
                    .layers()
                    .iter()
                    .enumerate()
                    .filter(|(index, _)| bits >> (index % 8) & 1 == 1);
                let ids: Vec<_> = chosen.map(|(_, layer)| layer.id()).collect();
                let merged = merge::merge(&vm.layers.stack, &ids, Draft::in_ram(PAGES).unwrap()).unwrap();
                // A seal can come between a merge and its use.
                if bits % 2 == 0 {
                    vm.seal(&[], &[], false);
                }
                vm.layers.stack = vm.layers.stack.with_replacement(&ids, merged);
                vm.begin_rebase();
            }
            Step::ContinueRebase => vm.continue_rebase(),
            Step::RemapAll(flatten) => {
                if *flatten {
                    vm.layers.stack =
                        merge::flatten(&vm.layers.stack, vm.folder.draft(PAGES).unwrap()).unwrap();
                    vm.begin_rebase();
                }
                vm.rebase = None;
                vm.memory.remap_all(&vm.guest).unwrap();
            }
            Step::Delete if self.vms.len() > 1 => remove(self.vms.swap_remove(which).folder.path()),
            Step::DeleteSnapshot(index) if !self.snapshots.is_empty() => {
                remove(self.snapshots.swap_remove(index % self.snapshots.len()).0.path());
            }
            Step::Collect => self.pool.collect().unwrap(),
            Step::Restore(_) | Step::Delete | Step::DeleteSnapshot(_) => {}
        }
    }
}

fn remove(path: &Path) {
    std::fs::remove_dir_all(path).unwrap();
}

#[test]
fn a_fork_copies_only_what_was_written_over_a_layer_and_not_copied_ahead() {
    let scratch = common::scratch();
    let mut vm = Vm::large(scratch.path(), 4096);
    vm.write(0, 1024, 1);
    assert_eq!(vm.seal(&[], &[], false), 0, "after a boot");
    assert!(!vm.memory.is_logged());
    vm.write(2048, 3072, 2);
    vm.write(7, 10, 2);
    assert_eq!(vm.seal(&[], &[], false), 3, "new memory and three old pages");

    vm.write(0, 1024, 3);
    assert!(!vm.memory.copy_ahead(&vm.guest).unwrap());
    assert_eq!(vm.memory.copied_ahead(), 1024);
    vm.write(5, 6, 4);
    assert_eq!(vm.seal(&[], &[], false), 1, "one page since the copy");
    assert!(vm.agrees_with_its_model(true));
}

#[test]
fn a_memory_at_rest_frees_its_copies_and_stops_its_log_once_it_is_rebased() {
    let scratch = common::scratch();
    let mut vm = Vm::large(scratch.path(), 2048);
    vm.write(0, 1024, 1);
    vm.seal(&[], &[], false);
    vm.write(0, 100, 2);
    vm.seal(&[], &[], false);
    vm.write(512, 1024, 3);
    vm.memory.copy_ahead(&vm.guest).unwrap();
    assert_eq!(allocated_bytes(&vm.layers.top.file), 512 * PAGE_SIZE);

    vm.memory.rest(&vm.guest).unwrap();
    assert_eq!((allocated_bytes(&vm.layers.top.file), vm.memory.is_logged()), (0, true));
    vm.begin_rebase();
    vm.continue_rebase();
    vm.memory.rest(&vm.guest).unwrap();
    assert!(!vm.memory.is_logged());
    vm.write(3, 4, 4);
    assert_eq!(vm.seal(&[], &[], true), 513);
}

#[test]
fn only_a_fork_brakes_a_guest_and_only_one_that_outruns_the_copying() {
    for (busy_pages, to_disk, is_braked) in [(2048, false, true), (512, false, false), (2048, true, false)] {
        let scratch = common::scratch();
        let mut vm = Vm::large(scratch.path(), 2048);
        vm.write(0, 2048, 1);
        vm.seal(&[], &[], false);
        vm.write(0, 2048, 2);
        vm.guest.busy_with.set(Some(Pages::new(0, busy_pages)));
        vm.seal(&[], &[], to_disk);
        assert_eq!(vm.guest.stops.get() > 0, is_braked, "{busy_pages} pages, to disk: {to_disk}");
    }
}

#[test]
fn a_save_does_not_fill_what_the_guest_wrote_and_then_freed() {
    let scratch = common::scratch();
    let mut vm = Vm::large(scratch.path(), 2048);
    vm.seal(&[], &[], true);
    vm.write(0, 2048, 1);
    vm.guest.touch(&Touch::Release(Pages::new(512, 2048)));
    assert_eq!(vm.seal(&[], &[], true), 512);
    assert_eq!(allocated_bytes(&vm.layers.top.file), 512 * PAGE_SIZE);
}

#[test]
fn a_rebase_can_wait_only_if_much_of_what_it_frees_was_just_written() {
    let scratch = common::scratch();
    let elsewhere = common::scratch();
    let kernel = common::kernel(&Folder::open(elsewhere.path()).unwrap());
    let mut family = Family::of_one(scratch.path());
    let write = |start, end, byte| Step::Touch(Touch::Write(Pages::new(start, end), byte));
    // A folder in RAM stands for a disk here: only a sealed memfd counts as RAM.
    for (what, steps, can_wait) in [
        ("a later fork", vec![write(0, 96, 1), Step::Fork, write(0, 16, 2), Step::Fork, Step::Trim], true),
        ("a large layer leaves RAM", vec![write(0, 2, 3), Step::Snapshot], false),
        ("a later snapshot", vec![Step::ContinueRebase, write(32, 48, 4), Step::Snapshot], true),
        ("the same pages again", vec![Step::ContinueRebase, write(32, 48, 5), Step::Snapshot], true),
    ] {
        steps.iter().for_each(|step| family.take(0, step, &kernel));
        assert_eq!(family.vms[0].rebase.as_ref().map(Rebase::can_wait), Some(can_wait), "{what}");
    }
}

#[test]
fn the_check_of_a_seal_finds_a_write_over_a_layer_or_a_hole_and_a_page_that_was_lost() {
    const HUGE_PAGE: u64 = 512;
    let in_top = 3 * HUGE_PAGE + 7;
    let write = |page| Touch::Write(Pages::one(page), 2);
    let lose_layer = Touch::Release(Pages::new(0, HUGE_PAGE));
    for (touch, page) in [(write(5), 5), (write(20), 20), (write(in_top), in_top), (lose_layer, 4)] {
        let scratch = common::scratch();
        let mut vm = Vm::large(scratch.path(), 4 * HUGE_PAGE);
        vm.write(4, 8, 1);
        vm.seal(&[], &[], false);
        vm.guest.touch(&touch);
        assert_eq!(vm.memory.first_difference().unwrap(), Some(page), "{touch:?}");
    }
}

#[test]
fn a_rebase_of_over_1_gib_cannot_wait() {
    const LIMIT: u64 = (1 << 30) / PAGE_SIZE;
    let scratch = common::scratch();
    let folder = Folder::open(scratch.path()).unwrap();
    for (count, can_wait) in [(LIMIT, true), (LIMIT + 1, false)] {
        let zeros = Stack::zeros(2 * LIMIT);
        let layer = folder.draft(2 * LIMIT).unwrap().seal(count).unwrap();
        let change = Change { data: [Pages::new(0, count)].into_iter().collect(), ..Change::default() };
        let (_, mut memory) = Layers::start(zeros.clone(), Grain::of(&zeros));
        assert_eq!(memory.begin_rebase(zeros.with_layer(layer, &change)).unwrap().can_wait(), can_wait);
    }
}

proptest! {
    #![proptest_config(common::seeded(200))]

    #[test]
    fn every_memory_and_snapshot_agrees_with_its_model(steps in prop::collection::vec((any::<usize>(), step()), 1..70)) {
        let scratch = common::scratch();
        let elsewhere = common::scratch();
        let kernel = common::kernel(&Folder::open(elsewhere.path()).unwrap());
        let mut family = Family::of_one(scratch.path());

        for (index, (which, step)) in steps.iter().enumerate() {
            // Mostly the first few, so that stacks grow deep.
            family.take(if index % 3 == 0 { *which } else { which % 2 }, step, &kernel);
            for vm in &family.vms {
                prop_assert!(vm.agrees_with_its_model(index % 16 == 15 || index == steps.len() - 1), "after step {}", index);
            }
        }
        for (folder, model) in &family.snapshots {
            let memory = memory::view(&folder.load().unwrap().memory.unwrap().stack, MAX_MAPPINGS).unwrap();
            prop_assert!(memory.read(Pages::new(0, PAGES)) == *model);
        }

        family.vms.iter().map(|vm| &vm.folder).chain(family.snapshots.iter().map(|(folder, _)| folder)).for_each(|folder| remove(folder.path()));
        family.pool.collect().unwrap();
        prop_assert_eq!(stored_bytes(scratch.path()).unwrap(), 0);
    }
}
