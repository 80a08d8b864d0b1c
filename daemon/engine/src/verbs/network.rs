//! Publishing ports and changing the policy, of a VM in any state.

use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::{ChangePolicy, Code, Policy, Port, PortList, Publish};
use tracing::warn;

use crate::ports;
use crate::state::Core;
use crate::vm_lock::VmLock;

/// A port that is already published as asked stays as it is.
pub async fn publish(core: Arc<Core>, vm: String, request: Publish) -> Result<Port> {
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let what = format!("cannot publish port {} of {}", request.port, lock.vm.label());
    if let Some(published) = lock.vm.ports.iter().find(|published| published.satisfies(&request)) {
        return Ok(core.ports.describe(&lock.vm.id, published));
    }
    ports::check_count(lock.vm.ports.len() + 1).context(&what)?;
    let opened = ports::open(&core, &lock.vm.id, &[request]).await.context(&what)?;
    let published = opened[0].published;
    // This replaces a recorded port that had lost the same host port.
    lock.vm
        .ports
        .retain(|old| (old.host_address, old.host_port) != (published.host_address, published.host_port));
    lock.vm.ports.push(published);
    lock.save().context(&what)?;
    core.ports.release(&core.host, &lock.vm.id, |old| !lock.vm.ports.contains(old)).await;
    core.ports.keep(&lock.vm.id, opened);
    core.database.sync().await.context(what)?;
    Ok(core.ports.describe(&lock.vm.id, &published))
}

/// Closes every host port that leads to this port of the guest, and returns those that are left.
pub async fn unpublish(core: Arc<Core>, vm: String, port: u16) -> Result<PortList> {
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let what = format!("cannot unpublish port {port} of {}", lock.vm.label());
    let before = lock.vm.ports.len();
    lock.vm.ports.retain(|published| published.port.get() != port);
    // To succeed would leave a port open for someone who gave the host's number by mistake.
    if lock.vm.ports.len() == before {
        return Err(Error::new(Code::NotFound, format!("{what}: the guest's port {port} is not published")));
    }
    lock.save().context(&what)?;
    core.ports.release(&core.host, &lock.vm.id, |published| published.port.get() == port).await;
    core.database.sync().await.context(what)?;
    Ok(PortList { ports: lock.describe().ports })
}

/// Returns once the new policy is in force and safe on disk.
pub async fn change_policy(core: Arc<Core>, vm: String, change: ChangePolicy) -> Result<Policy> {
    let mut lock = VmLock::acquire(&core, &vm).await?;
    let what = format!("cannot change the network of {}", lock.vm.label());
    let old = lock.vm.settings.policy.clone();
    let new = old.with(&change).map_err(Error::bad_request).context(&what)?;
    if let Err(error) = set_policy(&mut lock, &new).await {
        set_policy(&mut lock, &old).await.unwrap_or_else(|error| warn!("{error}"));
        // A VMM that timed out may have taken the new policy after all.
        if let Some(vmm) = lock.process() {
            lock.retry_policy(vmm.vmm());
        }
        return Err(error).context(what);
    }
    Ok(new)
}

/// The record comes first: whoever starts or adopts the VM's process goes by it.
async fn set_policy(lock: &mut VmLock, policy: &Policy) -> Result<()> {
    lock.vm.settings.policy = policy.clone();
    lock.save()?;
    let recorded = lock.core.database.sync();
    if let Some(vmm) = lock.process() {
        vmm.enforce(policy).await?;
    }
    recorded.await
}
