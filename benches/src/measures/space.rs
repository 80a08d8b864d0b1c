//! What VMs take of the host's memory and disk, by the host's own count.

use anyhow::Result;
use ramet_protocol::size::{GIB, MIB};
use tempfile::TempDir;

use super::steps;
use crate::files::{self, Usage};
use crate::host::steady_available_memory;
use crate::lab::Lab;
use crate::products::ramet::Ramet;
use crate::products::vm::Vm;
use crate::race::once;
use crate::report::{Row, Target, Unit};
use crate::timeline::Stopwatch;

const IDLE_FORKS: usize = 100;

pub fn idle_forks(lab: &Lab) -> Vec<Row> {
    let [each] = once(|| {
        let mut parent = steps::ramet_guest(lab, "256M")?;
        let before = steady_available_memory()?;
        let (mut children, _) = parent.fork_many(IDLE_FORKS)?;
        for child in &children {
            steps::first_command(child, &mut Stopwatch::start())?;
        }
        children.iter_mut().chain([&mut parent]).try_for_each(Vm::settle)?;
        Ok([(before as f64 - steady_available_memory()? as f64) / MIB as f64 / IDLE_FORKS as f64])
    });
    vec![Row::alone("memory of each of 100 idle forks", Unit::Mebibytes, &each, Target::Under(5.0))]
}

pub fn snapshot(lab: &Lab) -> Vec<Row> {
    let [warm, cold] = once(|| {
        let mut vm = steps::ramet_guest(lab, "256M")?;
        let first = vm.snapshot()?;
        let warm = written_after_change(lab, &mut vm, &first)?;
        let last = vm.snapshot()?;
        vm.suspend()?;
        files::evict(vm.dir())?;
        steps::resume(lab, &mut vm)?;
        // Pages that were only read must not count as changed.
        steps::work(lab, &vm, "sum 128M")?;
        Ok([warm, written_after_change(lab, &mut vm, &last)?])
    });
    let target = Target::Under(24.0);
    vec![
        Row::alone("written by a snapshot after changing 8 MiB", Unit::Mebibytes, &warm, target),
        Row::alone("the same, after a cold resume and reading 128 MiB", Unit::Mebibytes, &cold, target),
    ]
}

fn written_after_change(lab: &Lab, vm: &mut Ramet, last_snapshot: &TempDir) -> Result<f64> {
    steps::settle(lab, vm)?;
    let before = Usage::of(&[vm.dir(), last_snapshot.path()])?;
    steps::work(lab, vm, "dirty 8M")?;
    let snapshot = vm.snapshot()?;
    Ok(Usage::of(&[vm.dir(), snapshot.path()])?.bytes_not_in(&before) as f64 / MIB as f64)
}

pub fn free(lab: &Lab) -> Vec<Row> {
    let cases = [("free-booted", "", false), ("free-forked", ", after a fork whose child is gone", true)];
    let mut rows = Vec::new();
    for (_, title, forks) in cases.into_iter().filter(|(name, ..)| lab.wants(name)) {
        let [returned, kept] = once(|| free_a_gibibyte(lab, forks));
        let measure = format!("the host gets back, of 1 GiB freed{title}");
        rows.push(Row::alone(measure, Unit::Percent, &returned, Target::AtLeast(90.0)));
        rows.push(Row::alone(
            "the next snapshot holds, of that 1 GiB",
            Unit::Percent,
            &kept,
            Target::Under(10.0),
        ));
    }
    rows
}

/// How much the host gets back and how much the next snapshot holds, each against a guest that never
/// used the memory.
fn free_a_gibibyte(lab: &Lab, forks: bool) -> Result<[f64; 2]> {
    let snapshot_bytes = |vm: &Ramet| anyhow::Ok(Usage::of(&[vm.snapshot()?.path()])?.bytes());
    let percent = |more: u64, less: u64| 100.0 * (more as f64 - less as f64) / GIB as f64;
    let unused = snapshot_bytes(&steps::ramet_guest(lab, "0")?)?;

    let mut vm = steps::ramet_guest(lab, "0")?;
    let before = steady_available_memory()?;
    steps::work(lab, &vm, "fill 1G")?;
    if forks {
        steps::fork(lab, &mut vm)?;
        steps::settle(lab, &mut vm)?;
    }
    steps::work(lab, &vm, "fill 0")?;
    // The guest reports its free pages in several passes, and only then can the VMM finish.
    steady_available_memory()?;
    steps::settle(lab, &mut vm)?;
    let after = steady_available_memory()?;
    Ok([100.0 - percent(before, after), percent(snapshot_bytes(&vm)?, unused)])
}
