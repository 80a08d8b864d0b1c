//! What every product's VM can do.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use ramet_protocol::vmm::Status;

use crate::files;

/// Where a peer's snapshot goes when it stands in for a fork.
pub const TMPFS: &str = "/dev/shm";

/// What is behind a guest's network device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetBackend {
    /// The VMM's own, with the host's loopback in reach.
    Nat,
    Passt,
    /// [`crate::namespace::TAP`].
    Tap,
}

pub type AnyVm<'a> = Box<dyn Vm<'a> + 'a>;

/// A VM with one vCPU. Dropping it ends its processes and removes its files.
///
/// `boot`, `resume` and `fork` start a process, and return when the VMM says that the guest runs.
pub trait Vm<'a>: Send + Sync {
    fn name(&self) -> &'static str;
    fn dir(&self) -> &Path;
    /// Before the boot. Without it Ramet has its default network, and a peer has none.
    fn plug(&mut self, backend: NetBackend) -> Result<()>;
    fn boot(&mut self) -> Result<()>;
    /// Ends the process. A peer saves only the first time, and so always resumes from one
    /// untouched snapshot.
    fn suspend(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    fn fork(&mut self) -> Result<Fork<'a>>;
    fn connect(&self) -> Result<Box<dyn Commands + '_>>;
    /// The VMM's processes.
    fn pids(&self) -> Result<Vec<u32>>;

    /// Does what the next fork is not charged for. A peer copies its files here, as if by reflink.
    fn prepare_fork(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for the VMM's background work.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// What Ramet's VMM says of its own work.
    fn status(&self) -> Result<Option<Status>> {
        Ok(None)
    }

    /// Returns what the script printed.
    fn shell(&self, script: &str) -> Result<String> {
        self.connect()?.run(&["sh", "-c", script])
    }

    /// Gives an order to `ramet-guest load`, and returns what it printed.
    fn load(&self, order: &str) -> Result<String> {
        self.connect()?.run(&["ramet-guest", "load", order])
    }
}

/// A way into a running guest.
pub trait Commands {
    /// Gives a new guest its identity and the time. Returns false if the product does that itself.
    fn greet(&mut self) -> Result<bool>;
    /// Returns what the command printed, trimmed. It must succeed.
    fn run(&mut self, command: &[&str]) -> Result<String>;
    /// Copies `from` to a path that is new in the guest, and onto its disk.
    fn copy_in(&mut self, from: &Path, to: &str) -> Result<()>;
}

pub struct Fork<'a> {
    pub child: AnyVm<'a>,
    /// How long the parent stood still, if the interface says.
    pub pause: Option<Duration>,
}

/// Gives a peer its own copy of the raw disk.
pub fn copy_disk(from: &Path, directory: &Path) -> Result<()> {
    let disk = directory.join("disk");
    files::copy_sparse(from, &disk)?;
    // Writing it back must not fall into a measured flush.
    Ok(File::open(disk)?.sync_all()?)
}
