//! Layers and images to fetch.

use std::collections::BTreeMap;
use std::io::Write;

use ramet_protocol::fetch::Job;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::Host;

pub const MTIME: u64 = 0x6000_0000;

/// A tar archive, whose names nothing tidies or checks.
#[derive(Clone, Default)]
pub struct Tar(Vec<u8>);

impl Tar {
    pub fn entry(
        mut self,
        kind: EntryType,
        name: &[u8],
        data: &[u8],
        change: impl FnOnce(&mut Header),
    ) -> Self {
        if name.len() > 100 {
            self = self.pax(&[("path", name)]);
        }
        let mut header = Header::new_ustar();
        let short = &name[..name.len().min(100)];
        header.as_old_mut().name[..short.len()].copy_from_slice(short);
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_mtime(MTIME);
        header.set_size(data.len() as u64);
        change(&mut header);
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    /// For the next entry.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let record = |(key, value): &(&str, &[u8])| {
            [format!("{:06} {key}=", key.len() + value.len() + 9).as_bytes(), value, b"\n"].concat()
        };
        self.entry(EntryType::XHeader, b"pax", &Vec::from_iter(records.iter().flat_map(record)), |_| ())
    }

    pub fn file(self, name: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name.as_ref(), data.as_ref(), |_| ())
    }

    pub fn directory(self, name: &str) -> Self {
        self.entry(EntryType::Directory, name.as_bytes(), b"", |_| ())
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.pax(&[("linkpath", target.as_bytes())]).entry(EntryType::Symlink, name.as_bytes(), b"", |_| ())
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name.as_bytes(), b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    pub fn end(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }
}

pub fn tar() -> Tar {
    Tar::default()
}

pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    sum.as_ref().iter().fold("sha256:".into(), |text, byte| text + &format!("{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// In two frames, with one between them that is to be skipped.
pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    let frame = |part| ::zstd::bulk::compress(part, 1).unwrap();
    let (first, second) = bytes.split_at(bytes.len() / 3);
    [frame(first), b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec(), frame(second)].concat()
}

pub fn configuration(layers: &[Vec<u8>], process: Value) -> Vec<u8> {
    let diff_ids = Vec::from_iter(layers.iter().map(|layer| digest(layer)));
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    json!({"os": "linux", "architecture": "amd64", "config": process, "rootfs": rootfs}).to_string().into()
}

/// By digest.
#[derive(Clone, Default)]
pub struct Blobs(pub BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns its descriptor.
    pub fn add(&mut self, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let descriptor = json!({"digest": digest(&bytes), "size": bytes.len()});
        self.0.insert(digest(&bytes), bytes);
        descriptor
    }

    /// The layers are compressed by gzip, by zstd and not at all, in turn.
    pub fn image(&mut self, layers: &[Vec<u8>], process: Value) -> Value {
        let config = self.add(configuration(layers, process));
        let packers = [gzip, zstd, <[u8]>::to_vec].into_iter().cycle();
        let layers = Vec::from_iter(layers.iter().zip(packers).map(|(layer, pack)| self.add(pack(layer))));
        self.add(json!({"schemaVersion": 2, "config": config, "layers": layers}).to_string())
    }

    pub fn index(&mut self, images: &[(&str, &Value)]) -> Value {
        let entry = |(architecture, image): &(&str, &Value)| {
            let platform = json!({"os": "linux", "architecture": architecture});
            json!({"digest": image["digest"], "size": image["size"], "platform": platform})
        };
        self.add(
            json!({"schemaVersion": 2, "manifests": Vec::from_iter(images.iter().map(entry))}).to_string(),
        )
    }

    pub fn layout(&self, images: &[Value]) -> Tar {
        let add = |tar: Tar, (digest, bytes): (&String, _)| tar.file(member(digest), bytes);
        self.0.iter().fold(tar(), add).file("./index.json", json!({"manifests": images}).to_string())
    }
}

pub fn member(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

/// What an old `docker save` writes.
pub fn saved(config: &[u8], layers: &[Vec<u8>]) -> Vec<u8> {
    let config_name = format!("{}.json", &digest(config)[7..]);
    let names = Vec::from_iter((0..layers.len()).map(|number| format!("{number}/layer.tar")));
    let manifest = json!([{"Config": config_name, "RepoTags": ["app:1"], "Layers": names}]);
    let mut archive = tar().file(config_name, config);
    for (name, layer) in names.iter().zip(layers) {
        archive = match names.iter().zip(layers).find(|(_, other)| *other == layer) {
            Some((first, _)) if first != name => archive.symlink(name, &format!("../{first}")),
            _ => archive.file(name, layer),
        };
    }
    archive.file("manifest.json", manifest.to_string()).end()
}

impl Host {
    pub fn import(&self, archive: impl AsRef<[u8]>) -> Job {
        Job::Import { archive: self.write("an archive", archive) }
    }

    pub fn import_layers<const N: usize>(&self, layers: [Tar; N]) -> Job {
        let layers = layers.map(Tar::end);
        self.import(saved(&configuration(&layers, Value::Null), &layers))
    }
}
