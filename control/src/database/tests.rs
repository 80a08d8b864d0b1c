use std::slice::from_ref;

use ramet_protocol::api::{SnapshotId, VmState};

use super::*;

pub fn vm(name: &str) -> VmRecord {
    let env = [("A".to_owned(), "b 'c'".to_owned())].into();
    let settings = Settings {
        cpus: 2,
        memory_bytes: 1 << 29,
        disk_bytes: 1 << 33,
        image: "default".into(),
        env,
        policy: Policy::default(),
    };
    VmRecord::new(Some(name.parse().unwrap()), settings).unwrap()
}

pub fn snapshot(name: &str) -> SnapshotRecord {
    let source = vm("source");
    SnapshotRecord {
        id: SnapshotId::from_random(crate::random().unwrap()),
        name: Some(name.parse().unwrap()),
        source_vm_id: source.id,
        has_memory: true,
        settings: source.settings,
        created_at: now(),
    }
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
    database.add_vms(from_ref(&vm), "boot").unwrap();
    vm.state = VmState::Suspended;
    database.save_vms(from_ref(&vm)).unwrap();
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
    database.add_scrap("folder").unwrap();
    assert!(length() > before);
}

#[test]
fn vms_are_added_all_or_none() {
    let (_directory, database) = open();
    database.add_vms(&[vm("taken")], "boot").unwrap();
    let error = database.add_vms(&[vm("free"), vm("taken")], "boot").unwrap_err();
    assert_eq!(error.code, Code::NameTaken);
    assert_eq!(database.vms().unwrap().len(), 1);
}

#[test]
fn a_deleted_vm_frees_its_name_and_leaves_its_folder_as_scrap() {
    let (_directory, database) = open();
    let first = vm("a");
    database.add_vms(from_ref(&first), "boot").unwrap();
    database.delete_vm(&first).unwrap();
    assert_eq!(database.deleted_vm("a").unwrap(), Some(first.id));
    assert_eq!(database.deleted_snapshot("a").unwrap(), None);
    assert_eq!(database.scrap().unwrap(), [first.folder]);
    database.add_vms(&[vm("a")], "boot").unwrap();
}

#[test]
fn a_rollback_swaps_which_folder_is_scrap() {
    let (_directory, database) = open();
    let old = vm("a");
    database.add_vms(from_ref(&old), "boot").unwrap();
    database.add_scrap("new").unwrap();
    database.move_vm(&VmRecord { folder: "new".into(), ..old.clone() }, &old.folder).unwrap();
    assert_eq!(database.vm("a").unwrap().unwrap().folder, "new");
    assert_eq!(database.scrap().unwrap(), [old.folder]);
}

#[test]
fn a_snapshot_is_listed_only_while_it_is_whole() {
    let (_directory, database) = open();
    let snapshot = snapshot("s");
    database.begin_snapshot(&snapshot).unwrap();
    assert_eq!(database.snapshot("s").unwrap(), None);
    database.finish_snapshot(&snapshot.id).unwrap();
    assert_eq!(database.snapshots().unwrap(), from_ref(&snapshot));
    database.delete_snapshot(&snapshot).unwrap();
    assert_eq!(database.snapshots().unwrap(), []);
    assert_eq!(database.partial_snapshots().unwrap(), [snapshot.id]);
}

#[test]
fn a_database_from_a_newer_release_is_refused() {
    let (directory, database) = open();
    locked(&database.connection).pragma_update(None, "user_version", 999).unwrap();
    drop(database);
    assert!(Database::open(directory.path()).err().unwrap().message.contains("newer Ramet"));
}
