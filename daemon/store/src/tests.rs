use std::slice::from_ref;

use ramet_base::random;
use ramet_protocol::api::{Code, Persistence, SnapshotId, VmState};

use crate::database::Database;
use crate::deleted::RecordKind;
use crate::page::Wanted;
use crate::records::{SnapshotRecord, VmRecord};
use crate::samples::{order_of_eviction, vm};

fn snapshot(name: &str) -> SnapshotRecord {
    let id = SnapshotId::from_random(random().unwrap());
    SnapshotRecord { name: Some(name.parse().unwrap()), ..SnapshotRecord::new(id, &vm("source")) }
}

fn open() -> (tempfile::TempDir, Database) {
    let directory = tempfile::tempdir().unwrap();
    let database = Database::open(directory.path()).unwrap();
    (directory, database)
}

#[tokio::test]
async fn a_vm_is_found_by_id_and_by_name_after_a_restart() {
    let (directory, database) = open();
    let mut vm = vm("a");
    database.add_vms(from_ref(&vm)).unwrap();
    vm.state = VmState::Suspended;
    database.finish_vms(from_ref(&vm)).unwrap();
    database.sync().await.unwrap();
    drop(database);

    let database = Database::open(directory.path()).unwrap();
    assert_eq!(database.vm("a").unwrap().as_ref(), Some(&vm));
    assert_eq!(database.vm(vm.id.as_str()).unwrap(), Some(vm));
    assert_eq!(database.vm("%").unwrap(), None);
    assert_eq!(database.vm_counts().unwrap().suspended_count, 1);
}

#[test]
fn the_file_that_is_synced_is_the_one_that_writes_go_to() {
    let (directory, database) = open();
    drop(database);
    let database = Database::open(directory.path()).unwrap();
    let length = || database.write_ahead_log.metadata().unwrap().len();
    let before = length();
    database.add_garbage("folder").unwrap();
    assert!(length() > before);
}

#[test]
fn a_statement_that_changes_many_pages_opens_no_temporary_file() {
    let (_directory, database) = open();
    let mut vm = vm("a");
    vm.settings.env.insert("SECRET".into(), "x".repeat(200_000));
    database.add_vms(from_ref(&vm)).unwrap();
    database.delete_vm(&vm, None).unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    let sqlites: Vec<_> = targets.filter(|target| target.to_string_lossy().contains("/etilqs_")).collect();
    assert!(sqlites.is_empty(), "{sqlites:?}");
}

#[test]
fn vms_are_added_all_or_none() {
    let (_directory, database) = open();
    database.add_vms(&[vm("taken")]).unwrap();
    let error = database.add_vms(&[vm("free"), vm("taken")]).unwrap_err();
    assert_eq!(error.code, Code::NameTaken);
    assert_eq!(database.running_vms().unwrap().len(), 1);
}

#[test]
fn a_deleted_vm_frees_its_name_and_leaves_its_folder_as_garbage() {
    let (_directory, database) = open();
    let first = vm("a");
    database.add_vms(from_ref(&first)).unwrap();
    database.delete_vm(&first, None).unwrap();
    assert_eq!(database.tombstone(RecordKind::Vm, "a").unwrap().unwrap().id, first.id.as_str());
    assert_eq!(database.tombstone(RecordKind::Snapshot, "a").unwrap(), None);
    assert_eq!(database.garbage().unwrap(), [first.folder]);
    database.add_vms(&[vm("a")]).unwrap();
}

#[test]
fn a_name_leads_to_the_last_vm_that_had_it_and_the_earlier_ones_are_not_read() {
    let (_directory, database) = open();
    let vms = [vm("a"), vm("a"), vm("b")];
    for vm in &vms {
        database.add_vms(from_ref(vm)).and_then(|()| database.delete_vm(vm, None)).unwrap();
    }
    let found = |target| database.tombstone(RecordKind::Vm, target).unwrap().unwrap().id;
    assert_eq!(found(vms[0].id.as_str()), vms[0].id.as_str());
    let spoil = "UPDATE deleted SET record = CAST(x'ff' AS TEXT) WHERE id = ?";
    database.write(|connection| Ok(connection.execute(spoil, [vms[0].id.as_str()])?)).unwrap();
    assert!(database.tombstone(RecordKind::Vm, vms[0].id.as_str()).is_err());
    assert_eq!(found("a"), vms[1].id.as_str());
}

#[test]
fn a_rollback_swaps_which_folder_is_garbage() {
    let (_directory, database) = open();
    let old = vm("a");
    database.add_vms(from_ref(&old)).unwrap();
    database.add_garbage("new").unwrap();
    database.move_vm(&VmRecord { folder: "new".into(), ..old.clone() }, &old.folder).unwrap();
    assert_eq!(database.vm("a").unwrap().unwrap().folder, "new");
    assert_eq!(database.garbage().unwrap(), [old.folder]);
}

#[test]
fn a_snapshot_is_listed_only_while_it_is_whole() {
    let (_directory, database) = open();
    let snapshot = snapshot("s");
    database.begin_snapshot(&snapshot).unwrap();
    assert_eq!(database.snapshot("s").unwrap(), None);
    database.finish_snapshot(&snapshot.id).unwrap();
    assert_eq!(database.snapshots(false, &Wanted::default()).unwrap().entries, from_ref(&snapshot));
    database.delete_snapshot(&snapshot, None).unwrap();
    assert_eq!(database.snapshots(false, &Wanted::default()).unwrap().entries, []);
    assert_eq!(database.partial_snapshots().unwrap(), [snapshot.id]);
}

#[test]
fn a_database_from_a_newer_release_is_refused() {
    let (directory, database) = open();
    database.lock().pragma_update(None, "user_version", 999).unwrap();
    drop(database);
    assert!(Database::open(directory.path()).err().unwrap().message.contains("newer Ramet"));
}

fn add_suspended(database: &Database, name: &str, change: impl FnOnce(&mut VmRecord)) -> VmRecord {
    let mut vm = VmRecord { state: VmState::Suspended, ..vm(name) };
    change(&mut vm);
    database.add_vms(from_ref(&vm)).unwrap();
    database.finish_vms(from_ref(&vm)).unwrap();
    vm
}

#[test]
fn pages_cover_a_filtered_list_once_while_it_changes() {
    let (_directory, database) = open();
    let add = |n: u32| {
        let labels = [("odd".to_owned(), (n % 2).to_string()), ("all".to_owned(), "'%".to_owned())];
        add_suspended(&database, &format!("n{n}"), |vm| vm.settings.labels = labels.into())
    };
    let vms: Vec<_> = (0..6).map(add).collect();
    let labels = vec![("odd".to_owned(), "1".to_owned()), ("all".to_owned(), "'%".to_owned())];
    let page = |after, state| {
        database.vms(state, &Wanted { after, limit: Some(2), labels: labels.clone() }).unwrap()
    };
    let first = page(0, None);
    assert_eq!(first.entries, [vms[1].clone(), vms[3].clone()]);
    assert_eq!(page(0, Some(VmState::Stopped)).entries, []);

    vms[2..].iter().for_each(|vm| database.delete_vm(vm, None).unwrap());
    let new = add(7);
    let second = page(first.next.unwrap(), Some(VmState::Suspended));
    assert_eq!((second.entries, second.next), (vec![new], None));
    assert_eq!(database.vm_counts().unwrap().total_count, 3);
}

#[test]
fn eviction_goes_by_layers_then_priority_then_age_and_spares_the_persistent_and_running() {
    let (_directory, database) = open();
    let sticky = |priority| Persistence::Sticky { priority: Some(priority) };
    let add = |name, persistence, used_at| {
        let set = |vm: &mut VmRecord| (vm.settings.life.persistence, vm.used_at) = (persistence, used_at);
        add_suspended(&database, name, set).id.to_string()
    };
    let add_snapshot = |name, is_layer| {
        let snapshot = SnapshotRecord { is_layer, ..snapshot(name) };
        database.begin_snapshot(&snapshot).and(database.finish_snapshot(&snapshot.id)).unwrap();
        snapshot.id.to_string()
    };
    add("kept", Persistence::Persistent {}, 0);
    add_suspended(&database, "running", |vm| vm.state = VmState::Running);
    let mut expected = vec![
        add("high", sticky(9), 0),
        add_snapshot("usual", false),
        add("new", sticky(1), 2),
        add("old", sticky(1), 1),
        add("passing", Persistence::Ephemeral { delete_event: None }, 9),
        add_snapshot("layer", true),
    ];
    expected.reverse();
    assert_eq!(order_of_eviction(&database), expected);
}

#[test]
fn a_vm_with_a_recipe_is_remembered_whole_until_it_exists_again() {
    let (_directory, database) = open();
    let vm = add_suspended(&database, "a", |vm| vm.recipe = Some("{}".into()));
    database.delete_vm(&vm, Some("now".into())).unwrap();
    database.add_vms(from_ref(&vm)).unwrap();
    database.abandon_vms(from_ref(&vm)).unwrap();
    let tombstone = database.tombstone(RecordKind::Vm, "a").unwrap().unwrap();
    assert_eq!(serde_json::from_str::<VmRecord>(&tombstone.record.unwrap()).unwrap(), vm);
    add_suspended(&database, "a", |again| *again = vm);
    assert_eq!(database.tombstone(RecordKind::Vm, "a").unwrap(), None);
}

#[test]
fn only_a_sleeping_vm_is_due_at_its_alarm() {
    let (_directory, database) = open();
    let due = add_suspended(&database, "a", |vm| vm.alarms.guest = Some(10));
    add_suspended(&database, "b", |vm| (vm.alarms.outside, vm.state) = (Some(10), VmState::Stopped));
    assert_eq!((database.due_vms(9).unwrap(), database.due_vms(10).unwrap()), (vec![], vec![due.id]));
}

#[test]
fn a_layer_that_was_taken_out_of_the_cache_is_abandoned_and_no_other_snapshot_is() {
    let (_directory, database) = open();
    let add = |name, cache_key: Option<&str>| {
        let is_layer = cache_key.is_some();
        let cache_key = cache_key.map(str::to_owned);
        let snapshot = SnapshotRecord { is_layer, cache_key, ..snapshot(name) };
        database.begin_snapshot(&snapshot).unwrap();
        database.finish_snapshot(&snapshot.id).unwrap();
        snapshot.id
    };
    let [taken, ..] = [add("taken", Some("a")), add("cached", Some("b")), add("plain", None)];
    assert!(database.take_cache_key(&taken).unwrap());
    database.abandon_taken_layers().unwrap();
    assert_eq!(database.partial_snapshots().unwrap(), [taken]);
}
