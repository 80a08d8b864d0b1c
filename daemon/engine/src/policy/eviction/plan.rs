//! Working out what an eviction would free, before anything is removed. Folders share layers by hard
//! link, so a layer is freed only when all that link to it go.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Candidate<T> {
    pub what: T,
    /// All that would go with it.
    pub folders: Vec<PathBuf>,
}

#[derive(Default)]
struct Layer {
    /// The links that the candidates so far have to it. A checkpoint counts once, though it is a
    /// candidate of its own and also part of its VM.
    links: HashSet<PathBuf>,
    holders: Vec<usize>,
}

/// The first candidates that together free `bytes`, less those that add nothing to that. None if not even
/// all of them would.
pub fn to_free<T>(bytes: u64, candidates: Vec<Candidate<T>>, pool: &Path) -> Vec<T> {
    let mut layers: HashMap<u64, Layer> = HashMap::new();
    let mut freed = 0;
    let mut needed = HashSet::new();
    for (index, candidate) in candidates.iter().enumerate() {
        let files = candidate.folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten();
        for file in files.flatten().filter(|file| file.path().extension() == Some("layer".as_ref())) {
            let Ok(metadata) = file.metadata() else { continue };
            let layer = layers.entry(metadata.ino()).or_default();
            if !layer.links.insert(file.path()) {
                continue;
            }
            layer.holders.push(index);
            let pooled = fs::metadata(pool.join(file.file_name())).is_ok_and(|it| it.ino() == metadata.ino());
            if layer.links.len() as u64 + u64::from(pooled) == metadata.nlink() && metadata.blocks() > 0 {
                freed += metadata.blocks() * 512;
                needed.extend(layer.holders.iter().copied());
            }
        }
        if freed >= bytes {
            let chosen = candidates.into_iter().enumerate().filter(|(index, _)| needed.contains(index));
            return chosen.map(|(_, candidate)| candidate.what).collect();
        }
    }
    Vec::new()
}
