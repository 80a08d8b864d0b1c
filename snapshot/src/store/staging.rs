//! A folder that is being filled from a source that nobody vouches for.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use ramet_protocol::net::{Backend, Settings};

use super::{Folder, Outline};
use crate::{Capture, Context, Error, Layer, LayerId, LayerRecord, Result};

/// It has no manifest until [`Staging::finish`] has checked every byte. Each layer gets a new id, so
/// no foreign id can stand for a layer of this host, in the pool or anywhere else.
#[derive(Debug)]
pub struct Staging {
    folder: Folder,
    capture: Capture,
    /// In the order of [`Outline::layers`].
    layers: Vec<Arc<Layer>>,
}

impl Staging {
    /// Makes the directory `path`, with every layer all holes. The caller removes it, whatever the result.
    pub fn create(path: &Path, outline: &Outline) -> Result<Self> {
        let folder = Folder::create(path)?;
        let mut layers = Vec::new();
        let mut capture = Capture::from_manifest(outline.manifest(), &mut |foreign| {
            let draft = folder.create_layer(LayerId::random()?, foreign.length)?;
            let layer = Layer::from_file(&LayerRecord { id: draft.id, ..foreign.clone() }, draft.file)?;
            layers.push(layer.clone());
            Ok(layer)
        })?;
        if capture.layers().count() != layers.len() {
            return Err(Error::Invalid("it has a layer that nothing uses".to_owned()));
        }
        if let Some(saved) = &mut capture.memory {
            saved.working_set =
                saved.working_set.iter().map(|run| run.intersect(saved.stack.all())).collect();
        }
        Ok(Self { folder, capture, layers })
    }

    /// Tells the VMM that restores it to take the saved state as forged.
    pub fn distrust(&mut self) {
        self.capture.memory.iter_mut().for_each(|saved| saved.untrusted = true);
    }

    /// `layer` is an index into [`Outline::layers`].
    pub fn length(&self, layer: usize) -> Result<u64> {
        Ok(self.layer(layer)?.length())
    }

    pub fn write(&self, layer: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let layer = self.layer(layer)?;
        if offset.saturating_add(bytes.len() as u64) > layer.length() {
            return Err(Error::Invalid("it has data outside its layer".to_owned()));
        }
        layer.file().write_all_at(bytes, offset).doing("write a layer")
    }

    /// Links a layer of this host in the place of one whose hash, length and pages it has.
    pub fn share(&mut self, layer: usize, own: &Arc<Layer>) -> Result<()> {
        let blank = self.layer(layer)?.id();
        let held = self.folder.hold(own)?;
        self.capture =
            self.capture.try_map(&mut |old| Ok(if old.id() == blank { &held } else { old }.clone()))?;
        self.layers[layer] = held;
        fs::remove_file(super::layer_path(self.folder.path(), blank)).doing("remove an empty layer")
    }

    /// Compares every layer with its hash, and commits the folder. Of the foreign network settings
    /// there remains only whether the VM has a network; `network` gives the rest.
    pub fn finish(self, mut network: Settings) -> Result<Folder> {
        let Self { folder, mut capture, layers } = self;
        for (index, layer) in layers.iter().enumerate() {
            let found = layer.read_all(|_, _| Ok(())).doing("read a layer back")?;
            if layer.record().hash.is_none_or(|hash| *hash != found) {
                let place = format!("{} of {}", index + 1, layers.len());
                return Err(Error::Invalid(format!("its layer {place} is cut or altered")));
            }
        }
        if capture.machine.network.backend == Backend::None {
            network.backend = Backend::None;
        }
        capture.machine.network = network;
        folder.commit(&capture, None)?;
        Ok(folder)
    }

    fn layer(&self, index: usize) -> Result<&Layer> {
        let layer = self.layers.get(index).map(Arc::as_ref);
        layer.ok_or_else(|| Error::Invalid("it has data for a layer that it does not name".to_owned()))
    }
}

impl Folder {
    /// Moves a committed folder, durably, to a `path` that is free and on its file system.
    pub fn move_to(self, path: &Path) -> Result<Self> {
        let moved = fs::rename(self.path(), path).and_then(|()| fs::File::open(path.join(".."))?.sync_all());
        moved.doing(format_args!("create {}", path.display()))?;
        Self::open(path)
    }
}
