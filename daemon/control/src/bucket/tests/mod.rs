//! Daemons that share a bucket in memory, with small saved VMs that no VMM reads.

mod leases;
mod outages;
mod snapshots;

use std::path::Path;
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::TryStreamExt;
use ramet_bucket::object_store::memory::InMemory;
use ramet_bucket::object_store::{ObjectMeta, ObjectStore};
use ramet_bucket::{Bucket, Key};
use ramet_protocol::api::{Code, SnapshotId, VmId, VmState};
use ramet_protocol::size::MIB;
use ramet_snapshot::{Folder, Outline, Stack};

use crate::Daemon;
use crate::config::Config;
use crate::database::{Settings, SnapshotRecord, VmRecord, tests as records};
use crate::error::Result;
use crate::home::Home;
use crate::listen::Access;
use crate::transfer::sample::{PAGES, on_top, seeded, store};

const URL: &str = "s3://bucket/fleet";
const KEY: Option<&str> = Some("0123456789abcdef0123456789abcdef");

struct Host {
    daemon: Arc<Daemon>,
    _home: tempfile::TempDir,
}

impl Host {
    /// `more` goes into its table `[bucket]`.
    fn configured(more: &str) -> Self {
        let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let config = Config::parse(&format!("[bucket]\nurl = {URL:?}\n{more}")).unwrap();
        let access = Access { url: "http://127.0.0.1:1".into(), api_key: "key".into() };
        let daemon = Daemon::open(Home::at(home.path()).unwrap(), access, false, config).unwrap();
        Self { daemon, _home: home }
    }

    fn on(objects: &Arc<InMemory>, key: Option<&str>, more: &str) -> Self {
        let (host, key) = (Self::configured(more), key.map(|key| Key::new(key).unwrap()));
        let buckets = &host.daemon.buckets;
        let bucket = Bucket::new(objects.clone(), URL.parse().unwrap(), key, buckets.counters.clone());
        assert!(buckets.own.set(bucket).is_ok());
        host
    }

    fn add_vm(&self) -> VmId {
        let (vm, database) = (records::vm("agent"), &self.daemon.database);
        let settings = Settings {
            cpus: 1,
            memory_bytes: 64 * MIB,
            disk_bytes: 64 * MIB,
            secrets: vec!["TOKEN".into()],
            ..vm.settings.clone()
        };
        let vm = VmRecord { state: VmState::Suspended, settings, ..vm };
        store(&self.daemon.home.place(&vm.folder).dir, memory("vm", 1));
        database.add_vms(from_ref(&vm)).and_then(|()| database.finish_vms(from_ref(&vm))).unwrap();
        vm.id
    }

    fn add_snapshot(&self, vm: &VmId, memory: Stack) -> SnapshotId {
        let id = SnapshotId::from_random(crate::random().unwrap());
        let record = SnapshotRecord::new(id.clone(), &self.vm(vm));
        store(&self.daemon.home.snapshot(&id), memory);
        self.daemon.database.begin_snapshot(&record).unwrap();
        self.daemon.database.finish_snapshot(&id).unwrap();
        id
    }

    fn vm(&self, id: &VmId) -> VmRecord {
        self.daemon.vm(id.as_str()).unwrap()
    }

    fn assert_nothing_stored(&self) {
        for directory in ["scratch", "snapshots", "vms"] {
            let entries = std::fs::read_dir(self.daemon.home.path().join(directory)).unwrap();
            assert_eq!(entries.count(), 0, "{directory}");
        }
    }
}

/// It does not compress.
fn memory(seed: &str, mebibytes: usize) -> Stack {
    on_top(Stack::zeros(PAGES), 7, &seeded(seed, mebibytes << 20))
}

/// Of a folder whose every byte has been checked.
fn fingerprint(path: &Path) -> String {
    let folder = Folder::open(path).unwrap();
    folder.verify().unwrap();
    Outline::of(&folder.load().unwrap()).unwrap().fingerprint().unwrap()
}

async fn all(objects: &InMemory) -> Vec<ObjectMeta> {
    objects.list(None).try_collect().await.unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, code: Code, words: &str) {
    let error = result.err().unwrap_or_else(|| panic!("it should fail with {words:?}"));
    assert!(error.code == code && error.message.contains(words), "{words}: {error:?}");
}
