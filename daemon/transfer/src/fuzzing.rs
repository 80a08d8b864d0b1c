//! The fuzz target `export`: an export file, as it is or with right checksums put on forged frames.

use std::io::{self, Read};
use std::path::Path;

use ramet_base::error::Result;
use ramet_base::home::Home;
use ramet_fuzz_kit::{Target, join, scratch, split};
use ramet_protocol::api::{SnapshotId, VmId};
use ramet_protocol::net::Backend;
use ramet_protocol::size::MIB;
use ramet_snapshot::Stack;
use ramet_store::{SnapshotRecord, VmRecord};
use serde_json::json;

use crate::clean::Trust;
use crate::description::Description;
use crate::file::{self, Chain, Kind, Reader, Whole};
use crate::incoming::{Checked, Incoming};
use crate::outgoing::Outgoing;
use crate::piece;
use crate::sample::{PAGES, on_top, store};

pub const TARGET: Target = Target { name: "export", run, seeds };

/// A manifest's magic and version, which its checksum follows.
const MANIFEST_START: &[u8] = b"RAMET-VM\x01\0\0\0";

/// One part is a whole file. More are a description, a manifest's CBOR and the bodies of pieces.
fn run(input: &[u8]) -> bool {
    let archive = match &split(input)[..] {
        [description, manifest, pieces @ ..] => with_checksums(description, manifest, pieces),
        _ => input.to_vec(),
    };
    let mut passed = Vec::new();
    let is_whole = Whole::new(&archive[..]).is_ok_and(|mut whole| whole.read_to_end(&mut passed).is_ok());
    assert!(archive.starts_with(&passed) && (!is_whole || passed == archive), "it was changed on its way");

    let root = scratch();
    let home = Home::at(root.path()).unwrap();
    std::fs::create_dir(home.scratch()).unwrap();
    let is_accepted = match import(&home, &archive) {
        Ok((description, checked)) => {
            assert!(is_whole, "it was imported, but would not be passed on");
            check(&home, description, checked);
            true
        }
        Err(_) => false,
    };
    assert_eq!(std::fs::read_dir(home.scratch()).unwrap().count(), 0, "it left files behind");
    is_accepted
}

fn with_checksums(description: &[u8], manifest: &[u8], pieces: &[&[u8]]) -> Vec<u8> {
    let (mut chain, mut archive) = Chain::start();
    archive.extend(chain.frame(Kind::Description, &[description]));
    archive
        .extend(chain.frame(Kind::Manifest, &[MANIFEST_START, blake3::hash(manifest).as_bytes(), manifest]));
    for piece in pieces {
        archive.extend(chain.frame(Kind::Piece, &[piece]));
    }
    [archive, chain.frame(Kind::End, &[])].concat()
}

fn import(home: &Home, archive: &[u8]) -> Result<(Description, Checked)> {
    let mut reader = Reader::open(archive)?;
    let (description, outline) = reader.head()?;
    let Description { settings, data_bytes, .. } = &description;
    let checked = reader.layers(Incoming::begin(home, &outline, settings, *data_bytes, Trust::Untrusted)?)?;
    Ok((description, checked))
}

/// What is accepted has nothing of this host, and is the same when it is exported and imported again.
fn check(home: &Home, mut description: Description, checked: Checked) {
    assert!(checked.settings.secrets.is_empty());
    assert!(checked.notices.iter().all(|notice| !notice.contains(char::is_control)));
    let fingerprint = checked.fingerprint.clone();
    let path = home.path().join("imported");
    description.settings = checked.settings.clone();
    checked.move_to(&path).unwrap();
    let content = Outgoing::load(&path).unwrap();
    let network = &content.outline.manifest().machine.network;
    assert!(network.dns.is_empty() && !matches!(network.backend, Backend::Tap(_)));

    description.data_bytes = content.data_bytes;
    let (_, again) = import(home, &export(&description, &content)).unwrap();
    assert_eq!((again.fingerprint, again.settings), (fingerprint, description.settings));
    assert_eq!(again.notices, [""; 0]);
}

fn export(description: &Description, content: &Outgoing) -> Vec<u8> {
    let mut archive = Vec::new();
    file::write(description, content, |frame| Ok(io::Write::write_all(&mut archive, &frame)?)).unwrap();
    archive
}

fn sample(path: &Path) -> (Description, Outgoing) {
    store(path, on_top(Stack::zeros(PAGES), 7, b"memory"));
    let settings = json!({
        "cpus": 1, "memoryBytes": 64 * MIB, "diskBytes": 64 * MIB, "image": "default", "secrets": ["TOKEN"],
        "life": {"idleTimeoutSeconds": 300, "persistence": {"type": "sticky", "priority": 5}},
        "env": {"A": "b"}, "labels": {"team": "x"}, "user": "app", "workdir": "/srv",
        "policy": {"egress": {"base": "none", "allow": ["a.test", "10.0.0.0/8", "*.b.test:443"], "deny": [":25"]}},
    });
    let vm = VmRecord::new(VmId::from_random([1; 6]), None, serde_json::from_value(settings).unwrap());
    let record = SnapshotRecord::new(SnapshotId::from_random([2; 6]), &vm);
    let content = Outgoing::load(path).unwrap();
    (Description::of(&SnapshotRecord { name: "base".parse().ok(), ..record }, &content), content)
}

fn seeds() -> Vec<Vec<u8>> {
    let root = scratch();
    let (description, content) = sample(&root.path().join("sample"));
    let manifest = content.outline.encode().unwrap().split_off(MANIFEST_START.len() + blake3::OUT_LEN);
    let mut parts = vec![description.encode().unwrap(), manifest];
    for (layer, index) in content.layers.iter().zip(0u32..) {
        let keep = |piece: Vec<u8>| {
            parts.push([&index.to_le_bytes()[..], &piece].concat());
            Ok(())
        };
        piece::pack(layer, keep).unwrap();
    }
    vec![join(&parts), export(&description, &content)]
}

#[test]
fn known_inputs_pass_and_each_seed_is_accepted() {
    assert_eq!(TARGET.replay(), 1.0);
}
