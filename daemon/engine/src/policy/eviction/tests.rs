//! Eviction on folders that hold only made-up layers.

use std::fs;
use std::slice::from_ref;

use ramet_base::config::{Config, StorageLimit};
use ramet_protocol::api::{ExitReason, LastExit, Persistence, SnapshotId};
use ramet_protocol::size::{MIB, Size};
use ramet_store::{SnapshotRecord, SuspendCause, VmRecord, samples};

use super::*;
use crate::tests::open_core;

struct Store {
    core: Arc<Core>,
    _home: tempfile::TempDir,
}

impl Store {
    /// The budget is in MiB, beside the five that the database takes.
    fn new(budget: Option<u64>) -> Self {
        let home = tempfile::tempdir().unwrap();

        let storage_budget = budget.map(|mebibytes| StorageLimit::Bytes(Size((mebibytes + 5) * MIB)));
        let config = Config { storage_budget, ..Config::default() };
        Self { core: open_core(&home, config), _home: home }
    }

    /// A VM that has been suspended for ages, with a layer of its own.
    fn add(&self, name: &str, priority: u8, mebibytes: u64, adapt: impl FnOnce(&mut VmRecord)) -> VmRecord {
        let mut vm = VmRecord { state: VmState::Suspended, used_at: 1, ..samples::vm(name) };
        vm.settings.life.persistence = Persistence::Sticky { priority: Some(priority) };
        adapt(&mut vm);
        let database = &self.core.database;
        database.add_vms(from_ref(&vm)).and_then(|()| database.finish_vms(from_ref(&vm))).unwrap();
        let folder = self.core.home.vm_paths(&vm.folder).dir;
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("own.layer"), vec![1; (mebibytes * MIB) as usize]).unwrap();
        vm
    }

    fn share_layer(&self, from: &VmRecord, to: &VmRecord) {
        let folder = |vm: &VmRecord| self.core.home.vm_paths(&vm.folder).dir;
        fs::hard_link(folder(from).join("own.layer"), folder(to).join("shared.layer")).unwrap();
    }

    async fn left(&self) -> Vec<String> {
        evict_until_within(&self.core).await.unwrap();
        let vms = self.core.database.vms(None, &Wanted::default()).unwrap().entries;
        vms.iter().map(|vm| vm.label().to_owned()).collect()
    }
}

#[tokio::test]
async fn with_no_budget_nothing_of_a_users_is_chosen_however_much_is_lacking() {
    let store = Store::new(None);
    store.add("a", 0, 1, |_| ());
    store.add("bb", 0, 1, |vm| vm.settings.life.persistence = Persistence::Ephemeral { delete_event: None });
    assert_eq!(choose(&store.core, 1, &[]).await.unwrap(), []);
}

#[tokio::test]
async fn the_lowest_priority_goes_first_and_no_more_than_must() {
    let store = Store::new(Some(20));
    for (name, priority) in [("a", 9), ("bb", 1), ("ccc", 5), ("dddd", 3)] {
        store.add(name, priority, 8, |_| ());
    }
    assert_eq!(store.left().await, ["a", "ccc"]);
}

#[tokio::test]
async fn nothing_goes_if_the_budget_would_still_be_passed() {
    let store = Store::new(Some(10));
    store.add("a", 0, 4, |_| ());
    store.add("hog", 0, 12, |vm| vm.state = VmState::Running);
    assert_eq!(store.left().await, ["a", "hog"]);
}

#[tokio::test]
async fn what_would_free_nothing_stays_and_sharers_go_together() {
    let store = Store::new(Some(10));
    let kept = store.add("a", 0, 4, |vm| vm.settings.life.persistence = Persistence::Persistent {});
    store.share_layer(&kept, &store.add("bb", 0, 0, |_| ()));
    store.share_layer(&store.add("ccc", 1, 8, |_| ()), &store.add("dddd", 2, 0, |_| ()));
    assert_eq!(store.left().await, ["a", "bb"]);
}

#[tokio::test]
async fn what_was_just_acknowledged_or_was_put_aside_by_ramet_stays() {
    let store = Store::new(Some(12));
    let because = |cause: SuspendCause| {
        Some(LastExit { reason: ExitReason::Suspended, message: Some(cause.as_str().into()) })
    };
    store.add("a", 0, 2, |vm| vm.used_at = unix_millis());
    store.add("bb", 0, 2, |vm| vm.last_exit = because(SuspendCause::MemoryShort));
    store.add("ccc", 0, 2, |vm| vm.last_exit = because(SuspendCause::Shutdown));
    store.add("dddd", 0, 2, |vm| (vm.state, vm.interrupted) = (VmState::Stopped, true));
    store.add("ffffff", 0, 2, |vm| (vm.state, vm.alarms.at_once) = (VmState::Suspended, true));
    let idle = store.add("eeeee", 9, 4, |vm| vm.last_exit = because(SuspendCause::Idle));

    let database = &store.core.database;
    let mut snapshot = SnapshotRecord::new(SnapshotId::from_random([1; 6]), &idle);
    snapshot.settings.life.persistence = Persistence::Sticky { priority: Some(0) };
    database.begin_snapshot(&snapshot).and_then(|()| database.finish_snapshot(&snapshot.id)).unwrap();
    let folder = store.core.home.snapshot(&snapshot.id);
    fs::create_dir(&folder)
        .and_then(|()| fs::write(folder.join("own.layer"), vec![1; MIB as usize]))
        .unwrap();

    assert_eq!(store.left().await, ["a", "bb", "ccc", "dddd", "ffffff"]);
    assert!(database.snapshot(snapshot.id.as_str()).unwrap().is_some());
}
