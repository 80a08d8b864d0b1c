//! Publishing ports and changing the policy, of a VM in any state.

use std::sync::Arc;

use ramet_protocol::api::{ChangePolicy, Code, Policy, Port, PortList, Publish};

use crate::error::{Context, Error, Result};
use crate::turn::Turn;
use crate::{Daemon, log, ports};

/// A port that is already published as asked stays as it is.
pub async fn publish(daemon: Arc<Daemon>, vm: String, wish: Publish) -> Result<Port> {
    let mut turn = daemon.turn(&vm).await?;
    let what = format!("cannot publish port {} of {}", wish.port, turn.vm.label());
    if let Some(published) = turn.vm.ports.iter().find(|published| published.satisfies(&wish)) {
        return Ok(daemon.describe_port(&turn.vm, published));
    }
    ports::check_count(turn.vm.ports.len() + 1).context(&what)?;
    let opened = ports::open(&daemon, &turn.vm.id, &[wish]).await.context(&what)?;
    let published = opened[0].published;
    // One that is recorded and waits to get this host port back gives way.
    turn.vm
        .ports
        .retain(|old| (old.host_address, old.host_port) != (published.host_address, published.host_port));
    turn.vm.ports.push(published);
    turn.save().context(&what)?;
    daemon.ports.release(&turn.vm.id, |old| !turn.vm.ports.contains(old)).await;
    daemon.ports.keep(&turn.vm.id, opened);
    daemon.database.sync().await.context(what)?;
    Ok(daemon.describe_port(&turn.vm, &published))
}

/// Closes every host port that leads to this port of the guest, and returns those that are left.
pub async fn unpublish(daemon: Arc<Daemon>, vm: String, port: u16) -> Result<PortList> {
    let mut turn = daemon.turn(&vm).await?;
    let what = format!("cannot unpublish port {port} of {}", turn.vm.label());
    let before = turn.vm.ports.len();
    turn.vm.ports.retain(|published| published.port.get() != port);
    // To succeed would leave a port open for someone who gave the host's number by mistake.
    if turn.vm.ports.len() == before {
        return Err(Error::new(Code::NotFound, format!("{what}: the guest's port {port} is not published")));
    }
    turn.save().context(&what)?;
    daemon.ports.release(&turn.vm.id, |published| published.port.get() == port).await;
    daemon.database.sync().await.context(what)?;
    Ok(PortList { ports: turn.describe().ports })
}

/// Returns once the new policy is in force and safe on disk.
pub async fn change_policy(daemon: Arc<Daemon>, vm: String, change: ChangePolicy) -> Result<Policy> {
    let mut turn = daemon.turn(&vm).await?;
    let what = format!("cannot change the network of {}", turn.vm.label());
    let old = turn.vm.settings.policy.clone();
    let new = old.with(&change).map_err(Error::bad_request).context(&what)?;
    if let Err(error) = set_policy(&mut turn, &new).await {
        set_policy(&mut turn, &old).await.unwrap_or_else(log);
        // A VMM that was given up on may have taken the new one after all.
        turn.process().into_iter().for_each(|vmm| turn.insist_on_policy(vmm));
        return Err(error).context(what);
    }
    Ok(new)
}

/// The record comes first: whoever starts or adopts the VM's process goes by it.
async fn set_policy(turn: &mut Turn, policy: &Policy) -> Result<()> {
    turn.vm.settings.policy = policy.clone();
    turn.save()?;
    let recorded = turn.daemon.database.sync();
    if let Some(vmm) = turn.process() {
        vmm.enforce(policy).await?;
    }
    recorded.await
}
