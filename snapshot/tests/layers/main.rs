//! Memory, disk and store, through the API that the VMM uses.

mod common;
mod disk_model;
mod memory_model;
mod store;
