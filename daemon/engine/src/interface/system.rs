//! The engine as a whole: its start, its state and its end.

use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{BucketStatus, Recover, Recovery, Unrecorded, VmCounts, VmId, Webhook};
use tokio::task::JoinHandle;

use super::Engine;
use crate::state::{Pending, run_to_end};
use crate::verbs::shutdown;
use crate::{gauges, policy, ports, recovery, unrecorded};

impl Engine {
    /// Comes before any other call. It adopts the VMs that an earlier daemon left running, finishes or undoes what
    /// that left half done, and listens on the published ports again.
    ///
    /// The work goes on in the task that it returns, so a process that hangs holds up only its own VM.
    pub fn recover(&self) -> Pending<'_, JoinHandle<()>> {
        Box::pin(async move {
            self.core.webhooks.start()?;
            let recovery = recovery::recover(&self.core)?;
            ports::restore(&self.core).await?;
            Ok(recovery)
        })
    }

    /// Starts all that happens with nobody asking: idling, alarms, eviction and replication.
    pub fn start(&self) {
        let core = &self.core;
        core.buckets.add_metrics();
        if core.config.bucket.url.is_some() {
            tokio::spawn(crate::bucket::watch::run(core.clone()));
            tokio::spawn(crate::bucket::replicate::work(core.clone()));
        }
        policy::start(core);
        let core = core.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = core.machines.hypervisor.keep_spares() => {}
                () = core.gate.until_finished() => {}
            }
        });
    }

    /// Waits for the verbs that are under way, suspends every VM, and then admits nothing more. Returns those VMs.
    /// If one cannot be suspended, it goes on running and so does the engine.
    pub fn shut_down(&self) -> Pending<'_, Vec<VmId>> {
        Box::pin(run_to_end((), shutdown::shutdown(self.core.clone())))
    }

    /// From now on only kills and deletes are admitted, even if a shutdown fails.
    pub fn begin_ending(&self) {
        self.core.gate.begin_ending();
    }

    /// Whether a shutdown has succeeded.
    pub fn has_shut_down(&self) -> bool {
        self.core.gate.is_finished()
    }

    /// Completes when one has.
    pub async fn until_shut_down(&self) {
        self.core.gate.until_finished().await
    }

    /// Whether any VM has a process.
    pub fn has_running_vms(&self) -> bool {
        !self.core.running().is_empty()
    }

    /// Comes last, whether or not a shutdown has succeeded. It ends the spare processes, and gives the last events a
    /// moment to reach their webhooks.
    pub async fn close(&self) {
        self.core.gate.finish();
        self.core.machines.hypervisor.dismiss_all().await;
        self.core.webhooks.finish().await;
    }

    /// It measures the data directory, which may take a while.
    pub async fn status(&self) -> Result<EngineStatus> {
        let core = &self.core;
        let home = core.home.clone();
        let stored =
            blocking(move || ramet_snapshot::stored_bytes(home.path()).context("cannot measure the data"));
        let lister = core.clone();
        let unrecorded = blocking(move || unrecorded::list(&lister));
        Ok(EngineStatus {
            emulated: core.host.is_emulated(),
            data_bytes: stored.await?.saturating_sub(core.database.reserved_bytes()),
            webhooks: core.webhooks.status()?,
            bucket: core.buckets.status()?,
            unrecorded: unrecorded.await?,
            vms: core.database.vm_counts()?,
        })
    }

    /// What the VM or snapshot with this id takes of the disk and of memory. `None` if there is no such one.
    pub fn usage(&self, id: String) -> Pending<'_, Option<ramet_protocol::api::Usage>> {
        Box::pin(crate::usage::measure(&self.core, id))
    }

    /// Every metric, in Prometheus's text format.
    pub async fn metrics(&self) -> Result<String> {
        let mut page = String::new();
        prometheus_client::encoding::prometheus_text::encode(&mut page, &gauges::read(&self.core).await?)
            .map_err(Error::internal)?;
        self.core.journal.metrics.encode(&mut page)?;
        Ok(page)
    }

    /// Brings back the VMs and snapshots whose folders have no record, or discards such folders.
    pub fn recover_folders(&self, request: Recover) -> Pending<'_, Recovery> {
        self.run(|core| unrecorded::recover(core, request))
    }
}

/// The engine's part of `ramet status`.
pub struct EngineStatus {
    pub emulated: bool,
    pub data_bytes: u64,
    pub webhooks: Vec<Webhook>,
    pub bucket: Option<BucketStatus>,
    pub unrecorded: Vec<Unrecorded>,
    pub vms: VmCounts,
}
