//! Fork: N new VMs from one, all or none. The forks run, whatever state their parent is in.

use std::sync::Arc;

use futures_util::future::join_all;
use ramet_protocol::api::{ForkVm, Forks, VmState};
use ramet_protocol::limits::MAX_FORK_COUNT;
use ramet_protocol::vmm::{Child, Fork, Forked};

use super::launch::{Made, Source, bring_up, make_all, settle};
use super::rollback;
use crate::attempt::Attempt;
use crate::database::{Settings, SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::life::admission;
use crate::ports::{self, Published};
use crate::queue::Shared;
use crate::turn::Turn;
use crate::vmm::{Vmm, network};
use crate::{Daemon, budgets};

pub async fn fork(daemon: Arc<Daemon>, vm: String, request: ForkVm, attempt: Attempt) -> Result<Forks> {
    fork_adapted(daemon, vm, request, attempt, |_| {}).await
}

/// `adapt` changes the settings that the forks inherit.
pub async fn fork_adapted(
    daemon: Arc<Daemon>,
    vm: String,
    request: ForkVm,
    attempt: Attempt,
    adapt: impl FnOnce(&mut Settings),
) -> Result<Forks> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORK_COUNT).contains(&count) {
        return Err(Error::bad_request(format!("a fork makes 1 to {MAX_FORK_COUNT} VMs, not {count}")));
    }
    if let Some(forks) = made_before(&daemon, count, &attempt)? {
        return Ok(forks);
    }
    if let Some(from) = &request.from {
        // The parent's other verbs do not wait for a bucket.
        crate::bucket::snapshots::pull_if_missing(&daemon, from).await?;
    }
    let mut parent = daemon.turn_for_use(&vm).await?;
    let began = std::time::Instant::now();
    parent.mark_used()?;
    let (parent_id, what) = (parent.vm.id.clone(), format!("cannot fork {}", parent.vm.label()));
    let past = match &request.from {
        Some(from) => Some(own_snapshot(&parent, from).await.context(&what)?),
        None => None,
    };
    let past = past.as_ref().map(|(snapshot, _held)| snapshot);
    let mut settings =
        past.map_or(parent.vm.settings.clone(), |past| rollback::settings_at(&parent.vm, past));
    adapt(&mut settings);
    let reserved = budgets::reserve_forks(&daemon, &parent.vm, count).context(&what)?;
    let wishes: Vec<_> = parent.vm.ports.iter().map(Published::for_fork).collect();
    let (mut children, mut listeners) = (Vec::new(), Vec::new());
    for index in 0..count {
        let mut child = VmRecord::new(attempt.vm_id(index), None, settings.clone());
        child.snapshot_id = past.map(|past| past.id.clone());
        let ports = ports::open(&daemon, &child.id, &wishes).await.context(&what)?;
        child.ports = ports.iter().map(|port| port.published).collect();
        listeners.push(ports);
        children.push(daemon.first_turn(VmRecord { parent_id: Some(parent_id.clone()), ..child }).await);
    }
    let make = async {
        match (past, parent.process()) {
            (Some(past), _) => {
                drop(parent);
                start_all(&children, || Source::snapshot(&daemon, past)).await.map(|()| None)
            }
            (None, Some(vmm)) => fork_running(parent, &vmm, &children).await.map(Some),
            (None, None) => fork_at_rest(&parent, &children).await.map(|()| None),
        }
    };
    let pause_micros = make_all(&daemon, &children, Made::WithFolders, make).await.context(what)?;
    reserved.into_iter().for_each(budgets::Reservation::keep);
    children.iter().zip(listeners).for_each(|(child, ports)| daemon.ports.keep(&child.vm.id, ports));
    daemon.metrics.took("fork", began);
    Ok(Forks { vm_id: parent_id, forks: children.iter().map(Turn::describe).collect(), pause_micros })
}

/// The forks of an earlier try whose reply was lost.
fn made_before(daemon: &Daemon, count: u32, attempt: &Attempt) -> Result<Option<Forks>> {
    let ids = (0..count).filter(|_| attempt.is_retry()).map(|index| attempt.vm_id(index));
    let forks =
        ids.filter_map(|id| daemon.database.vm(id.as_str()).transpose()).collect::<Result<Vec<_>>>()?;
    let Some(vm_id) = forks.first().and_then(|fork| fork.parent_id.clone()) else { return Ok(None) };
    Ok(Some(Forks {
        vm_id,
        forks: forks.into_iter().map(|fork| daemon.describe(fork)).collect(),
        pause_micros: None,
    }))
}

/// Returns how long the parent was paused.
async fn fork_running(parent: Turn, vmm: &Vmm, children: &[Turn]) -> Result<u64> {
    let child = |turn: &Turn| {
        let place = turn.daemon.home.place(&turn.vm.folder);
        Child { socket: place.socket, dir: Some(place.dir), network: network(&turn.vm.settings.policy) }
    };
    let daemon = parent.daemon.clone();
    let loan = admission::lend_for_fork(&daemon, vmm, parent.vm.settings.memory_bytes);
    let request = Fork { children: children.iter().map(child).collect(), to_disk: loan.is_none() };
    let forked: Forked = vmm.post("/fork", request).await?;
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

async fn greet(child: &Turn, pid: u32) -> Result<()> {
    let vmm = Vmm::watch(pid, child.place(), child.daemon.slowness())?;
    settle(child, vmm, child.identity()).await.context("a fork did not start")
}

/// A folder at rest is as good as a snapshot while its VM's turn is held.
async fn fork_at_rest(parent: &Turn, children: &[Turn]) -> Result<()> {
    let has_memory = parent.state_on_disk().await? == VmState::Suspended;
    let queues = &parent.daemon.queues;
    let overtaking = queues.overtaking(parent.vm.id.as_str());
    let mut started = Box::pin(start_all(children, || Source::Copy { dir: parent.dir(), has_memory }));
    tokio::select! {
        started = &mut started => return started,
        () = overtaking.begun() => {}
    }
    // A kill or a delete of the parent waits for no child's VMM.
    let _hurried: Vec<_> = children.iter().map(|child| queues.overtake(child.vm.id.as_str())).collect();
    started.await
}

async fn start_all(children: &[Turn], source: impl Fn() -> Source) -> Result<()> {
    join_all(children.iter().map(|child| bring_up(child, source()))).await.into_iter().collect()
}

async fn own_snapshot(parent: &Turn, from: &str) -> Result<(SnapshotRecord, Shared)> {
    let (snapshot, held) = parent.daemon.hold_snapshot(from).await?;
    if snapshot.source_vm_id != parent.vm.id {
        let message =
            format!("{from} was not taken of it; `ramet vm create --snapshot` starts a VM from any");
        return Err(Error::bad_request(message));
    }
    Ok((snapshot, held))
}
