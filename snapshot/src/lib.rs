//! Sealed layers of memory and disk, and the folders that store them.
//!
//! A [`Layer`] is an immutable sparse file in which each page sits at its own offset. A [`Stack`]
//! says which layer holds each page. [`memory::Memory`] and [`disk::Disk`] put a private, writable
//! top on a stack, and sealing turns that top into one more layer. A [`Capture`] is a whole VM as
//! stacks, and a [`Folder`] keeps one on disk. `docs/reference/snapshot-format.md` gives the bytes.

mod capture;
pub mod cbor;
pub mod disk;
mod error;
mod layer;
pub mod memory;
pub mod merge;
mod pages;
mod space;
mod sparse;
mod stack;
mod store;

pub use capture::{Capture, Machine, Manifest, SavedMemory};
pub use error::{Context, Error, Result};
pub use layer::{Draft, Layer, LayerId, LayerRecord, allocated_bytes};
pub use pages::{PAGE_SIZE, PageSet, Pages, Runs};
pub use space::spare_bytes;
pub use stack::{Change, Stack, StackRecord};
#[cfg(any(test, feature = "fuzzing"))]
pub use store::fuzzing;
pub use store::{
    FLUSH_THREAD, Folder, Footprint, LayerReport, Outline, Pool, Report, Staging, lock_within, open_regular,
    stored_bytes,
};
