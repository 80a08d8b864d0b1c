//! Where VMs that share a layer in RAM find the copy that one of them wrote to disk.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{LAYER_EXTENSION, layer_path};
use crate::{Context, LayerId, Result};

/// A directory with one more link to each such layer, on the same file system as the folders.
///
/// It is only a cache, and needs no lock: a VM that misses a layer here writes its own copy.
#[derive(Clone, Debug)]
pub struct Pool {
    path: PathBuf,
}

impl Pool {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes the layers that no folder uses.
    pub fn collect(&self) -> Result<()> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == NotFound => return Ok(()),
            entries => entries.doing(format_args!("list {}", self.path.display()))?,
        };
        let paths = entries.flatten().map(|entry| entry.path());
        paths
            .filter(|path| path.extension() == Some(LAYER_EXTENSION.as_ref()))
            .try_for_each(|path| remove_if_unused(&path))
    }

    /// Removes one layer, named as in a folder, if no folder uses it.
    pub(super) fn release(&self, name: &std::ffi::OsStr) -> Result<()> {
        remove_if_unused(&self.path.join(name))
    }

    pub(super) fn has(&self, id: LayerId) -> bool {
        layer_path(&self.path, id).exists()
    }

    /// Links the layer to `path`, if the pool has it. A save that was given up may have done so already.
    pub(super) fn fetch(&self, id: LayerId, path: &Path) -> bool {
        let pooled = layer_path(&self.path, id);
        let inode = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        fs::hard_link(&pooled, path).is_ok() || inode(path).is_some_and(|own| inode(&pooled) == Some(own))
    }

    /// `path` must be durable already.
    pub(super) fn offer(&self, id: LayerId, path: &Path) {
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
        let _ = fs::hard_link(path, layer_path(&self.path, id));
    }
}

fn remove_if_unused(path: &Path) -> Result<()> {
    let result = fs::metadata(path)
        .and_then(|metadata| if metadata.nlink() == 1 { fs::remove_file(path) } else { Ok(()) });
    match result {
        Err(error) if error.kind() == NotFound => Ok(()),
        result => result.doing(format_args!("remove {}", path.display())),
    }
}
