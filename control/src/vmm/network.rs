//! Telling a VMM its VM's policy, and asking for its counters.

use std::time::Duration;

use ramet_protocol::api::{Policy, Traffic};
use ramet_protocol::net::Network;
use ramet_protocol::vmm::{Allowance, Status, client};
use tokio::time::timeout;

use super::Vmm;
use crate::blocking;
use crate::error::{Error, Result};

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
        let now = self.status(self.patience()).await?.network;
        if (&now.egress, now.rate_limits) != (&policy.egress, policy.rate_limits) {
            let (socket, change) = (self.place.socket.clone(), network(policy));
            blocking(move || Ok(client::put::<Status>(&socket, "/network", &change)?)).await?;
        }
        self.meter.limit(&policy.rate_limits);
        Ok(())
    }

    /// Brings the meter up to date. If the process is busy or gone, its last counters stand.
    pub async fn read_counters(&self) -> Option<Status> {
        let status = self.status(COUNTERS_WAIT * self.slowness).await.ok();
        if let Some(tab) = self.meter.tab.get() {
            tab.take_in(status.as_ref(), self.meter.port_bytes());
        }
        status.inspect(|status| self.meter.take_in(&status.counters))
    }

    pub async fn allow(&self, allowance: Allowance) -> Result<()> {
        let socket = self.place.socket.clone();
        blocking(move || Ok(client::put::<Status>(&socket, "/allowance", &allowance).map(drop)?)).await
    }

    async fn status(&self, patience: Duration) -> Result<Status> {
        let socket = self.place.socket.clone();
        let asked = blocking(move || Ok(client::get(&socket, "/vm")?));
        timeout(patience, asked).await.map_err(|_| Error::internal("its VMM does not answer"))?
    }
}
