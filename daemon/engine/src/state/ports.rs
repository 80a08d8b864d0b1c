//! The listeners of the published ports.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::sync::Mutex;

use ramet_base::error::Result;
use ramet_base::host::{Host, Listening};
use ramet_base::locked;
use ramet_protocol::api::{Port, VmId, listener_url};
use ramet_store::Published;
use tokio::sync::watch;

#[derive(Default)]
pub struct Ports {
    /// A VM's entry is changed only by the holder of its lock.
    pub held: Mutex<HashMap<VmId, Vec<OpenPort>>>,
    /// Notified when a port has been released.
    released: watch::Sender<()>,
}

/// A port with its listener, or with why it has none. Dropping it ends its connections.
pub struct OpenPort {
    pub published: Published,
    pub listening: Result<Listening>,
}

impl Ports {
    /// Keeps these ports open. Call it once they are in the VM's record.
    pub fn keep(&self, vm: &VmId, ports: Vec<OpenPort>) {
        if !ports.is_empty() {
            locked(&self.held).entry(vm.clone()).or_default().extend(ports);
        }
    }

    /// Closes the VM's ports that `which` selects, and returns once they are free on the host.
    pub async fn release(&self, host: &Host, vm: &VmId, which: impl Fn(&Published) -> bool) {
        {
            let mut held = locked(&self.held);
            let Some(ports) = held.get_mut(vm) else { return };
            ports.retain(|port| !which(&port.published));
            if ports.is_empty() {
                held.remove(vm);
            }
        }
        self.released.send_replace(());
        host.settle().await;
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

    pub fn holder(&self, host_port: Option<NonZeroU16>) -> Option<VmId> {
        let holds = |port: &OpenPort| Some(port.published.host_port) == host_port && port.listening.is_ok();
        locked(&self.held).iter().find(|(_, ports)| ports.iter().any(holds)).map(|(vm, _)| vm.clone())
    }
}
