//! Published ports. The daemon holds each listener, whatever state its VM is in, and carries each
//! connection to the guest's agent.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::host::{Client, reset_on_close};
use ramet_base::locked;
use ramet_protocol::api::{Code, Publish, VmId};
use ramet_protocol::limits::{MAX_PORT_CONNECTIONS, MAX_PUBLISHED_PORTS};
use ramet_store::{Published, VmRecord};
use tracing::warn;

use crate::state::Core;
use crate::state::ports::OpenPort;

/// How often a port that another program has taken is tried again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

pub fn check_count(count: usize) -> Result<()> {
    if count > MAX_PUBLISHED_PORTS {
        return Err(Error::bad_request(format!("a VM publishes at most {MAX_PUBLISHED_PORTS} ports")));
    }
    Ok(())
}

/// Opens all of these ports, or none.
pub async fn open(core: &Arc<Core>, vm: &VmId, requests: &[Publish]) -> Result<Vec<OpenPort>> {
    check_count(requests.len())?;
    let mut ports = Vec::new();
    for request in requests {
        ports.push(open_one(core, vm, *request).await?);
    }
    Ok(ports)
}

async fn open_one(core: &Arc<Core>, vm: &VmId, request: Publish) -> Result<OpenPort> {
    let Publish { port, host_port, host_address } = request;
    let bound = core.host.bind(host_address, host_port).await.map_err(|error| {
        let holder =
            core.ports.holder(host_port).and_then(|holder| core.database.require_vm(holder.as_str()).ok());
        match holder.filter(|_| error.code == Code::PortInUse) {
            Some(holder) => Error::new(error.code, format!("{error} by the VM {}", holder.label())),
            None => error,
        }
    })?;
    let published = Published { port, host_port: bound.port, host_address };
    let core = core.clone();
    let vm = vm.clone();
    let listening =
        bound.serve(MAX_PORT_CONNECTIONS, move |client| carry(core.clone(), vm.clone(), port, client));
    Ok(OpenPort { published, listening: Ok(listening) })
}

async fn carry(core: Arc<Core>, vm: VmId, port: NonZeroU16, mut client: Client) {
    reset_on_close(&client, true);
    if let Ok(tunnel) = (core.hooks.connect)(&core, vm.as_str(), port).await
        && tunnel.carry(&mut client).await.is_ok()
    {
        reset_on_close(&client, false);
    }
}

/// Listens again on the ports that the last daemon published. Call it before any verb.
pub async fn restore(core: &Arc<Core>) -> Result<()> {
    for vm in core.database.vms_with_ports()? {
        restore_of(core, &vm).await;
    }
    Ok(())
}

pub async fn restore_of(core: &Arc<Core>, vm: &VmRecord) {
    for published in vm.ports.iter().copied() {
        let port = reopen(core, &vm.id, published).await;
        if let Err(error) = &port.listening {
            warn!("cannot publish port {} of {} again: {error}", published.port, vm.label());
            tokio::spawn(reclaim(core.clone(), vm.id.clone(), published));
        }
        core.ports.keep(&vm.id, vec![port]);
    }
}

async fn reopen(core: &Arc<Core>, vm: &VmId, published: Published) -> OpenPort {
    let request = Publish { host_port: Some(published.host_port), ..published.for_fork() };
    open_one(core, vm, request).await.unwrap_or_else(|error| OpenPort { published, listening: Err(error) })
}

/// Tries to listen on a lost port until that succeeds, or the port is no longer published.
async fn reclaim(core: Arc<Core>, vm: VmId, published: Published) {
    let is_lost = |port: &OpenPort| port.published == published && port.listening.is_err();
    loop {
        tokio::time::sleep(RECLAIM_INTERVAL).await;
        let _lock = core.locks.vms.exclusive(&vm).await;
        if !locked(&core.ports.held).get(&vm).is_some_and(|ports| ports.iter().any(is_lost)) {
            return;
        }
        let reopened = reopen(&core, &vm, published).await;
        let mut held = locked(&core.ports.held);
        if let Some(port) = held.get_mut(&vm).into_iter().flatten().find(|port| is_lost(port)) {
            *port = reopened;
        }
    }
}
