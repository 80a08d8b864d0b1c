//! One module for each subcommand: its options, and what it does.

pub mod bench;
pub mod bucket;
pub mod doctor;
pub mod events;
mod export;
pub mod image;
pub mod move_to_native;
pub mod on_kvm;
pub mod recover;
pub mod secret;
pub mod serve;
pub mod shutdown;
pub mod snapshot;
pub mod ssh_key;
pub mod status;
pub mod token;
pub mod ui;
pub mod vm;
pub mod webhook;
