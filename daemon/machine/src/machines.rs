//! Getting hold of a VMM: by starting it, or by finding one that runs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ramet_access::Access;
use ramet_base::config::Config;
use ramet_base::error::Result;
use ramet_base::host::{Host, TimeScale};
use ramet_base::layout::VmPaths;
use ramet_base::locks::Overtaking;
use ramet_protocol::api::VmId;

use crate::hypervisor::{Hypervisor, VmmProcess};
use crate::vmm::Vmm;

/// The VMM processes of one daemon.
pub struct Machines {
    pub hypervisor: Arc<dyn Hypervisor>,
    access: Arc<Access>,
    scale: TimeScale,
    /// For how long a VMM may make no progress before a wait for it is given up.
    stall_timeout: Duration,
}

impl Machines {
    pub fn new(hypervisor: Arc<dyn Hypervisor>, access: Arc<Access>, host: &Host, config: &Config) -> Self {
        let stall_timeout = Duration::from_secs(config.vmm_timeout_seconds);
        Self { hypervisor, access, scale: host.time_scale(), stall_timeout }
    }

    /// See [`Hypervisor::spawn`].
    pub async fn spawn(
        &self,
        paths: VmPaths,
        snapshot: Option<&Path>,
        overtaking: Overtaking<VmId>,
    ) -> Result<Arc<Vmm>> {
        let process = self.hypervisor.spawn(&paths, snapshot, &overtaking).await?;
        let vmm = self.watch(process, paths);
        vmm.give_way_to(overtaking);
        Ok(vmm)
    }

    /// See [`Hypervisor::find`].
    pub async fn find(&self, paths: VmPaths) -> Result<Option<Arc<Vmm>>> {
        Ok(self.hypervisor.find(&paths).await?.map(|process| self.watch(process, paths)))
    }

    /// See [`Hypervisor::attach`].
    pub fn attach(&self, pid: u32, paths: VmPaths) -> Result<Arc<Vmm>> {
        Ok(self.watch(self.hypervisor.attach(pid, &paths)?, paths))
    }

    fn watch(&self, process: Arc<dyn VmmProcess>, paths: VmPaths) -> Arc<Vmm> {
        Vmm::watch(process, paths, self.access.clone(), self.scale, self.stall_timeout)
    }
}
