//! Fork: N new VMs from one, all or none. The forks run, whatever state their parent is in.

use std::sync::Arc;

use futures_util::future::join_all;
use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::SharedLock;
use ramet_machine::{Vmm, network};
use ramet_protocol::api::{ForkVm, Forks, VmState};
use ramet_protocol::limits::MAX_FORK_COUNT;
use ramet_protocol::vmm::{Child, Fork, Forked};
use ramet_store::{Attempt, Published, Settings, SnapshotRecord, VmRecord};
use tokio::time::Instant;

use super::materialize;
use crate::launch::{DurableWith, Source, bring_up, make_all, settle};
use crate::memory::admission;
use crate::replace::successor;
use crate::state::Core;
use crate::vm_lock::VmLock;
use crate::{describe, ports};

pub async fn fork(core: Arc<Core>, vm: String, request: ForkVm, attempt: Attempt) -> Result<Forks> {
    fork_adapted(core, vm, request, attempt, |_| {}).await
}

/// `adapt` changes the settings that the forks inherit.
pub async fn fork_adapted(
    core: Arc<Core>,
    vm: String,
    request: ForkVm,
    attempt: Attempt,
    adapt: impl FnOnce(&mut Settings),
) -> Result<Forks> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORK_COUNT).contains(&count) {
        return Err(Error::bad_request(format!("a fork makes 1 to {MAX_FORK_COUNT} VMs, not {count}")));
    }
    if let Some(forks) = made_before(&core, count, &attempt)? {
        return Ok(forks);
    }
    match &request.from {
        Some(from) => materialize::vm_and_snapshot(&core, &vm, from).await?,
        None => materialize::vm(&core, &vm).await?,
    }
    let mut parent = VmLock::acquire(&core, &vm).await?;
    let began = Instant::now();
    parent.mark_used()?;
    let parent_id = parent.vm.id.clone();
    let what = format!("cannot fork {}", parent.vm.label());
    let past = match &request.from {
        Some(from) => Some(own_snapshot(&parent, from).await.context(&what)?),
        None => None,
    };
    let past = past.as_ref().map(|(snapshot, _held)| snapshot);
    let mut settings =
        past.map_or(parent.vm.settings.clone(), |past| successor::settings_at(&parent.vm, past));
    adapt(&mut settings);
    let reserved = core.budgets.reserve_forks(&parent.vm, count).context(&what)?;
    let wanted_ports: Vec<_> = parent.vm.ports.iter().map(Published::for_fork).collect();
    let mut children = Vec::new();
    let mut listeners = Vec::new();
    for index in 0..count {
        let mut child = VmRecord::new(attempt.vm_id(index), None, settings.clone());
        child.snapshot_id = past.map(|past| past.id.clone());
        let ports = ports::open(&core, &child.id, &wanted_ports).await.context(&what)?;
        child.ports = ports.iter().map(|port| port.published).collect();
        listeners.push(ports);
        children
            .push(VmLock::for_new_vm(&core, VmRecord { parent_id: Some(parent_id.clone()), ..child }).await);
    }
    let make = async {
        match (past, parent.process()) {
            (Some(past), _) => {
                drop(parent);
                start_all(&children, || Source::snapshot(&core, past)).await.map(|()| None)
            }
            (None, Some(vmm)) => fork_running(parent, &vmm, &children).await.map(Some),
            (None, None) => fork_at_rest(&parent, &children).await.map(|()| None),
        }
    };
    let pause_micros = make_all(&core, &children, DurableWith::Folders, make).await.context(what)?;
    if let Some(reserved) = reserved {
        reserved.keep();
    }
    for (child, ports) in children.iter().zip(listeners) {
        core.ports.keep(&child.vm.id, ports);
    }
    core.journal.metrics.took("fork", began);
    Ok(Forks { vm_id: parent_id, forks: children.iter().map(VmLock::describe).collect(), pause_micros })
}

/// The forks of an earlier try whose reply was lost.
fn made_before(core: &Core, count: u32, attempt: &Attempt) -> Result<Option<Forks>> {
    let ids = (0..count).filter(|_| attempt.is_retry()).map(|index| attempt.vm_id(index));
    let forks = ids.filter_map(|id| core.database.vm(id.as_str()).transpose()).collect::<Result<Vec<_>>>()?;
    let Some(vm_id) = forks.first().and_then(|fork| fork.parent_id.clone()) else { return Ok(None) };
    Ok(Some(Forks {
        vm_id,
        forks: forks.into_iter().map(|fork| describe::vm(core, fork)).collect(),
        pause_micros: None,
    }))
}

/// Returns how long the parent was paused, in microseconds.
async fn fork_running(parent: VmLock, vmm: &Vmm, children: &[VmLock]) -> Result<u64> {
    let child = |lock: &VmLock| {
        let paths = lock.core.home.vm_paths(&lock.vm.folder);
        Child { socket: paths.socket, dir: Some(paths.dir), network: network(&lock.vm.settings.policy) }
    };
    let core = parent.core.clone();
    let loan = admission::lend_for_fork(&core, vmm, parent.vm.settings.memory_bytes);
    let request = Fork { children: children.iter().map(child).collect(), to_disk: loan.is_none() };
    let forked: Forked = vmm.fork(request).await?;
    drop(loan);
    // The children need nothing more from the parent, so its next verb need not wait for them.
    drop(parent);
    if forked.pids.len() != children.len() {
        return Err(Error::internal(format!("its VMM made {} forks", forked.pids.len())));
    }
    let greetings = children.iter().zip(forked.pids).map(|(child, pid)| greet(child, pid));
    join_all(greetings).await.into_iter().collect::<Result<()>>()?;
    Ok(forked.seal.pause_micros)
}

async fn greet(child: &VmLock, pid: u32) -> Result<()> {
    let vmm = child.core.machines.attach(pid, child.paths())?;
    settle(child, vmm, child.greeting()).await.context("a fork did not start")
}

/// A folder at rest is as good as a snapshot while its VM's lock is held.
async fn fork_at_rest(parent: &VmLock, children: &[VmLock]) -> Result<()> {
    let has_memory = parent.state_on_disk().await? == VmState::Suspended;
    let locks = &parent.core.locks.vms;
    let overtaking = locks.overtaking(&parent.vm.id);
    let mut started = Box::pin(start_all(children, || Source::Copy { dir: parent.dir(), has_memory }));
    tokio::select! {
        started = &mut started => return started,
        () = overtaking.begun() => {}
    }
    // A kill or a delete of the parent must not wait for a child's VMM that hangs.
    let _hurried: Vec<_> = children.iter().map(|child| locks.overtake(&child.vm.id)).collect();
    started.await
}

async fn start_all(children: &[VmLock], source: impl Fn() -> Source) -> Result<()> {
    join_all(children.iter().map(|child| bring_up(child, source()))).await.into_iter().collect()
}

async fn own_snapshot(parent: &VmLock, from: &str) -> Result<(SnapshotRecord, SharedLock)> {
    let (snapshot, held) = parent.core.use_snapshot(from).await?;
    if snapshot.source_vm_id != parent.vm.id {
        let message =
            format!("{from} was not taken of it; `ramet vm create --snapshot` starts a VM from any");
        return Err(Error::bad_request(message));
    }
    Ok((snapshot, held))
}
