//! An emulated host with a real KVM, for machines that have none.
//!
//! QEMU emulates a CPU with AMD-V and boots Ramet's guest kernel on it, with the running executable
//! as its [`init`]. The process outside is its supervisor. docs/guides/emulation.md has the whole picture.

mod addresses;
mod command;
mod daemon;
mod disk;
mod error;
mod forwarder;
mod host;
mod init;
mod initramfs;
mod job;
mod link;
mod machine;
mod probe;
mod qemu;
mod real_disk;
mod tools;
mod visit;

pub use addresses::own_addresses;
pub use command::{Command, THROTTLED_DIR_VARIABLE};
pub use daemon::{Daemon, disk_path, has_disk, inner_home, is_disk_in_use, is_losing_power};
pub use disk::Throttle;
pub use error::{Error, Result};
pub use forwarder::{Forwarder, Forwarding};
pub use init::init;
pub use link::{Listener, Target};
pub use machine::{cpus, memory};
pub use probe::{NoKvm, cpu_has_virtualization, kvm_runs_guests, probe_kvm};
pub use tools::{find_mke2fs, find_qemu};
pub use visit::run_on_disk;

/// The one argument with which the executable is started as init. It must then call [`init`].
pub const INIT_SUBCOMMAND: &str = "emulated-init";
