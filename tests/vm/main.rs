//! Tests that need a working `/dev/kvm`. `make test-vm` runs them under `ramet on-kvm`.

mod admission;
mod bad_input;
mod boot;
mod crashes;
mod daemon;
mod disk;
mod docs;
mod durability;
mod events;
mod exec;
mod files;
mod fork;
mod idempotency;
mod idle;
mod lists;
mod model;
mod network;
mod persistence;
mod policy;
mod ports;
mod recreate;
mod resume;
mod scale;
mod store;
mod vmm;
