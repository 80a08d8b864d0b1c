//! Published ports. The daemon holds each listener, whatever state its VM is in, and carries each
//! connection to the guest's agent.

pub(crate) mod awaiting;
mod bind;
pub(crate) mod listener;
pub mod outer;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tunnel;

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::api::{Code, Port, Publish, VmId, listener_url};
use ramet_protocol::limits::{MAX_PORT_CONNECTIONS, MAX_PUBLISHED_PORTS};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::{Daemon, locked, log};
use listener::{Client, Host, Listening, reset_on_close};
use tunnel::Tunnel;

/// How often a port that another program has taken is tried again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

/// A published port, as the database holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    pub port: NonZeroU16,
    pub host_port: NonZeroU16,
    pub host_address: Option<IpAddr>,
}

#[derive(Default)]
pub(crate) struct Ports {
    pub host: Host,
    /// A VM's entry is changed only by the holder of its turn.
    held: Mutex<HashMap<VmId, Vec<Held>>>,
    /// Told when a port has been released.
    released: watch::Sender<()>,
}

/// A port with its listener, or with why it has none. Dropping it ends its connections.
pub(crate) struct Held {
    pub published: Published,
    listening: Result<Listening>,
}

impl Published {
    /// What a fork asks for: the same, on a host port of its own.
    pub fn for_fork(&self) -> Publish {
        Publish { port: self.port, host_port: None, host_address: self.host_address }
    }

    pub fn satisfies(&self, wish: &Publish) -> bool {
        (self.port, self.host_address) == (wish.port, wish.host_address)
            && wish.host_port.is_none_or(|host_port| host_port == self.host_port)
    }
}

impl Ports {
    /// Call it once the ports are in the VM's record.
    pub fn keep(&self, vm: &VmId, ports: Vec<Held>) {
        if !ports.is_empty() {
            locked(&self.held).entry(vm.clone()).or_default().extend(ports);
        }
    }

    /// Returns once the host's ports are free.
    pub async fn release(&self, vm: &VmId, which: impl Fn(&Published) -> bool) {
        {
            let mut held = locked(&self.held);
            let Some(ports) = held.get_mut(vm) else { return };
            ports.retain(|port| !which(&port.published));
            if ports.is_empty() {
                held.remove(vm);
            }
        }
        self.released.send_replace(());
        self.host.settle().await;
    }

    pub fn is_published(&self, vm: &VmId, port: NonZeroU16) -> bool {
        locked(&self.held).get(vm).into_iter().flatten().any(|held| held.published.port == port)
    }

    pub async fn until_unpublished(&self, vm: &VmId, port: NonZeroU16) {
        // The sender lives as long as `self`.
        let _ = self.released.subscribe().wait_for(|()| !self.is_published(vm, port)).await;
    }

    pub fn describe(&self, vm: &VmId, published: &Published) -> Port {
        let held = locked(&self.held);
        let port = held.get(vm).into_iter().flatten().find(|port| port.published == *published);
        let Published { port: guest_port, host_port, host_address } = *published;
        Port {
            port: guest_port.get(),
            host_port: host_port.get(),
            host_address,
            url: listener_url(host_address, host_port.get()),
            error: port
                .and_then(|port| port.listening.as_ref().err())
                .map(|error| format!("{error}; the daemon keeps trying to get it back")),
        }
    }

    fn holder(&self, host_port: Option<NonZeroU16>) -> Option<VmId> {
        let holds = |port: &Held| Some(port.published.host_port) == host_port && port.listening.is_ok();
        locked(&self.held).iter().find(|(_, ports)| ports.iter().any(holds)).map(|(vm, _)| vm.clone())
    }
}

pub(crate) fn check_count(count: usize) -> Result<()> {
    if count > MAX_PUBLISHED_PORTS {
        return Err(Error::bad_request(format!("a VM publishes at most {MAX_PUBLISHED_PORTS} ports")));
    }
    Ok(())
}

/// Listens on all, or on none.
pub(crate) async fn open(daemon: &Arc<Daemon>, vm: &VmId, wishes: &[Publish]) -> Result<Vec<Held>> {
    check_count(wishes.len())?;
    let mut ports = Vec::new();
    for wish in wishes {
        ports.push(open_one(daemon, vm, *wish).await?);
    }
    Ok(ports)
}

async fn open_one(daemon: &Arc<Daemon>, vm: &VmId, wish: Publish) -> Result<Held> {
    let Publish { port, host_port, host_address } = wish;
    let bound = daemon.ports.host.bind(host_address, host_port).await.map_err(|error| {
        let holder = daemon.ports.holder(host_port).and_then(|holder| daemon.vm(holder.as_str()).ok());
        match holder.filter(|_| error.code == Code::PortInUse) {
            Some(holder) => Error::new(error.code, format!("{error} by the VM {}", holder.label())),
            None => error,
        }
    })?;
    let published = Published { port, host_port: bound.port, host_address };
    let (daemon, vm) = (daemon.clone(), vm.clone());
    let listening =
        bound.serve(MAX_PORT_CONNECTIONS, move |client| carry(daemon.clone(), vm.clone(), port, client));
    Ok(Held { published, listening: Ok(listening) })
}

async fn carry(daemon: Arc<Daemon>, vm: VmId, port: NonZeroU16, mut client: Client) {
    reset_on_close(&client, true);
    if let Ok(tunnel) = Tunnel::open(&daemon, vm.as_str(), port).await
        && tunnel.carry(&mut client).await.is_ok()
    {
        reset_on_close(&client, false);
    }
}

/// Listens again on the ports that the last daemon published. Call it before any verb.
pub(crate) async fn restore(daemon: &Arc<Daemon>) -> Result<()> {
    for vm in daemon.database.vms_with_ports()? {
        restore_of(daemon, &vm).await;
    }
    Ok(())
}

pub(crate) async fn restore_of(daemon: &Arc<Daemon>, vm: &crate::database::VmRecord) {
    for published in vm.ports.iter().copied() {
        let port = reopen(daemon, &vm.id, published).await;
        if let Err(error) = &port.listening {
            log(format_args!("cannot publish port {} of {} again: {error}", published.port, vm.label()));
            tokio::spawn(reclaim(daemon.clone(), vm.id.clone(), published));
        }
        daemon.ports.keep(&vm.id, vec![port]);
    }
}

async fn reopen(daemon: &Arc<Daemon>, vm: &VmId, published: Published) -> Held {
    let wish = Publish { host_port: Some(published.host_port), ..published.for_fork() };
    open_one(daemon, vm, wish).await.unwrap_or_else(|error| Held { published, listening: Err(error) })
}

/// Goes on until the port is back, or is no longer published.
async fn reclaim(daemon: Arc<Daemon>, vm: VmId, published: Published) {
    let is_lost = |port: &Held| port.published == published && port.listening.is_err();
    loop {
        tokio::time::sleep(RECLAIM_INTERVAL).await;
        let _turn = daemon.queues.alone(vm.as_str()).await;
        if !locked(&daemon.ports.held).get(&vm).is_some_and(|ports| ports.iter().any(is_lost)) {
            return;
        }
        let reopened = reopen(&daemon, &vm, published).await;
        let mut held = locked(&daemon.ports.held);
        if let Some(port) = held.get_mut(&vm).into_iter().flatten().find(|port| is_lost(port)) {
            *port = reopened;
        }
    }
}
