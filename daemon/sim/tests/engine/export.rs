//! Export and import, with a small snapshot that no VMM reads.

use std::fs;
use std::os::unix::fs::FileExt;

use futures_util::{StreamExt, TryStreamExt, stream};
use ramet_base::error::Result;
use ramet_engine::{Adopted, Naming};
use ramet_protocol::api::{ImportedSnapshot, Life, VmId};
use ramet_protocol::net::Backend;
use ramet_protocol::size::MIB;
use ramet_snapshot::{Folder, Manifest, PAGE_SIZE, Pages, Stack, cbor};
use ramet_store::{SnapshotRecord, VmRecord};
use ramet_transfer::file::Whole;
use ramet_transfer::sample::{PAGES, on_top, seeded, store};
use ramet_transfer::{Description, Outgoing, piece};
use serde_json::{Value, json};

use crate::host::Site;

const ID: &str = "snap-0123456789ab";

struct Host(crate::host::Host);

impl Host {
    fn new() -> Self {
        Self(Site::new("").passive_engine())
    }

    /// With a snapshot that has `memory`, and all that a stranger might want of a host.
    fn holding(memory: &[u8]) -> Self {
        let host = Self::new();
        let settings = json!({
            "cpus": 1, "memoryBytes": 64 * MIB, "diskBytes": 64 * MIB, "image": "default", "secrets": ["TOKEN"],
            "life": {"idleTimeoutSeconds": null, "persistence": {"type": "persistent"}},
            "env": {"A": "b"}, "labels": {"team": "x"},
            "policy": {"egress": {
                "base": "none", "allow": ["host.ramet.internal", "10.0.0.0/8", "*.a.test:443"], "deny": [":25"],
            }},
        });
        let vm = VmRecord::new(VmId::from_random([1; 6]), None, serde_json::from_value(settings).unwrap());
        let record = SnapshotRecord {
            name: Some("base".parse().unwrap()),
            cache_key: Some("key".into()),
            recipe: Some("{}".into()),
            ..SnapshotRecord::new(ID.parse().unwrap(), &vm)
        };
        store(&host.0.home.snapshot(&record.id), on_top(Stack::zeros(PAGES), 7, memory));
        host.0.database.begin_snapshot(&record).unwrap();
        host.0.database.finish_snapshot(&record.id).unwrap();
        host
    }

    fn folder(&self) -> Folder {
        Folder::open(&self.0.home.snapshot(&ID.parse().unwrap())).unwrap()
    }

    async fn try_export(&self) -> Result<Vec<u8>> {
        self.0.engine.export_snapshot(ID).await?.try_concat().await
    }

    async fn export(&self) -> Vec<u8> {
        self.try_export().await.unwrap()
    }

    /// Returns the result or the failure as the API shows it.
    async fn import_as(&self, naming: Naming, archive: &[u8]) -> Value {
        let file = stream::iter([Ok(archive.to_vec().into())]).boxed();
        match self.0.engine.import_snapshot(file, naming).await {
            Ok(Adopted { record, notices }) => {
                json!(ImportedSnapshot { snapshot: record.into_api(), notices })
            }
            Err(error) => json!({"code": error.code, "message": error.message}),
        }
    }

    async fn import(&self, archive: &[u8]) -> Value {
        self.import_as(Naming::Own, archive).await
    }

    /// Checks too that this host, which had nothing, still has.
    async fn refuses(&self, archive: &[u8], code: &str, words: &str) {
        let reply = self.import(archive).await;
        assert!(
            reply["code"] == code && reply["message"].as_str().unwrap().contains(words),
            "{words}: {reply}"
        );
        for directory in ["scratch", "snapshots", "pool"] {
            assert_eq!(fs::read_dir(self.0.home.path().join(directory)).unwrap().count(), 0, "{directory}");
        }
        let database = &self.0.database;
        assert!(database.snapshot(ID).unwrap().is_none() && database.partial_snapshots().unwrap().is_empty());
        assert_eq!(database.events(None, 0, 1, true).unwrap().events, []);
    }
}

enum Kind {
    Description = 1,
    Manifest = 2,
    Piece = 3,
    End = 4,
}

/// Writes frames as `docs/guides/export.md` gives them. It holds the checksum of the last.
struct Chain(blake3::Hash);

impl Chain {
    fn frame(&mut self, kind: Kind, parts: &[&[u8]]) -> Vec<u8> {
        let payload = parts.concat();
        let frame = [&[kind as u8][..], &(payload.len() as u32).to_le_bytes(), &payload].concat();
        self.0 = blake3::Hasher::new().update(self.0.as_bytes()).update(&frame).finalize();
        [&frame[..], self.0.as_bytes()].concat()
    }
}

/// What an archive is made of, to be changed and given right checksums again.
#[derive(Clone)]
struct Parts {
    description: Value,
    manifest: Manifest,
    pieces: Vec<(u32, Vec<u8>)>,
}

impl Parts {
    async fn new() -> Self {
        let host = Host::holding(b"memory");
        let record = host.0.database.require_snapshot(ID).unwrap();
        let content = Outgoing::load(host.folder().path()).unwrap();
        let description = Description::of(&record, &content);
        let mut pieces = Vec::new();
        for (layer, index) in content.layers.iter().zip(0..) {
            let keep = |piece| {
                pieces.push((index, piece));
                Ok(())
            };
            piece::pack(layer, keep).unwrap();
        }
        Self { description: json!(description), manifest: content.outline.manifest().clone(), pieces }
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut parts = self.clone();
        let mut archive = b"RAMET-EX\x01\0\0\0".to_vec();
        let mut chain = Chain(blake3::hash(&archive));
        change(&mut parts);
        let manifest = cbor::encode(&parts.manifest).unwrap();
        archive.extend(chain.frame(Kind::Description, &[parts.description.to_string().as_bytes()]));
        archive.extend(
            chain.frame(
                Kind::Manifest,
                &[b"RAMET-VM\x01\0\0\0", blake3::hash(&manifest).as_bytes(), &manifest],
            ),
        );
        for (layer, piece) in &parts.pieces {
            archive.extend(chain.frame(Kind::Piece, &[&layer.to_le_bytes(), piece]));
        }
        [archive, chain.frame(Kind::End, &[])].concat()
    }
}

/// It lists `pages`, and unpacks to `bytes`.
fn piece_of(pages: Pages, bytes: u64) -> Vec<u8> {
    let one_run = [1, pages.start, pages.count()].map(|word| (word as u32).to_le_bytes()).concat();
    [one_run, zstd::bulk::compress(&vec![1; bytes as usize], 1).unwrap()].concat()
}

#[tokio::test]
async fn an_import_has_every_byte_and_nothing_of_this_host() {
    // Over two pieces, which do not compress.
    let from = Host::holding(&seeded("memory", 9 << 20));
    let to = Host::new();
    let reply = to.import(&from.export().await).await;
    assert_eq!(
        (&reply["id"], &reply["name"], &reply["labels"]),
        (&json!(ID), &json!("base"), &json!({"team": "x"}))
    );
    let notices = reply["notices"].to_string();
    assert!(
        notices.contains("secrets TOKEN") && notices.contains("host.ramet.internal, 10.0.0.0/8"),
        "{notices}"
    );

    let old = from.folder().load().unwrap();
    let new = to.folder().load().unwrap();
    assert_eq!(new.layers().count(), 4);
    for (one, other) in old.layers().zip(new.layers()) {
        let bytes = |host: &Host, id| fs::read(host.folder().path().join(format!("{id}.layer"))).unwrap();
        assert!(one.id() != other.id() && bytes(&from, one.id()) == bytes(&to, other.id()));
    }
    assert!(to.folder().inspect().unwrap().stored_bytes < 16 * MIB, "the holes were filled");

    let record = to.0.database.require_snapshot(ID).unwrap();
    let egress = json!({"base": "none", "allow": ["*.a.test:443"], "deny": [":25"]});
    assert!(record.settings.secrets.is_empty() && record.recipe.is_none() && record.settings.env["A"] == "b");
    assert_eq!(
        record.settings.life,
        Life { idle_timeout_seconds: to.0.config.idle_timeout_seconds, ..Life::default() }
    );
    assert!(record.is_foreign() && to.0.database.snapshot_by_key("key").unwrap().is_none());
    let network = &new.machine.network;
    assert_eq!([json!(record.settings.policy.egress), json!(network.egress)], [egress.clone(), egress]);
    assert!(network.backend == Backend::Nat && network.dns.is_empty() && new.memory.unwrap().untrusted);
}

#[tokio::test]
async fn a_second_import_changes_nothing_and_a_taken_id_or_name_is_refused() {
    let from = Host::holding(b"memory");
    let to = Host::new();
    let parts = Parts::new().await;
    let archive = from.export().await;
    assert_eq!(to.import(&archive).await["id"], ID);
    for (host, archive) in [(&to, &archive), (&from, &archive), (&from, &to.export().await)] {
        assert!(host.import(archive).await["notices"][0].as_str().unwrap().contains("here already"));
    }
    assert_eq!(to.0.database.events(None, 0, 9, true).unwrap().events.len(), 1);
    assert_eq!(to.import(&archive[..archive.len() - 1]).await["code"], "DAMAGED");

    let reply = to.import(&Host::holding(b"other").export().await).await;
    assert!(reply["code"] == "NAME_TAKEN" && reply.to_string().contains("other content"), "{reply}");
    let namesake = parts.with(|parts| parts.description["id"] = json!("snap-ffffffffffff"));
    assert!(to.import(&namesake).await.to_string().contains("already named base"));
    assert_eq!(to.import_as(Naming::Given("second".parse().unwrap()), &namesake).await["name"], "second");
    to.folder().verify().unwrap();

    from.0.engine.delete_snapshot("base", false).await.unwrap();
    assert!(from.import(&archive).await.to_string().contains("--forget"));
    from.0.engine.delete_snapshot("base", true).await.unwrap();
    assert_eq!(from.import(&archive).await["id"], ID);
    assert_eq!([&from, &to].map(|host| fs::read_dir(host.0.home.scratch()).unwrap().count()), [0, 0]);
}

#[tokio::test]
#[ignore = "slow"]
async fn every_cut_and_every_changed_byte_is_refused_and_leaves_nothing() {
    refuses_damage_at_every(1).await;
}

#[tokio::test]
async fn cuts_and_changed_bytes_are_refused_and_leave_nothing() {
    refuses_damage_at_every(23).await;
}

async fn refuses_damage_at_every(step: usize) {
    let archive = Host::holding(b"memory").export().await;
    let host = Host::new();
    host.refuses(b"", "DAMAGED", "empty").await;
    for (at, random) in seeded("flips", archive.len()).into_iter().enumerate().step_by(step) {
        host.refuses(&archive[..at.max(1)], "DAMAGED", "cut short").await;
        let mut altered = archive.clone();
        altered[at] ^= random.max(1);
        host.refuses(&altered, "DAMAGED", "").await;
        for bad in [&archive[..at], &altered] {
            assert!(
                !Whole::new(bad)
                    .is_ok_and(|mut whole| std::io::copy(&mut whole, &mut std::io::sink()).is_ok())
            );
        }
    }
    host.refuses(&[&archive[..], b"\0"].concat(), "DAMAGED", "after its end").await;
    host.refuses(&[b"RAMET-EX\x02\0\0\0", &archive[12..]].concat(), "DAMAGED", "newer format 2").await;
    host.refuses(b"\x1f\x8b a gzip file", "DAMAGED", "not a Ramet archive").await;
    let mut passed = Vec::new();
    std::io::copy(&mut Whole::new(&archive[..]).unwrap(), &mut passed).unwrap();
    assert_eq!(host.import(&passed).await["id"], ID);
}

#[tokio::test]
async fn a_forged_archive_with_right_checksums_is_refused_by_its_cause() {
    type Forgery = fn(&mut Parts);
    fn disk(parts: &mut Parts) -> &mut ramet_snapshot::StackRecord {
        parts.manifest.disk.as_mut().unwrap()
    }
    let forgeries: &[(&str, Forgery)] = &[
        ("upgrade Ramet", |parts| parts.description["format"] = json!(2)),
        ("not the id", |parts| parts.description["id"] = json!("../vms")),
        ("no time", |parts| parts.description["createdAt"] = json!("\x1b[2J")),
        ("one line", |parts| parts.description["settings"]["image"] = json!("\x1b[2J")),
        ("not those of its manifest", |parts| parts.manifest.machine.cpus = 32),
        ("not those of its manifest", |parts| parts.description["settings"]["diskBytes"] = json!(MIB)),
        ("idle timeout", |parts| {
            parts.description["settings"]["life"]["idleTimeoutSeconds"] = json!(u64::MAX)
        }),
        ("of memory", |parts| parts.manifest.machine.memory_pages = u64::MAX),
        ("disk is over", |parts| disk(parts).pages = u64::MAX),
        ("larger than", |parts| parts.manifest.machine.kernel.length = u64::MAX),
        ("larger than", |parts| disk(parts).layers[0].pages = u64::MAX),
        ("no hash", |parts| parts.manifest.machine.kernel.hash = None),
        ("named twice", |parts| parts.manifest.machine.initrd = Some(parts.manifest.machine.kernel.clone())),
        ("running VM", |parts| parts.manifest.top = Some(parts.manifest.machine.kernel.id)),
        ("outside its layers", |parts| disk(parts).layers.truncate(1)),
        ("layer 4 of 4 is cut or altered", |parts| parts.pieces.truncate(3)),
        ("layer 4 of 4 is cut or altered", |parts| parts.pieces[3].1 = piece_of(Pages::one(7), PAGE_SIZE)),
        ("does not name", |parts| parts.pieces[3].0 = 4),
        ("list of pages", |parts| parts.pieces[3].1 = piece_of(Pages::one(PAGES), PAGE_SIZE)),
        ("does not unpack", |parts| parts.pieces[3].1 = piece_of(Pages::one(7), 1)),
        // Bombs: in one piece, openly and not, and in many.
        ("list of pages", |parts| parts.pieces[3].1 = piece_of(Pages::new(0, PAGES), 64 * MIB)),
        ("does not unpack", |parts| parts.pieces[3].1 = piece_of(Pages::one(7), 64 * MIB)),
        ("more than it says", |parts| parts.pieces = vec![(3, piece_of(Pages::new(0, 1024), 4 * MIB)); 999]),
    ];
    let parts = Parts::new().await;
    let host = Host::new();
    for (words, forge) in forgeries {
        host.refuses(&parts.with(forge), "DAMAGED", words).await;
    }
    host.refuses(
        &parts.with(|parts| parts.description["dataBytes"] = json!(u64::MAX)),
        "NO_SPACE",
        "disk space",
    )
    .await;
    assert_eq!(host.import(&parts.with(|_| ())).await["id"], ID);
}

#[tokio::test]
async fn the_export_of_a_damaged_snapshot_breaks_off() {
    let host = Host::holding(b"memory");
    let kernel = host.folder().manifest().unwrap().machine.kernel.id;
    let file = fs::File::options().write(true).open(host.folder().path().join(format!("{kernel}.layer")));
    file.unwrap().write_all_at(b"!", 5).unwrap();
    let error = host.try_export().await.unwrap_err();
    assert!(error.to_string().contains("altered"), "{error}");
}

#[tokio::test]
async fn an_import_evicts_nothing() {
    let archive = Host::holding(&seeded("memory", 9 << 20)).export().await;
    Host(Site::new("storageBudget = '8M'").passive_engine())
        .refuses(&archive, "NO_SPACE", "storage budget")
        .await;
}
