//! Captures on disk.
//!
//! Each VM and each snapshot is a [`Folder`] with a hard link to every layer that it needs. The
//! file system thus counts the references: a layer is freed when the last folder lets go of it.

mod files;
mod folder;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod manifest_file;
mod outline;
mod pool;
mod report;
mod staging;

use std::path::{Path, PathBuf};

pub use files::{FLUSH_THREAD, lock_within, open_regular};
pub use folder::Folder;
pub use outline::Outline;
pub use pool::Pool;
pub use report::{Footprint, LayerReport, Report, stored_bytes};
pub use staging::Staging;

use crate::LayerId;

const LAYER_EXTENSION: &str = "layer";

fn layer_path(directory: &Path, id: LayerId) -> PathBuf {
    directory.join(format!("{id}.{LAYER_EXTENSION}"))
}
