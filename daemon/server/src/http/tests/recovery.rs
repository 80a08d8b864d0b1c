//! A database that is damaged or lost, and the folders that it leaves without a record.

use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use ramet_snapshot::Stack;

use super::*;
use ramet_store::Database;
use ramet_store::images::ImageRecord;
use ramet_transfer::sample::{PAGES, store};

impl Api {
    /// Leaves it pending, with a folder that could be resumed.
    fn begin_vm(&self, name: &str) -> VmRecord {
        let vm = VmRecord { state: VmState::Suspended, ..samples::vm(name) };
        self.daemon.database.add_vms(from_ref(&vm)).unwrap();
        store(&self.daemon.home.vm_paths(&vm.folder).dir, Stack::zeros(PAGES));
        vm
    }

    async fn add_saved_vm(&self, name: &str) -> VmRecord {
        let vm = self.begin_vm(name);
        self.daemon.database.finish_vms(from_ref(&vm)).unwrap();
        self.daemon.database.sync().await.unwrap();
        vm
    }

    async fn add_snapshot(&self, name: &str) -> SnapshotRecord {
        let database = &self.daemon.database;
        let mut snapshot = sample_snapshot(name);
        (snapshot.settings.cpus, snapshot.settings.memory_bytes) = (1, 64 << 20);
        database.begin_snapshot(&snapshot).unwrap();
        store(&self.daemon.home.snapshot(&snapshot.id), Stack::zeros(PAGES));
        database.finish_snapshot(&snapshot.id).unwrap();
        database.sync().await.unwrap();
        snapshot
    }

    fn secret(&self, name: &str) -> Option<String> {
        let values = self.daemon.database.secret_values(&[name.into()]).unwrap();
        values.into_values().next()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// The data directory as a kill of the daemon would leave it.
    fn killed(&self) -> tempfile::TempDir {
        let copy = tempfile::tempdir().unwrap();
        let copied =
            std::process::Command::new("cp").arg("-aT").args([self.home.path(), copy.path()]).status();
        assert!(copied.unwrap().success());
        copy
    }

    /// Checks that no daemon starts, however often it is tried, and then starts one with `--repair`.
    async fn repaired(home: tempfile::TempDir, cause: &str) -> Self {
        let files = || ["ramet.db", "ramet.db-wal"].map(|name| fs::read(home.path().join(name)).ok());
        let before = files();
        for _ in 0..2 {
            let message = Database::open(home.path()).err().expect(cause).message;
            assert!(message.contains(cause) && message.contains("ramet recover"), "{cause}: {message}");
        }
        assert!(files() == before, "a refusal changed the files");
        ramet_store::repair(home.path()).unwrap();
        Self::recovered(home).await
    }

    async fn recovered(home: tempfile::TempDir) -> Self {
        let api = Self::at(home);
        api.daemon.engine.recover().await.unwrap().await.unwrap();
        api
    }

    async fn unrecorded(&self) -> Vec<Value> {
        self.call("GET", "/v1/status", "").await.1["unrecorded"].as_array().unwrap().clone()
    }

    async fn recover(&self, request: Value) -> Value {
        let (status, reply) = self.call("POST", "/v1/recover", &request.to_string()).await;
        assert_eq!(status, 200, "{reply}");
        reply
    }
}

fn flip(path: &Path, offset: u64) {
    let file = fs::File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

fn cut(path: &Path, length: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

#[tokio::test]
async fn a_clean_shutdown_leaves_all_in_the_one_file() {
    let api = Api::new();
    let vm = api.add_saved_vm("a").await;
    api.daemon.database.close().unwrap();
    assert_eq!(api.path("ramet.db-wal").metadata().unwrap().len(), 0);
    let home = api.killed();
    fs::remove_file(home.path().join("ramet.db-wal")).unwrap();
    assert_eq!(Api::at(home).daemon.engine.vm_record("a").unwrap(), vm);
}

#[tokio::test]
async fn each_kind_of_damage_is_refused_and_then_all_comes_back_from_the_folders() {
    type Damage = fn(&Path, &Path);
    let api = Api::new();
    let vm = api.add_saved_vm("a").await;
    let snapshot = api.add_snapshot("b").await;
    let digits = "1".repeat(64);
    let image = ImageRecord { name: "c:1".into(), id: format!("sha256:{digits}"), ..ImageRecord::default() };
    fs::write(api.path("images").join(digits), "").unwrap();
    api.daemon.database.put_images(from_ref(&image)).unwrap();
    api.daemon.database.sync().await.unwrap();
    let after_a_kill: [(&str, Damage); 5] = [
        ("lacks changes", |_, log| flip(log, 5000)),
        ("lacks changes", |_, log| flip(log, log.metadata().unwrap().len() - 1)),
        ("lacks changes", |_, log| cut(log, 0)),
        ("lacks changes", |_, log| fs::remove_file(log).unwrap()),
        ("is empty", |file, _| cut(file, 0)),
    ];
    let after_a_shutdown: [(&str, Damage); 6] = [
        ("has changed", |file, _| flip(file, file.metadata().unwrap().len() / 2 + 1000)),
        ("has changed", |file, _| cut(file, 8192)),
        ("is empty", |file, _| cut(file, 0)),
        ("is missing", |file, _| fs::remove_file(file).unwrap()),
        ("SQLite says", |file, log| {
            fs::remove_file(log).unwrap();
            flip(file, 4096);
        }),
        ("is missing", |file, log| {
            for path in [file, log, &file.with_file_name("database.mark")] {
                fs::remove_file(path).unwrap();
            }
        }),
    ];
    let mut cases = Vec::from(after_a_kill.map(|case| (case, api.killed())));
    api.daemon.database.close().unwrap();
    cases.extend(after_a_shutdown.map(|case| (case, api.killed())));

    for ((cause, damage), home) in cases {
        damage(&home.path().join("ramet.db"), &home.path().join("ramet.db-wal"));
        let api = Api::repaired(home, cause).await;
        let names: Vec<_> = api.unrecorded().await.iter().map(|folder| folder["name"].clone()).collect();
        assert_eq!(names, ["a", "b"], "{cause}");
        assert_eq!(api.recover(json!({})).await["unrecorded"], json!([]));
        assert_eq!(VmRecord { used_at: vm.used_at, ..api.daemon.engine.vm_record("a").unwrap() }, vm);
        assert_eq!(api.daemon.engine.snapshot_record("b").unwrap(), snapshot);
        assert_eq!(api.daemon.database.images().unwrap(), from_ref(&image));
        assert!(api.unrecorded().await.is_empty());
    }
}

#[tokio::test]
async fn pending_vms_are_finished_if_all_have_whole_folders_and_none_still_runs() {
    let api = Api::new();
    let paths = |vm: &VmRecord| api.daemon.home.vm_paths(&vm.folder);
    let batch = |names: [&str; 2]| {
        let from = Some(sample_snapshot("from").id);
        let vms = names.map(|name| VmRecord { snapshot_id: from.clone(), ..samples::vm(name) });
        api.daemon.database.add_batch(&vms).unwrap();
        vms.iter().for_each(|vm| store(&paths(vm).dir, Stack::zeros(PAGES)));
        vms
    };
    let whole = batch(["a", "b"]);
    let cut_short = batch(["c", "d"]);
    let running = batch(["e", "f"]);
    cut(&paths(&cut_short[1]).dir.join("manifest"), 10);
    let process = UnixListener::bind(paths(&running[0]).socket).unwrap();
    api.begin_vm("never-ready");

    let recovery = api.daemon.engine.recover().await.unwrap();
    drop(process);
    recovery.await.unwrap();
    let kept = api.daemon.database.vms(None, &Default::default()).unwrap().entries;
    let summary = |vm: &VmRecord| (vm.id.clone(), vm.snapshot_id.clone());
    assert_eq!(kept.iter().map(summary).collect::<Vec<_>>(), whole.each_ref().map(summary));
    assert_eq!((api.entries("vms"), api.daemon.database.pending_vms().unwrap()), (2, vec![]));
    let (_, history) = api.call("GET", "/v1/vms/a/history", "").await;
    assert!(history.to_string().contains("\"created\""), "{history}");
}

#[tokio::test]
async fn a_log_that_goes_back_to_unfinished_work_costs_no_folder_and_revives_no_deleted_vm() {
    let api = Api::new();
    let database = &api.daemon.database;
    let deleted = api.add_saved_vm("deleted").await;
    let rolled_back = api.add_saved_vm("rolled-back").await;
    let moved = VmRecord { folder: format!("{}.1", rolled_back.id), ..rolled_back.clone() };
    let created = api.begin_vm("created");
    database.store_secret("KEPT", "value").await.unwrap();
    database.add_garbage(&moved.folder).unwrap();
    store(&api.daemon.home.vm_paths(&moved.folder).dir, Stack::zeros(PAGES));
    database.sync().await.unwrap();
    let earlier = api.path("ramet.db-wal").metadata().unwrap().len();

    // The daemon dies before it has removed the two old folders.
    database.finish_vms(from_ref(&created)).unwrap();
    database.move_vm(&moved, &rolled_back.folder).unwrap();
    database.delete_vm(&deleted, None).unwrap();
    database.sync().await.unwrap();
    let [home, unmarked] = [api.killed(), api.killed()];
    for home in [&home, &unmarked] {
        flip(&home.path().join("ramet.db-wal"), earlier + 100);
    }

    let api = Api::repaired(home, "lacks changes").await;
    let left = api.recover(json!({})).await["unrecorded"].take();
    assert_eq!(left.as_array().unwrap().len(), 2, "{left}");
    assert_eq!((api.daemon.engine.vm_record("created").unwrap().id, api.entries("vms")), (created.id, 4));
    assert_eq!(api.daemon.engine.vm_record("rolled-back").unwrap().folder, moved.folder);
    assert!(api.daemon.engine.vm_record(deleted.id.as_str()).is_err());
    assert_eq!(api.secret("KEPT").unwrap(), "value");

    // Each goes or comes back only when it is named.
    api.refuses("POST", "/v1/recover", r#"{"discard": true}"#, "BAD_REQUEST", "name the folders").await;
    let live = json!({"folders": [moved.folder], "discard": true}).to_string();
    api.refuses("POST", "/v1/recover", &live, "NOT_FOUND", "without a record").await;
    api.recover(json!({"folders": [rolled_back.folder], "discard": true})).await;
    assert_eq!(api.recover(json!({"folders": [deleted.folder]})).await["unrecorded"], json!([]));
    assert_eq!(
        (api.daemon.engine.vm_record(deleted.id.as_str()).unwrap().state, api.entries("vms")),
        (VmState::Suspended, 3)
    );

    // The last release kept no mark, so its log cannot be told from a sound one.
    fs::remove_file(unmarked.path().join("database.mark")).unwrap();
    let api = Api::recovered(unmarked).await;
    assert_eq!((api.unrecorded().await.len(), api.entries("vms")), (2, 4));
}

#[tokio::test]
async fn a_folder_with_no_record_keeps_its_sockets_and_takes_nothing_of_another_vm() {
    let api = Api::new();
    let other = Api::new();
    let namesake = other.add_saved_vm("a").await;
    let snapshot = other.add_snapshot("b").await;
    let archive = {
        let request = Request::get("/v1/vms/snapshots/b/export").body(Body::empty()).unwrap();
        to_bytes(other.daemon.api().oneshot(request).await.unwrap().into_body(), usize::MAX).await
    };
    let own = api.add_saved_vm("a").await;
    let paths = api.daemon.home.vm_paths(&namesake.folder);
    fs::rename(other.daemon.home.vm_paths(&namesake.folder).dir, &paths.dir).unwrap();
    fs::rename(other.daemon.home.snapshot(&snapshot.id), api.daemon.home.snapshot(&snapshot.id)).unwrap();
    flip(&api.daemon.home.snapshot(&snapshot.id).join("record"), 40);
    fs::create_dir(api.path("vms/vm-000000000000")).unwrap();
    drop(UnixListener::bind(&paths.socket).unwrap());

    api.daemon.engine.recover().await.unwrap().await.unwrap();
    assert!(paths.socket.exists());
    assert_ne!(api.daemon.engine.folder_for_new_vm(namesake.clone()).await, namesake.folder);
    let import = Request::post("/v1/snapshots/import").body(Body::from(archive.unwrap())).unwrap();
    let refusal = answer(api.daemon.api(), import).await.1;
    assert!(refusal["message"].as_str().unwrap().contains("ramet recover"), "{refusal}");

    let reply = api.recover(json!({})).await;
    assert_eq!(reply["unrecorded"][0]["folder"], "vm-000000000000", "it has no manifest");
    assert!(reply["recovered"][0]["notices"].to_string().contains("dropped its name"), "{reply}");
    assert_eq!(api.daemon.engine.vm_record("a").unwrap(), own);
    assert_eq!(api.daemon.engine.vm_record(namesake.id.as_str()).unwrap().settings, namesake.settings);
    let bare = api.daemon.engine.snapshot_record(snapshot.id.as_str()).unwrap();
    assert_eq!((bare.name, bare.settings.memory_bytes, bare.has_memory), (None, 64 << 20, true));
}

#[tokio::test]
async fn a_recovered_vm_has_its_latest_settings_and_its_lease() {
    let api = Api::new();
    let database = &api.daemon.database;
    let mut vm = api.add_saved_vm("a").await;
    vm.settings.labels.insert("team".into(), "x".into());
    database.save_vm(&vm).unwrap();
    database.bar_lease(&vm.id, "s3://bucket", 7).unwrap();
    database.sync().await.unwrap();
    let home = api.killed();
    let holder = database.holder_id().unwrap();
    let lease = database.lease(&vm.id).unwrap();
    fs::remove_file(home.path().join("ramet.db")).unwrap();

    let api = Api::repaired(home, "is missing").await;
    api.recover(json!({})).await;
    let database = &api.daemon.database;
    assert_eq!(api.daemon.engine.vm_record("a").unwrap().settings, vm.settings);
    assert_eq!((database.holder_id().unwrap(), database.lease(&vm.id).unwrap()), (holder, lease));
}

#[tokio::test]
async fn a_repair_that_was_interrupted_is_finished_and_keeps_the_secrets_of_an_older_database() {
    for step in ["damaged-moving", "damaged-reading"] {
        let api = Api::new();
        api.daemon.database.store_secret("KEY", "value").await.unwrap();
        api.daemon.database.lock().execute_batch("DROP TABLE former_secrets").unwrap();
        api.daemon.database.close().unwrap();
        let home = api.killed();
        fs::create_dir(home.path().join(step)).unwrap();
        let moved = if step == "damaged-moving" { 1 } else { 3 };
        for name in &["ramet.db", "ramet.db-wal", "database.mark"][..moved] {
            fs::rename(home.path().join(name), home.path().join(step).join(name)).unwrap();
        }
        let api = Api::repaired(home, "was interrupted").await;
        assert_eq!(api.secret("KEY").as_deref(), Some("value"), "{step}");
    }
}

#[tokio::test]
async fn a_database_that_was_edited_with_sqlite_is_accepted() {
    let api = Api::new();
    api.add_saved_vm("a").await;
    api.daemon.database.close().unwrap();
    let home = api.killed();
    let edit = rusqlite::Connection::open(home.path().join("ramet.db")).unwrap();
    edit.execute("UPDATE vms SET name = 'b'", []).unwrap();
    drop(edit);
    assert!(Api::at(home).daemon.engine.vm_record("b").is_ok());
}
