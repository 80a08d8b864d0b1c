//! A folder that is being sent.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::Result;
use ramet_snapshot::{Capture, Folder, Layer, Outline};

/// Its layers are open, so it outlasts its folder and holds up no delete or resume.
pub struct Outgoing {
    pub outline: Outline,
    /// In the order of [`Outline::layers`].
    pub layers: Vec<Arc<Layer>>,
    /// No less than all pieces unpack to.
    pub data_bytes: u64,
}

impl Outgoing {
    /// The folder of a snapshot, or of a VM that is not running. The caller keeps it from changing
    /// until this returns.
    pub async fn open(dir: PathBuf) -> Result<Self> {
        blocking(move || Self::load(&dir)).await
    }

    /// As [`Self::open`], but it blocks.
    pub fn load(dir: &Path) -> Result<Self> {
        Self::of(&Folder::open(dir)?.load()?)
    }

    /// It blocks.
    pub fn of(capture: &Capture) -> Result<Self> {
        let layers: Vec<_> = capture.layers().cloned().collect();
        let data_bytes = layers.iter().map(|layer| layer.data_bytes()).sum::<Result<_, _>>()?;
        Ok(Self { outline: Outline::of(capture)?, layers, data_bytes })
    }
}
