//! Describing and checking what is stored.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{Folder, LAYER_EXTENSION, Pool, manifest_file};
use crate::{Context, Error, Layer, PAGE_SIZE, Result, Stack};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub format_version: u32,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub has_memory: bool,
    /// What the layers take on disk.
    pub stored_bytes: u64,
    /// The part of that which no other VM or snapshot uses.
    pub unique_bytes: u64,
    pub working_set_bytes: u64,
    pub layers: Vec<LayerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LayerReport {
    pub id: String,
    /// `kernel`, `initrd`, `disk` or `memory`.
    pub kind: String,
    pub stored_bytes: u64,
    /// What no later layer hides.
    pub live_bytes: u64,
    pub shared: bool,
}

impl Folder {
    pub fn inspect(&self) -> Result<Report> {
        let capture = self.load()?;
        let memory = capture.memory.as_ref();
        let describe = |kind: &str, layer: &Layer, live_pages: u64| -> Result<LayerReport> {
            let metadata = layer.file().metadata().doing(format_args!("examine layer {}", layer.id()))?;
            Ok(LayerReport {
                id: layer.id().to_string(),
                kind: kind.to_owned(),
                stored_bytes: metadata.blocks() * 512,
                live_bytes: live_pages * PAGE_SIZE,
                shared: self.shares(layer),
            })
        };
        let mut layers = Vec::new();
        for (kind, layer) in
            [("kernel", Some(&capture.machine.kernel)), ("initrd", capture.machine.initrd.as_ref())]
        {
            layers.extend(layer.map(|layer| describe(kind, layer, layer.pages())).transpose()?);
        }
        for (kind, stack) in [("disk", capture.disk.as_ref()), ("memory", memory.map(|saved| &saved.stack))] {
            for (layer, live) in stack.map(Stack::live_pages).unwrap_or_default() {
                layers.push(describe(kind, layer, live)?);
            }
        }
        Ok(Report {
            format_version: manifest_file::VERSION,
            cpus: capture.machine.cpus,
            memory_bytes: capture.machine.memory_pages.saturating_mul(PAGE_SIZE),
            disk_bytes: capture.disk.as_ref().map_or(0, |disk| disk.all().bytes()),
            has_memory: memory.is_some(),
            stored_bytes: layers.iter().map(|layer| layer.stored_bytes).sum(),
            unique_bytes: layers.iter().filter(|layer| !layer.shared).map(|layer| layer.stored_bytes).sum(),
            working_set_bytes: memory.map_or(0, |saved| saved.working_set.count() * PAGE_SIZE),
            layers,
        })
    }

    /// Reads every layer, and compares it with the hash in the manifest. Snapshots and suspended
    /// VMs have a hash for each.
    pub fn verify(&self) -> Result<()> {
        for layer in self.load()?.layers() {
            let found = layer.read_all(|_, _| Ok(())).doing(format_args!("read layer {}", layer.id()))?;
            if layer.record().hash.is_some_and(|hash| *hash != found) {
                return Err(self.blame(Error::Invalid(format!("layer {} has been altered", layer.id()))));
            }
        }
        Ok(())
    }
}

/// The two totals of a [`Report`], from the directory alone: it is cheap, and works while the VM runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub stored_bytes: u64,
    pub unique_bytes: u64,
}

impl Footprint {
    /// What vanishes meanwhile takes no space.
    pub fn of(folder: &Path, pool: &Pool) -> Self {
        let mut total = Self::default();
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.path().extension() == Some(LAYER_EXTENSION.as_ref())) {
            let Ok(metadata) = entry.metadata() else { continue };
            let ours = 1 + u64::from(pool.path().join(entry.file_name()).exists());
            total.stored_bytes += metadata.blocks() * 512;
            if metadata.nlink() <= ours {
                total.unique_bytes += metadata.blocks() * 512;
            }
        }
        total
    }
}

/// The disk space that the files under `root` take, counting each linked file once.
pub fn stored_bytes(root: &Path) -> io::Result<u64> {
    let mut seen = HashSet::new();
    let mut total = 0;
    fs::metadata(root)?;
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        // What vanishes during the walk takes no space.
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.is_dir() {
                pending.push(entry.path());
            } else if seen.insert((metadata.dev(), metadata.ino())) {
                total += metadata.blocks() * 512;
            }
        }
    }
    Ok(total)
}
