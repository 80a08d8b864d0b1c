//! Random steps on a family of memories, checked against plain byte arrays.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::*;
use ramet_snapshot::memory::{Memory, Rebase, WriteLog};
use ramet_snapshot::{
    Change, Draft, Folder, Layer, PAGE_SIZE, PageSet, Pages, Pool, Stack, merge, stored_bytes,
};

use crate::common::{self, twin};

const PAGES: u64 = 200;
/// So few that most stacks have pieces copied in.
const MAX_MAPPINGS: usize = 9;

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
    AbandonSeal,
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
        1 => Just(Step::AbandonSeal),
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
    log: RefCell<PageSet>,
    model: RefCell<Vec<u8>>,
}

impl WriteLog for Guest {
    fn drain(&self, written: &mut PageSet) -> std::io::Result<()> {
        written.insert_all(&self.log.take());
        Ok(())
    }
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
                self.log.borrow_mut().insert(pages);
            }
            Touch::Log(pages) => self.log.borrow_mut().insert(pages),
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
    fresh: Option<Draft>,
    stack: Stack,
    folder: Folder,
}

impl Vm {
    fn new(folder: Folder, memory: Memory, fresh: Option<Draft>, stack: Stack, model: Vec<u8>) -> Self {
        let guest = Guest { handle: memory.handle(), log: RefCell::default(), model: model.into() };
        Self { memory, guest, rebase: None, fresh, stack, folder }
    }

    fn on_stack(folder: Folder, stack: &Stack, model: Vec<u8>) -> Self {
        let stack = stack
            .try_map(&mut |layer| if layer.is_in_ram() { layer.reopen() } else { folder.hold(layer) })
            .unwrap();
        let memory = Memory::with_max_mappings(stack.clone(), MAX_MAPPINGS).unwrap();
        assert!(memory.layout().0 <= MAX_MAPPINGS);
        Self::new(folder, memory, None, stack, model)
    }

    fn seal(&mut self, early: &[Touch], late: &[Touch], to_disk: bool) {
        self.rebase = None;
        let new = || if to_disk { self.folder.draft(PAGES) } else { Draft::in_ram(PAGES) };
        let draft = self.fresh.take().unwrap_or_else(|| new().unwrap());
        let mut sealing = self.memory.begin_seal(Some(twin(&draft)), &self.guest).unwrap();
        early.iter().for_each(|touch| self.guest.touch(touch));
        sealing.catch_up(&self.guest).unwrap();
        late.iter().for_each(|touch| self.guest.touch(touch));
        let change = sealing.capture(&self.guest).unwrap().finish().unwrap().change;
        assert_eq!(self.memory.first_difference().unwrap(), None);
        self.stack = self.stack.with_layer(draft.seal(change.data.count()).unwrap(), &change);
    }

    fn begin_rebase(&mut self) {
        self.rebase =
            self.fresh.is_none().then(|| self.memory.begin_rebase(self.stack.clone()).unwrap()).flatten();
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
        let fresh = Draft::in_ram(PAGES).unwrap();
        let memory = Memory::fresh(twin(&fresh), PAGES).unwrap();
        let zeros = vec![0; (PAGES * PAGE_SIZE) as usize];
        let first = Vm::new(family.folder(), memory, Some(fresh), Stack::zeros(PAGES), zeros);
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
            Step::Seal(early, late, to_disk) => vm.seal(early, late, *to_disk),
            Step::AbandonSeal => {
                drop(vm.memory.begin_seal(Some(Draft::in_ram(PAGES).unwrap()), &vm.guest).unwrap())
            }
            Step::Fork => {
                vm.seal(&[], &[], false);
                let (stack, model) = (vm.stack.clone(), vm.guest.model.borrow().clone());
                let child = Vm::on_stack(self.folder(), &stack, model);
                self.vms.push(child);
            }
            Step::Snapshot => {
                vm.seal(&[], &[], true);
                let held =
                    vm.folder.hold_all(&common::capture(kernel, None, Some(vm.stack.clone()))).unwrap();
                vm.stack = held.memory.clone().unwrap().stack;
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
                let (stack, model) = (folder.load().unwrap().memory.unwrap().stack, model.clone());
                let restored = Vm::on_stack(self.folder(), &stack, model);
                self.vms.push(restored);
            }
            Step::Trim => {
                vm.stack = vm.stack.with_zeros(&vm.memory.trim());
                vm.begin_rebase();
            }
            Step::Merge(bits) => {
                let chosen =
                    vm.stack.layers().iter().enumerate().filter(|(index, _)| bits >> (index % 8) & 1 == 1);
                let ids: Vec<_> = chosen.map(|(_, layer)| layer.id()).collect();
                let merged = merge::merge(&vm.stack, &ids, Draft::in_ram(PAGES).unwrap()).unwrap();
                // A seal can come between a merge and its use.
                if bits % 2 == 0 {
                    vm.seal(&[], &[], false);
                }
                vm.stack = vm.stack.with_replacement(&ids, merged);
                vm.begin_rebase();
            }
            Step::ContinueRebase => {
                vm.rebase =
                    vm.rebase.take().and_then(|rebase| vm.memory.continue_rebase(rebase, &vm.guest).unwrap());
            }
            Step::RemapAll(flatten) => {
                if *flatten && vm.fresh.is_none() {
                    vm.stack = merge::flatten(&vm.stack, vm.folder.draft(PAGES).unwrap()).unwrap();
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
fn a_rebase_can_wait_only_if_it_lets_go_of_no_layer_and_all_layers_are_on_disk() {
    let (scratch, elsewhere) = (common::scratch(), common::scratch());
    let kernel = common::kernel(&Folder::open(elsewhere.path()).unwrap());
    let mut family = Family::of_one(scratch.path());
    let write = |start, end, byte| Step::Touch(Touch::Write(Pages::new(start, end), byte));
    // A folder in RAM stands for a disk here: only a sealed memfd counts as RAM.
    for (what, steps, can_wait) in [
        ("the first layer leaves RAM", vec![write(0, 100, 1), Step::Snapshot], false),
        ("a later snapshot", vec![Step::ContinueRebase, write(0, 10, 2), Step::Snapshot], true),
        ("the next, over a rebase that waited", vec![write(0, 10, 3), Step::Snapshot], true),
        ("a mapped layer is dead", vec![Step::ContinueRebase, write(0, 10, 4), Step::Snapshot], false),
        ("a fork", vec![Step::ContinueRebase, write(20, 30, 5), Step::Fork, Step::Trim], false),
    ] {
        steps.iter().for_each(|step| family.take(0, step, &kernel));
        assert_eq!(family.vms[0].rebase.as_ref().map(Rebase::can_wait), Some(can_wait), "{what}");
    }
}

#[test]
fn a_rebase_of_over_512_mib_cannot_wait() {
    const LIMIT: u64 = (512 << 20) / PAGE_SIZE;
    let scratch = common::scratch();
    let folder = Folder::open(scratch.path()).unwrap();
    for (count, can_wait) in [(LIMIT, true), (LIMIT + 1, false)] {
        let zeros = Stack::zeros(2 * LIMIT);
        let layer = folder.draft(2 * LIMIT).unwrap().seal(count).unwrap();
        let change = Change { data: [Pages::new(0, count)].into_iter().collect(), ..Change::default() };
        let rebase = Memory::on_stack(zeros.clone()).unwrap().begin_rebase(zeros.with_layer(layer, &change));
        assert_eq!(rebase.unwrap().unwrap().can_wait(), can_wait);
    }
}

proptest! {
    #![proptest_config(common::seeded(60))]

    #[test]
    fn every_memory_and_snapshot_agrees_with_its_model(steps in prop::collection::vec((any::<usize>(), step()), 1..70)) {
        let (scratch, elsewhere) = (common::scratch(), common::scratch());
        let kernel = common::kernel(&Folder::open(elsewhere.path()).unwrap());
        let mut family = Family::of_one(scratch.path());

        for (index, (which, step)) in steps.iter().enumerate() {
            // Mostly the first few, so that stacks grow deep.
            family.take(if index % 3 == 0 { *which } else { which % 2 }, step, &kernel);
            for vm in &family.vms {
                prop_assert!(vm.memory.mapping().read(Pages::new(0, PAGES)) == *vm.guest.model.borrow(), "after step {}", index);
            }
        }
        for (folder, model) in &family.snapshots {
            let memory = Memory::on_stack(folder.load().unwrap().memory.unwrap().stack).unwrap();
            prop_assert!(memory.mapping().read(Pages::new(0, PAGES)) == *model);
        }

        family.vms.iter().map(|vm| &vm.folder).chain(family.snapshots.iter().map(|(folder, _)| folder)).for_each(|folder| remove(folder.path()));
        family.pool.collect().unwrap();
        prop_assert_eq!(stored_bytes(scratch.path()).unwrap(), 0);
    }
}
