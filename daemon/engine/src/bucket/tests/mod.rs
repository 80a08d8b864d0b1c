//! Daemons that share a bucket in memory, with small saved VMs that no VMM reads.

mod leases;
mod outages;
mod snapshots;

use std::path::Path;
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::TryStreamExt;
use ramet_base::config::Config;
use ramet_base::error::Result;
use ramet_base::random;
use ramet_bucket::Key;
use ramet_bucket::object_store::memory::InMemory;
use ramet_bucket::object_store::{ObjectMeta, ObjectStore};
use ramet_protocol::api::{Code, SnapshotId, VmId, VmState};
use ramet_protocol::size::MIB;
use ramet_sim::Simulator;
use ramet_snapshot::{Folder, Outline, Stack};
use ramet_store::{Settings, SnapshotRecord, VmRecord, samples};
use ramet_transfer::sample::{PAGES, on_top, seeded, store};

use crate::interface::Engine;
use crate::state::Core;
use crate::tests::open_engine;

const URL: &str = "s3://bucket/fleet";
const KEY: Option<&str> = Some("0123456789abcdef0123456789abcdef");

struct Host {
    engine: Engine,
    core: Arc<Core>,
    _home: tempfile::TempDir,
}

impl Host {
    /// `more` goes into its table `[bucket]`.
    fn configured(more: &str) -> Self {
        let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let config = Config::parse(&format!("[bucket]\nurl = {URL:?}\n{more}")).unwrap();

        let engine = open_engine(&home, config, Simulator::default());
        Self { core: engine.core().clone(), engine, _home: home }
    }

    fn on(objects: &Arc<InMemory>, key: Option<&str>, more: &str) -> Self {
        let host = Self::configured(more);
        host.core.buckets.use_store(objects.clone(), key.map(|key| Key::new(key).unwrap()));
        host
    }

    fn add_vm(&self) -> VmId {
        let vm = samples::vm("agent");
        let database = &self.core.database;
        let settings = Settings {
            cpus: 1,
            memory_bytes: 64 * MIB,
            disk_bytes: 64 * MIB,
            secrets: vec!["TOKEN".into()],
            ..vm.settings.clone()
        };
        let vm = VmRecord { state: VmState::Suspended, settings, ..vm };
        store(&self.core.home.vm_paths(&vm.folder).dir, memory("vm", 1));
        database.add_vms(from_ref(&vm)).and_then(|()| database.finish_vms(from_ref(&vm))).unwrap();
        vm.id
    }

    fn add_snapshot(&self, vm: &VmId, memory: Stack) -> SnapshotId {
        let id = SnapshotId::from_random(random().unwrap());
        let record = SnapshotRecord::new(id.clone(), &self.vm(vm));
        store(&self.core.home.snapshot(&id), memory);
        self.core.database.begin_snapshot(&record).unwrap();
        self.core.database.finish_snapshot(&id).unwrap();
        id
    }

    fn vm(&self, id: &VmId) -> VmRecord {
        self.core.database.require_vm(id.as_str()).unwrap()
    }

    fn assert_nothing_stored(&self) {
        for directory in ["scratch", "snapshots", "vms"] {
            let entries = std::fs::read_dir(self.core.home.path().join(directory)).unwrap();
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
