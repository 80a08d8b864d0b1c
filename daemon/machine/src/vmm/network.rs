//! Telling a VMM its VM's policy, and asking for its counters.

use std::time::Duration;

use ramet_base::error::Result;
use ramet_protocol::api::Policy;
use ramet_protocol::net::Network;
use ramet_protocol::vmm::{Allowance, Status};
use tokio::time::{Instant, timeout};

use super::Vmm;
use crate::activity::Sample;

/// How long fresh counters are waited for.
const COUNTERS_WAIT: Duration = Duration::from_millis(250);

/// The network settings that override those saved in a VM's folder or snapshot.
pub fn network(policy: &Policy) -> Network {
    Network {
        egress: Some(policy.egress.clone()),
        rate_limits: Some(policy.rate_limits),
        ..Network::default()
    }
}

impl Vmm {
    /// Returns once the policy is in force.
    pub async fn enforce(&self, policy: &Policy) -> Result<()> {
        let now = self.unless_stalled(self.status()).await??.network;
        if (&now.egress, now.rate_limits) != (&policy.egress, policy.rate_limits) {
            self.request::<Status>("PUT", "/network", &network(policy)).await?;
        }
        self.meter.limit(&policy.rate_limits);
        Ok(())
    }

    /// Brings the meter up to date. If the process is busy or gone, its last counters stand.
    pub async fn read_counters(&self) -> Option<Status> {
        let status = timeout(self.scale.of(COUNTERS_WAIT), self.status()).await.ok().and_then(Result::ok);
        if let Some(budget) = self.meter.budget.get() {
            // If the runner has just ended, as at a reboot, its CPU time cannot be read and its status is out
            // of date. Skip that reading.
            let runner = status.as_ref().and_then(|status| Some((status, self.runner_cpu_millis(status)?)));
            budget.charge(runner, self.meter.port_bytes());
        }
        status.inspect(|status| self.meter.update(&status.counters))
    }

    pub fn runner_cpu_millis(&self, status: &Status) -> Option<u64> {
        self.process.runner_cpu_millis(status.runner_pid?)
    }

    /// What the guest has done so far, for comparing with a later sample.
    pub async fn sample(&self) -> Option<Sample> {
        let runner = self.read_counters().await?.runner_pid?;
        let cpu = self.process.vcpu_demand(runner).await?;
        Some(Sample { at: Instant::now(), traffic: self.meter.traffic(), cpu })
    }

    pub async fn allow(&self, allowance: Allowance) -> Result<()> {
        self.request::<Status>("PUT", "/allowance", &allowance).await.map(drop)
    }
}
