//! Memory, disk and store, through the API that the VMM uses.

mod common;
mod concurrent;
mod disk_model;
mod memory_model;
mod store;
