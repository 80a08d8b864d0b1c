//! Many VMs at once, until the last has answered.

use anyhow::Result;

use super::restore::{StartCase, beside_firecracker};
use super::steps::{self, GUEST, at_once};
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::firecracker::Firecracker;
use crate::products::product::FirecrackerMode;
use crate::products::vm::Vm;
use crate::race::{Trial, trial};
use crate::report::Row;
use crate::timeline::Stopwatch;

const COUNT: usize = 100;

pub fn run(lab: &Lab) -> Vec<Row> {
    let ways: [StartCase; 2] = [
        ("burst-snapshot", "100 VMs from one snapshot, until the last answers", creates),
        ("burst-fork", "a fork of 100, until the last answers", forks),
    ];
    beside_firecracker(lab, &ways, || restores(lab))
}

fn creates(lab: &Lab) -> Result<Trial<'_>> {
    let daemon = lab.daemon()?;
    let request = steps::idle_snapshot(lab)?;
    Ok(trial(move || {
        let vms = (0..COUNT).map(|_| DaemonVm::new(daemon, request.clone())).collect();
        steps::rest(lab)?;
        until_all_answer(lab, "100 creates", Stopwatch::start(), vms, Vm::boot)
    }))
}

fn forks(lab: &Lab) -> Result<Trial<'_>> {
    let mut parent = steps::daemon_guest(lab, "1M")?;
    Ok(trial(move || {
        steps::prepare_fork(lab, &mut parent)?;
        let mut watch = Stopwatch::start();
        let (children, _) = parent.fork_many(COUNT)?;
        watch.lap("reply");
        until_all_answer(lab, "fork of 100", watch, children, |_| Ok(()))
    }))
}

fn restores(lab: &Lab) -> Result<Trial<'_>> {
    let mut origin = Firecracker::prepare(lab, GUEST, lab.scratch(), FirecrackerMode::Plain)?;
    steps::bring_up(lab, &mut origin, "1M")?;
    origin.suspend()?;
    Ok(trial(move || {
        let vms = (0..COUNT).map(|_| origin.copy()).collect::<Result<_>>()?;
        steps::rest(lab)?;
        until_all_answer(lab, "100 restores", Stopwatch::start(), vms, Vm::resume)
    }))
}

/// Starts each VM and runs its first command, all at once, and then ends them off the clock.
fn until_all_answer<'a, V: Vm<'a>>(
    lab: &Lab,
    name: &str,
    mut watch: Stopwatch,
    mut vms: Vec<V>,
    start: impl Fn(&mut V) -> Result<()> + Sync,
) -> Result<f64> {
    at_once(&mut vms, |vm| {
        start(vm)?;
        steps::first_command(vm, &mut Stopwatch::start())
    })?;
    watch.lap("answers");
    let time = lab.record(steps::step(lab, vms[0].name(), name, watch));
    at_once(vms, |vm| {
        drop(vm);
        Ok(())
    })?;
    Ok(time)
}
