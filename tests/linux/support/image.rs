//! OCI images, written byte by byte so that they can hold what no builder would put in one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ramet_tests::{Job, host, text};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::{busybox, run};

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n";
const GROUP: &str = "root:x:0:\napp:x:2345:\nextra:x:3456:app\n";

pub struct Layer {
    archive: Builder<Vec<u8>>,
    owner: (u64, u64),
}

impl Layer {
    pub fn new() -> Self {
        Self { archive: Builder::new(Vec::new()), owner: (0, 0) }
    }

    /// BusyBox, and the user `app`.
    pub fn base() -> Self {
        let layer = Self::new().file("bin/busybox", 0o755, fs::read(busybox()).unwrap());
        let tools = run(text(&busybox()), &["--list"]);
        let links = tools.lines().filter(|tool| *tool != "busybox");
        links
            .fold(layer, |layer, tool| layer.symlink(&format!("bin/{tool}"), "busybox"))
            .file("etc/passwd", 0o644, PASSWD)
            .file("etc/group", 0o644, GROUP)
            .directory("root", 0o700)
            .directory("tmp", 0o1777)
            .owner(1234, 2345)
            .directory("home/app", 0o750)
            .owner(0, 0)
    }

    /// Of the entries that follow.
    pub fn owner(self, user: u64, group: u64) -> Self {
        Self { owner: (user, group), ..self }
    }

    /// Of the next entry.
    pub fn attribute(mut self, name: &str, value: &[u8]) -> Self {
        self.archive.append_pax_extensions([(format!("SCHILY.xattr.{name}").as_str(), value)]).unwrap();
        self
    }

    pub fn file(self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, "", content.as_ref())
    }

    pub fn directory(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, "", b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target, b"")
    }

    fn entry(mut self, kind: EntryType, path: &str, mode: u32, target: &str, content: &[u8]) -> Self {
        let mut header = Header::new_ustar();
        // The library's setters refuse a path that leaves the root.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(1_700_000_000);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.archive.append(&header, content).unwrap();
        self
    }
}

/// An OCI layout on the disk.
pub struct Image {
    scratch: TempDir,
    /// The descriptors of the layers.
    pub layers: Vec<Value>,
    diff_ids: Vec<Value>,
}

impl Image {
    pub fn new() -> Self {
        let image = Self { scratch: host::scratch(), layers: Vec::new(), diff_ids: Vec::new() };
        fs::create_dir_all(image.layout().join("blobs/sha256")).unwrap();
        fs::write(image.layout().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        image
    }

    pub fn layout(&self) -> PathBuf {
        self.scratch.path().join("layout")
    }

    pub fn layer(self, layer: Layer) -> Self {
        self.compressed("gzip", layer)
    }

    /// `program` is `gzip` or `zstd`.
    pub fn compressed(mut self, program: &str, layer: Layer) -> Self {
        let plain = layer.archive.into_inner().unwrap();
        self.diff_ids.push(digest(plain.clone()).into());
        let packed = Job::start(Command::new(program).arg("-1")).feed(plain).finish().stdout;
        self.layers.push(self.blob(&format!("layer.v1.tar+{program}"), packed));
        self
    }

    /// A tar file as it is, since compressing a whole system takes long.
    pub fn plain(mut self, archive: &Path) -> Self {
        let layer = self.blob("layer.v1.tar", fs::read(archive).unwrap());
        self.diff_ids.push(layer["digest"].clone());
        self.layers.push(layer);
        self
    }

    /// Finishes the image.
    pub fn configured(self, config: Value) -> Self {
        let manifest = self.manifest("amd64", config);
        self.topped_by(manifest)
    }

    /// Finishes it as an index, with one configuration for each architecture.
    pub fn for_platforms(self, configs: &[(&str, Value)]) -> Self {
        let manifests =
            configs.iter().map(|(architecture, config)| self.manifest(architecture, config.clone()));
        let index = self.document("index.v1+json", json!({ "manifests": manifests.collect::<Vec<_>>() }));
        self.topped_by(index)
    }

    pub fn oci_archive(&self) -> PathBuf {
        let archive = self.scratch.path().join("oci.tar");
        run("tar", &["--create", "--file", text(&archive), "--directory", text(&self.layout()), "."]);
        archive
    }

    /// What `docker save` would write.
    pub fn docker_archive(&self, name: &str) -> PathBuf {
        let archive = self.scratch.path().join("docker.tar");
        self.copy_to(&format!("docker-archive:{}:{name}", text(&archive)), &[]);
        archive
    }

    pub fn copy_to(&self, destination: &str, options: &[&str]) {
        let source = format!("oci:{}", text(&self.layout()));
        run(
            "skopeo",
            &[&["--insecure-policy", "copy", "--quiet"], options, &[&source, destination]].concat(),
        );
    }

    fn manifest(&self, architecture: &str, config: Value) -> Value {
        let rootfs = json!({ "type": "layers", "diff_ids": self.diff_ids });
        let config =
            json!({ "architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs });
        let config = self.blob("config.v1+json", config.to_string().into());
        let mut manifest =
            self.document("manifest.v1+json", json!({ "config": config, "layers": self.layers }));
        manifest["platform"] = json!({ "architecture": architecture, "os": "linux" });
        manifest
    }

    fn topped_by(self, descriptor: Value) -> Self {
        let index = json!({ "schemaVersion": 2, "manifests": [descriptor] });
        fs::write(self.layout().join("index.json"), index.to_string()).unwrap();
        self
    }

    fn document(&self, kind: &str, mut fields: Value) -> Value {
        fields["schemaVersion"] = 2.into();
        fields["mediaType"] = media_type(kind);
        self.blob(kind, fields.to_string().into())
    }

    /// Returns its descriptor.
    fn blob(&self, kind: &str, bytes: Vec<u8>) -> Value {
        let digest = digest(bytes.clone());
        fs::write(self.layout().join("blobs").join(digest.replace(':', "/")), &bytes).unwrap();
        json!({ "mediaType": media_type(kind), "digest": digest, "size": bytes.len() })
    }
}

fn media_type(kind: &str) -> Value {
    format!("application/vnd.oci.image.{kind}").into()
}

fn digest(bytes: Vec<u8>) -> String {
    format!("sha256:{:.64}", Job::start(&mut Command::new("sha256sum")).feed(bytes).finish().ok())
}
