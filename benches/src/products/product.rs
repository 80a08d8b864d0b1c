//! The products that are compared, and the ways to run each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// Through the VMM's own socket.
    Ramet,
    /// Ramet through its daemon.
    Daemon(Interface),
    Firecracker(FirecrackerMode),
    Qemu(QemuRam),
}

/// How the daemon is driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    Http,
    /// For a resume, a fork and a command. All else goes through the API.
    Cli,
}

/// How Firecracker is configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirecrackerMode {
    /// Dirty pages are not tracked, so the guest pays nothing. A diff then holds all resident pages.
    Plain,
    /// Dirty pages are tracked. A later fork writes a diff onto a copy of the last one's memory file,
    /// which a child still maps.
    Tracking,
    /// As `Plain`, with the disk on io_uring.
    AsyncDisk,
}

/// How QEMU saves the guest's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QemuRam {
    /// In the migration file.
    Migrated,
    /// It is a file of its own, which a restore maps (`x-ignore-shared`). That cannot fork.
    Mapped,
}

impl Product {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ramet => "Ramet's VMM",
            Self::Daemon(Interface::Http) => "Ramet",
            Self::Daemon(Interface::Cli) => "Ramet's CLI",
            Self::Firecracker(FirecrackerMode::AsyncDisk) => "Firecracker, Async",
            Self::Firecracker(_) => "Firecracker",
            Self::Qemu(QemuRam::Migrated) => "QEMU",
            Self::Qemu(QemuRam::Mapped) => "QEMU, RAM mapped",
        }
    }
}
