//! What a VM boots from: images, the kernel and the initrd, and the client of the fetcher that brings images and
//! repositories to this host.

mod catalog;
mod extents;
pub mod fetcher;
mod files;
mod host_settings;
pub mod name;
pub mod parts;
pub mod repos;
#[cfg(test)]
mod tests;

pub use catalog::{Images, MakeRoom, built_in, name_for_import};
pub use files::{ImageFiles, Link};
pub use host_settings::HostSettingsCache;
