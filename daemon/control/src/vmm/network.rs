//! Telling a VMM its VM's policy, and asking for its counters.

use std::time::Duration;

use ramet_protocol::api::{Policy, Traffic};
use ramet_protocol::net::Network;
use ramet_protocol::vmm::{Allowance, Status};
use tokio::time::timeout;

use super::Vmm;
use crate::error::Result;

/// How long fresh counters are waited for.
const COUNTERS_WAIT: Duration = Duration::from_millis(250);

/// What replaces the policy that a VM's folder or snapshot holds.
pub fn network(policy: &Policy) -> Network {
    Network {
        egress: Some(policy.egress.clone()),
        rate_limits: Some(policy.rate_limits),
        ..Network::default()
    }
}

/// What a VM's process, if it has one, adds to the traffic in its record.
pub fn traffic_of(vmm: Option<&Vmm>) -> Traffic {
    vmm.map(|vmm| vmm.meter.traffic()).unwrap_or_default()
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
        let status = timeout(COUNTERS_WAIT * self.slowness, self.status()).await.ok().and_then(Result::ok);
        if let Some(tab) = self.meter.tab.get() {
            tab.take_in(status.as_ref(), self.meter.port_bytes());
        }
        status.inspect(|status| self.meter.take_in(&status.counters))
    }

    pub async fn allow(&self, allowance: Allowance) -> Result<()> {
        self.request::<Status>("PUT", "/allowance", &allowance).await.map(drop)
    }
}
