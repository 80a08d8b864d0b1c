//! Images, specs and systemd. These tests run directly on the host, beside the registry, git and apt
//! servers that they start. Where there is no KVM, `ramet` starts its emulated host.

mod apt;
mod bad_specs;
mod buckets;
mod docker;
mod files;
mod host_settings;
mod images;
mod layers;
mod name_lookup;
mod postgres;
mod ready;
mod repos;
mod resize;
mod secrets;
mod ssh;
mod support;
mod systemd;
