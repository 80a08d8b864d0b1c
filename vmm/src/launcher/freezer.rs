//! Stopping and starting the vCPUs without the VM's lock, for a host that is running out of memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ramet_snapshot::Context;
use rustix::pipe::{PipeFlags, pipe_with};

use super::Launcher;
use super::client::Client;
use crate::{Result, lock};

/// A pipe to the runner, and to the one that follows it after a reboot.
pub struct Freezer {
    ours: OwnedFd,
    runners: OwnedFd,
}

impl Freezer {
    pub fn new() -> Result<Self> {
        let (runners, ours) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).doing("create a pipe")?;
        Ok(Self { ours, runners })
    }

    pub fn runners_end(&self) -> BorrowedFd<'_> {
        self.runners.as_fd()
    }

    pub fn tell(&self, frozen: bool) -> Result<()> {
        rustix::io::write(&self.ours, &[frozen.into()]).doing("reach the VM's process")?;
        Ok(())
    }
}

impl Launcher {
    /// Does not wait for other requests. Freezing is independent of pausing: the guest runs only while it is
    /// neither frozen nor paused.
    pub(super) fn set_frozen(&self, frozen: bool, client: Client) -> Result<()> {
        let mut status = lock(&self.status);
        client.check()?;
        if status.frozen != frozen {
            self.freezer.tell(frozen)?;
            status.frozen = frozen;
        }
        Ok(())
    }
}
