//! The seam between the daemon and the processes that run its VMs. [`crate::Kvm`] is the real side.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::error::Result;
use ramet_base::layout::VmPaths;
use ramet_base::locks::Overtaking;
use ramet_base::proc::{HostMemory, ProcessMemory};
use ramet_protocol::api::VmId;

use crate::connector::Connector;

/// Starts and finds VMM processes.
pub trait Hypervisor: Send + Sync {
    /// Starts a process that serves these paths, and holds no VM yet. `snapshot` is the folder that it will
    /// be asked to restore. Fails if a kill or a delete overtakes the VM's lock.
    fn spawn<'a>(
        &'a self,
        paths: &'a VmPaths,
        snapshot: Option<&'a Path>,
        overtaking: &'a Overtaking<VmId>,
    ) -> BoxFuture<'a, Result<Arc<dyn VmmProcess>>>;

    /// The process that serves these paths, if one does. An earlier daemon may have started it.
    fn find<'a>(&'a self, paths: &'a VmPaths) -> BoxFuture<'a, Result<Option<Arc<dyn VmmProcess>>>>;

    /// The process that a fork has just made.
    fn attach(&self, pid: u32, paths: &VmPaths) -> Result<Arc<dyn VmmProcess>>;

    /// The memory that the processes can take. Nothing if that is not known.
    fn host_memory(&self) -> Option<HostMemory>;

    /// Keeps processes started ahead, for as long as this is awaited. Like the three methods below, it only makes
    /// starts quicker, and so may do nothing.
    fn keep_spares(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Has a process load this snapshot ahead of a start from it, unless one has.
    fn prepare_standby(&self, _snapshot: PathBuf) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// For a snapshot that is being removed, whose files a standby would keep.
    fn dismiss_standby<'a>(&'a self, _snapshot: &'a Path) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Ends every process that has no VM, so that nothing has a file of the data directory open.
    fn dismiss_all(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// One VMM process. It leaves its VM's folder as `docs/reference/vmm.md` describes, with the reason for its end.
pub trait VmmProcess: Connector {
    fn pid(&self) -> u32;

    /// One request of the VMM's API, with no deadline. Returns the reply's status and body. Dropping the
    /// future cancels it.
    fn request<'a>(
        &'a self,
        method: &'a str,
        route: &'a str,
        body: Vec<u8>,
    ) -> BoxFuture<'a, io::Result<(u16, Vec<u8>)>>;

    /// Called just before a restore, so that the guest can accept the next connection as it wakes.
    fn connect_ahead(&self) {}

    fn has_ended(&self) -> bool;

    /// Completes when it has ended.
    fn ended(&self) -> BoxFuture<'_, ()>;

    fn end_by_force(&self);

    /// The memory that its runner holds. Here and below, `runner` is the pid from the VMM's status.
    fn runner_memory(&self, runner: u32) -> Option<ProcessMemory>;

    /// The CPU time that the runner has had, in its guest and out of it.
    fn runner_cpu_millis(&self, runner: u32) -> Option<u64>;

    /// How long the vCPUs have run, or waited to.
    fn vcpu_demand(&self, runner: u32) -> BoxFuture<'_, Option<Duration>>;
}
