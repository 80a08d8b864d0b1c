//! Tests that need a working `/dev/kvm`. `make test-vm` runs them under `ramet on-kvm`.

mod bad_input;
mod boot;
mod daemon;
mod docs;
mod durability;
mod exec;
mod files;
mod fork;
mod network;
mod policy;
mod ports;
mod resume;
mod scale;
mod store;
mod vmm;
