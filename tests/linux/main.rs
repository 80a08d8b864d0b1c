//! Images, specs and systemd. These tests run directly on the host, beside the registry, git and apt
//! servers that they start. Where there is no KVM, `ramet` starts its emulated host.

mod bad_specs;
mod debian;
mod docker;
mod files;
mod host_settings;
mod images;
mod layers;
mod node;
mod postgres;
mod repos;
mod resize;
mod secrets;
mod services;
mod support;
