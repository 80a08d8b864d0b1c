//! The directory of one VM or snapshot.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, linkat};

use super::files::{Flush, at_once, lock_within, open_regular, open_with};
use super::{LAYER_EXTENSION, Pool, layer_path, manifest_file};
use crate::disk::{self, Disk};
use crate::{
    Capture, Change, Context, Draft, Error, Layer, LayerId, LayerRecord, Manifest, PAGE_SIZE, Pages, Result,
    Stack, allocated_bytes, space, sparse,
};

const MANIFEST: &str = "manifest";
const PARTIAL_MANIFEST: &str = "manifest.partial";
/// How long a VM's process, which holds a lock on its top, may take to die.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// Only what the manifest names counts: other layer files are left-overs, or not yet committed.
/// One process at a time changes a folder.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    pool: Option<Pool>,
    written: AtomicU64,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        fs::read_dir(path).doing(format_args!("open {}", path.display()))?;
        Ok(Self { path: path.to_owned(), pool: None, written: AtomicU64::new(0) })
    }

    /// Makes a directory that does not exist yet. It is private, as it will hold a guest's secrets.
    pub fn create(path: &Path) -> Result<Self> {
        DirBuilder::new().mode(0o700).create(path).doing(format_args!("create {}", path.display()))?;
        Self::open(path)
    }

    pub fn with_pool(self, pool: Option<Pool>) -> Self {
        Self { pool, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes of layers and manifests written through this value.
    pub fn written_bytes(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }

    /// Adds a layer that was written into a [`Folder::draft`] to [`Folder::written_bytes`].
    pub fn count_written(&self, layer: &File) {
        self.written.fetch_add(allocated_bytes(layer), Ordering::Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        // A folder whose manifest cannot be checked does not count as empty, so that it is not pruned or
        // overwritten.
        matches!(self.path.join(MANIFEST).try_exists(), Ok(false))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let path = self.path.join(MANIFEST);
        let mut bytes = Vec::new();
        match open_regular(&path).and_then(|file| file.take(manifest_file::MAX_BYTES).read_to_end(&mut bytes))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Error::Empty(self.path.clone()));
            }
            result => result.doing(format_args!("read {}", path.display()))?,
        };
        manifest_file::decode(&bytes).map_err(|error| self.blame(error))
    }

    /// Opens the layers, and reads none. The top that a running VM left becomes one more layer:
    /// it is never written again, since a fork may already rest on it.
    pub fn load(&self) -> Result<Capture> {
        self.open_layers(&self.manifest()?)
    }

    /// Like [`Folder::load`], whatever has become of the saved memory.
    pub fn load_without_memory(&self) -> Result<Capture> {
        self.open_layers(&Manifest { memory: None, ..self.manifest()? })
    }

    fn open_layers(&self, manifest: &Manifest) -> Result<Capture> {
        let mut open = |record: &LayerRecord| {
            if record.pages > record.length.div_ceil(PAGE_SIZE) {
                return Err(Error::Invalid(format!("layer {} has more pages than fit in it", record.id)));
            }
            let layer = Layer::from_file(record, self.open_layer(record.id)?)?;
            layer.note_synced_if(true);
            Ok(layer)
        };
        let mut capture = Capture::from_manifest(manifest, &mut open).map_err(|error| self.blame(error))?;
        if let (Some(id), Some(stack)) = (manifest.top, &mut capture.disk) {
            let file = self.open_layer(id).map_err(|error| self.blame(error))?;
            if !lock_within(WRITER_TIMEOUT, || file.try_lock_shared()).doing("lock the top of the disk")? {
                return Err(Error::Invalid(format!("{} is in use by a running VM", self.path.display())));
            }
            let change =
                disk::recover(&file, stack.all()).doing(format_args!("read the index of layer {id}"))?;
            *stack = stack.with_layer(Draft { id, file }.seal(change.data.count())?, &change);
        }
        Ok(capture)
    }

    /// Makes a kernel or an initrd a layer. A file that nobody may write is linked, others are copied.
    pub fn import(&self, path: &Path) -> Result<Arc<Layer>> {
        let action = format_args!("read {}", path.display());
        let file = open_regular(path).doing(action)?;
        let metadata = file.metadata().doing(action)?;
        let data = sparse::data_runs(&file, Pages::covering(0, metadata.len())).doing(action)?;
        let record =
            LayerRecord { id: LayerId::random()?, length: metadata.len(), pages: data.count(), hash: None };
        let layer = Layer::from_file(&record, file)?;
        if metadata.permissions().readonly() { self.hold(&layer) } else { self.copy(&layer) }
    }

    /// Like [`Folder::import`], for a raw disk image.
    pub fn import_disk(&self, path: &Path) -> Result<Stack> {
        let layer = self.import(path)?;
        if layer.length() == 0 || !layer.length().is_multiple_of(PAGE_SIZE) {
            let path = path.display();
            let length = layer.length();
            return Err(Error::Invalid(format!(
                "{path} is not a raw disk image: {length} bytes is no multiple of 4 KiB"
            )));
        }
        let stack = Stack::zeros(layer.length() / PAGE_SIZE);
        let data =
            sparse::data_runs(layer.file(), stack.all()).doing(format_args!("read {}", path.display()))?;
        Ok(stack.with_layer(layer, &Change { data, ..Change::default() }))
    }

    /// An empty layer file for a stack of this many pages.
    pub fn draft(&self, pages: u64) -> Result<Draft> {
        self.create_layer(LayerId::random()?, pages * PAGE_SIZE)
    }

    /// An empty top for a disk of this many pages, locked for as long as anything can write to it.
    pub fn top(&self, pages: u64) -> Result<Draft> {
        let draft = self.create_layer(LayerId::random()?, Disk::top_length(pages))?;
        draft.file.lock().doing("lock the top of the disk")?;
        Ok(draft)
    }

    /// Gives this folder the layer's file, by a link if it is on disk somewhere, and returns the
    /// layer as it is here.
    pub fn hold(&self, layer: &Arc<Layer>) -> Result<Arc<Layer>> {
        let path = layer_path(&self.path, layer.id());
        if layer.is_in_ram() {
            if self.pool.as_ref().is_some_and(|pool| pool.fetch(layer.id(), &path)) {
                return Layer::from_file(&layer.record(), self.open_layer(layer.id())?);
            }
            let copy = self.copy(layer)?;
            if let Some(pool) = &self.pool {
                copy.sync()?;
                pool.offer(layer.id(), &path);
            }
            return Ok(copy);
        }
        match linkat(CWD, layer.path(), CWD, &path, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(layer.clone()),
            // The link fails across file systems, for another owner's file, and at the limit on links.
            Err(_) => self.copy(layer),
        }
    }

    pub fn hold_all(&self, capture: &Capture) -> Result<Capture> {
        capture.try_map(&mut |layer| self.hold(layer))
    }

    /// Whether giving up this layer would free nothing, as another VM or a snapshot uses it.
    pub fn shares(&self, layer: &Layer) -> bool {
        if layer.is_in_ram() {
            return layer.has_other_holders();
        }
        let ours = 1 + u64::from(self.pool.as_ref().is_some_and(|pool| pool.has(layer.id())));
        layer.file().metadata().map_or(true, |metadata| metadata.nlink() > ours)
    }

    /// Commits a VM that is not running, with the hash of every layer. The folder must hold them.
    pub fn save(&self, capture: &Capture) -> Result<()> {
        capture.layers().try_for_each(|layer| layer.ensure_hash())?;
        self.commit(capture, None)
    }

    /// Replaces the manifest in one step, once all that it names is durable. The folder must hold
    /// the layers; `top` makes it the record of a running VM.
    pub fn commit(&self, capture: &Capture, top: Option<LayerId>) -> Result<()> {
        let bytes = manifest_file::encode(&Manifest { top, ..capture.manifest() })?;
        self.written.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let partial = self.path.join(PARTIAL_MANIFEST);
        let manifest = self.path.join(MANIFEST);
        let action = format!("write the manifest in {}", self.path.display());
        let sync = |path: &Path| File::open(path).and_then(|file| file.sync_all()).doing(&action);
        let unsynced = capture.layers().filter(|layer| !layer.is_synced());
        let mut flushes: Vec<Flush> = unsynced.map(|layer| Box::new(|| layer.sync()) as Flush).collect();
        let write = || -> io::Result<()> {
            // Keep the old manifest rather than write one that names a missing file.
            capture
                .layers()
                .try_for_each(|layer| fs::metadata(layer_path(&self.path, layer.id())).map(drop))?;
            let mut options = OpenOptions::new();
            options.write(true).create(true).truncate(true).mode(0o600).open(&partial)?.write_all(&bytes)
        };
        let is_first = self.is_empty();
        let committed = write().doing(&action).and_then(|()| {
            if is_first {
                // A first manifest is flushed together with its layers. If a power cut leaves it truncated or
                // short of a layer, it is refused when read.
                at_once(flushes)?;
                fs::rename(&partial, &manifest).doing(&action)?;
                let parent = self.path.join("..");
                return at_once(
                    [&manifest, &self.path, &parent].map(|path| Box::new(|| sync(path)) as Flush).into(),
                );
            }
            flushes.extend([&partial, &self.path].map(|path| Box::new(|| sync(path)) as Flush));
            at_once(flushes)?;
            fs::rename(&partial, &manifest).doing(&action)?;
            sync(&self.path)
        });
        committed.inspect_err(|_| {
            [&partial]
                .into_iter()
                .chain(is_first.then_some(&manifest))
                .for_each(|path| drop(fs::remove_file(path)));
        })
    }

    /// Removes the layer files that neither the manifest nor `in_use` names.
    pub fn prune(&self, in_use: impl IntoIterator<Item = LayerId>) -> Result<()> {
        let named = if self.is_empty() { Vec::new() } else { self.manifest()?.layer_ids() };
        let keep: HashSet<PathBuf> =
            named.into_iter().chain(in_use).map(|id| layer_path(&self.path, id)).collect();
        for entry in fs::read_dir(&self.path).doing(format_args!("list {}", self.path.display()))?.flatten() {
            let path = entry.path();
            if path.extension() == Some(LAYER_EXTENSION.as_ref()) && !keep.contains(&path) {
                fs::remove_file(&path).doing(format_args!("remove {}", path.display()))?;
                if let Some(pool) = &self.pool {
                    pool.release(&entry.file_name())?;
                }
            }
        }
        Ok(())
    }

    /// Stores `capture` durably in the new directory `path`, or leaves nothing there.
    pub fn create_with(path: &Path, capture: &Capture) -> Result<Self> {
        let folder = Self::create(path)?;
        let result = folder.hold_all(capture).and_then(|held| folder.save(&held));
        result.inspect_err(|_| drop(fs::remove_dir_all(path))).map(|()| folder)
    }

    /// Copies a VM that is not running, or a snapshot, sharing its layers.
    pub fn clone_to(&self, path: &Path) -> Result<Self> {
        Self::create_with(path, &self.load()?)
    }

    fn copy(&self, layer: &Layer) -> Result<Arc<Layer>> {
        let path = layer_path(&self.path, layer.id());
        // Any file at this path is left from an interrupted copy.
        let _ = fs::remove_file(&path);
        let draft = self.create_layer(layer.id(), layer.length())?;
        let mut write = draft.streaming_writer();
        let copied = layer.read_all(|offset, bytes| {
            self.written.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            write(offset, bytes)
        });
        let hash = copied
            .and_then(|hash| space::write_back(&draft.file).map(|()| hash))
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .doing(format_args!("write {}", path.display()))?;
        let copy = Layer::from_file(&layer.record(), self.open_layer(layer.id())?)?;
        copy.note_hash(hash);
        Ok(copy)
    }

    pub(super) fn create_layer(&self, id: LayerId, length: u64) -> Result<Draft> {
        let path = layer_path(&self.path, id);
        let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
        let file = file.and_then(|file| file.set_len(length).map(|()| file));
        Ok(Draft { id, file: file.doing(format_args!("create {}", path.display()))? })
    }

    fn open_layer(&self, id: LayerId) -> Result<File> {
        let path = layer_path(&self.path, id);
        // Follow no symbolic link: one in someone else's snapshot could show its guest any file of ours.
        match open_with(&path, libc::O_NOFOLLOW) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::Invalid(format!("layer {id} is missing")))
            }
            result => result.doing(format_args!("open {}", path.display())),
        }
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        match error {
            Error::Invalid(reason) => {
                Error::Invalid(format!("{} is not a usable snapshot: {reason}", self.path.display()))
            }
            other => other,
        }
    }
}
