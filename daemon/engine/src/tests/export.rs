//! An import from a trusted source, which the interface offers only through a bucket.

use ramet_base::config::Config;
use ramet_protocol::api::SnapshotId;
use ramet_protocol::net::Backend;
use ramet_protocol::size::MIB;
use ramet_snapshot::{Folder, Stack};
use ramet_store::{SnapshotRecord, VmRecord, samples};
use ramet_transfer::{Description, Incoming, Outgoing, Trust, file, sample};
use serde_json::json;

use crate::storage::adopt::{Naming, adopt};
use crate::tests::open_core;

#[tokio::test]
async fn a_trusted_source_keeps_its_settings_but_no_device_of_its_host() {
    let settings = json!({
        "cpus": 1, "memoryBytes": 64 * MIB, "diskBytes": 64 * MIB, "image": "default", "secrets": ["TOKEN"],
        "life": {"idleTimeoutSeconds": null, "persistence": {"type": "persistent"}},
        "env": {"A": "b"}, "labels": {"team": "x"},
        "policy": {"egress": {
            "base": "none", "allow": ["host.ramet.internal", "10.0.0.0/8", "*.a.test:443"], "deny": [":25"],
        }},
    });
    let vm = VmRecord { settings: serde_json::from_value(settings).unwrap(), ..samples::vm("source") };
    let record = SnapshotRecord::new(SnapshotId::from_random([1; 6]), &vm);
    let source = tempfile::tempdir().unwrap();
    let folder = source.path().join("snapshot");
    sample::store(&folder, sample::on_top(Stack::zeros(sample::PAGES), 7, b"memory"));
    let content = Outgoing::load(&folder).unwrap();
    let mut archive = Vec::new();
    let append = |frame| {
        archive.extend(frame);
        Ok(())
    };
    file::write(&Description::of(&record, &content), &content, append).unwrap();

    let home = tempfile::tempdir().unwrap();
    let core = open_core(&home, Config::default());
    let mut reader = file::Reader::open(&archive[..]).unwrap();
    let (description, outline) = reader.head().unwrap();
    let Description { settings, data_bytes, .. } = &description;
    let incoming = Incoming::begin(&core.home, &outline, settings, *data_bytes, Trust::Trusted).unwrap();
    let adopted = adopt(&core, &description, reader.layers(incoming).unwrap(), &Naming::Own).await.unwrap();
    assert!(adopted.notices.is_empty() && adopted.record.settings == *settings);
    let capture = Folder::open(&core.home.snapshot(&record.id)).unwrap().load().unwrap();
    assert!(capture.machine.network.backend == Backend::Nat && !capture.memory.unwrap().untrusted);
}
