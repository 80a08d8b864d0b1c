//! Each way in which a user starts a VM through the daemon, against Firecracker's restore.

use anyhow::{Result, ensure};
use ramet_protocol::api::DEBIAN_IMAGE;
use ramet_protocol::size::{MIB, Size};
use serde_json::{Value, json};

use super::steps::{self, GUEST, SMALL_GUEST};
use super::targets::{API, FIRECRACKER, HALF};
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::firecracker::Firecracker;
use crate::products::product::FirecrackerMode;
use crate::products::vm::{AnyVm, Vm};
use crate::race::{Contestant, Trial, once, race_trials, trial};
use crate::report::{Row, Target, Unit};
use crate::timeline::Stopwatch;
use crate::usage;

/// A way to start a VM: its measure, its row, and what sets it up.
pub type StartCase = (&'static str, &'static str, fn(&Lab) -> Result<Trial<'_>>);

pub fn from_saved_state(lab: &Lab) -> Vec<Row> {
    let ways: [StartCase; 3] = [
        ("resume", "resume", |lab| resumes(lab, steps::standard_guest(lab, API, "1M")?)),
        ("rollback", "rollback", rollbacks),
        ("create-snapshot", "create from a snapshot", |lab| creates(lab, steps::idle_snapshot(lab)?)),
    ];
    beside_firecracker(lab, &ways, || resumes(lab, steps::guest(lab, FIRECRACKER, GUEST, "1M")?))
}

pub fn create_default(lab: &Lab) -> Vec<Row> {
    let way: StartCase =
        ("create-default", "create with no options, 512 MiB guest", |lab| creates(lab, json!({})));
    let mut rows = beside_firecracker(lab, &[way], || {
        restores_once_booted(
            lab,
            Firecracker::prepare(lab, SMALL_GUEST, lab.scratch(), FirecrackerMode::Plain)?,
        )
    });
    let [memory] = once(|| {
        steps::rest(lab)?;
        Ok([usage::memory_of_tree(lab.daemon()?.pid())? as f64 / MIB as f64])
    });
    let measure = "memory of the daemon and of the processes that it keeps ready";
    rows.push(Row::alone(measure, Unit::Mebibytes, &memory, Target::None));
    rows
}

pub fn create_debian(lab: &Lab) -> Vec<Row> {
    let way: StartCase = ("create-debian", "create with the image debian", |lab| {
        lab.daemon()?.pull(DEBIAN_IMAGE)?;
        creates(lab, json!({"image": DEBIAN_IMAGE}))
    });
    beside_firecracker(lab, &[way], || {
        let image = lab.daemon()?.pull(DEBIAN_IMAGE)?;
        let vm = Firecracker::with_image(lab, GUEST, lab.scratch(), FirecrackerMode::Plain, &image)?;
        // The daemon gives a VM a disk of the default image's size.
        vm.grow_disk(Size(lab.image.metadata()?.len()))?;
        restores_once_booted(lab, vm)
    })
}

/// Races those of `ways` that are wanted against one series of Firecracker's.
pub fn beside_firecracker<'a>(
    lab: &'a Lab,
    ways: &[StartCase],
    firecracker: impl FnOnce() -> Result<Trial<'a>>,
) -> Vec<Row> {
    let ways: Vec<_> = ways.iter().filter(|(name, ..)| lab.wants(name)).collect();
    let mut contestants: Vec<_> =
        ways.iter().map(|(.., set_up)| Contestant::new(API.name(), set_up(lab))).collect();
    if lab.has(FIRECRACKER) {
        contestants.push(Contestant::new(FIRECRACKER.name(), firecracker()));
    }
    let times = race_trials(lab.runs, &mut contestants);
    let row =
        |((_, title, _), ours): (&&StartCase, _)| Row::versus(*title, ours, times.get(ways.len()), HALF);
    ways.iter().zip(&times).map(row).collect()
}

fn resumes<'a>(lab: &'a Lab, mut vm: AnyVm<'a>) -> Result<Trial<'a>> {
    steps::prepare_resumes(lab, &mut *vm)?;
    Ok(trial(move || steps::resume_and_suspend(lab, &mut *vm)))
}

/// The snapshot is taken once the guest has nothing left to do.
fn restores_once_booted<'a>(lab: &'a Lab, mut vm: Firecracker<'a>) -> Result<Trial<'a>> {
    steps::boot(lab, &mut vm)?;
    steps::rest(lab)?;
    resumes(lab, Box::new(vm))
}

fn rollbacks(lab: &Lab) -> Result<Trial<'_>> {
    let mut vm = steps::daemon_guest(lab, "1M")?;
    let request = vm.snapshot()?;
    after_one_run(trial(move || {
        let saved = vm.load("sample")?;
        vm.load("dirty 1M")?;
        vm.settle()?;
        steps::rest(lab)?;
        let watch = Stopwatch::start();
        vm.post("rollback", request.clone())?;
        let time = steps::first_answer(lab, "rollback", watch, &vm)?;
        ensure!(vm.load("sample")? == saved, "the rollback did not undo a change");
        Ok(time)
    }))
}

/// From the second create on.
fn creates(lab: &Lab, request: Value) -> Result<Trial<'_>> {
    let daemon = lab.daemon()?;
    after_one_run(trial(move || {
        steps::rest(lab)?;
        steps::boot(lab, &mut DaemonVm::new(daemon, request.clone()))
    }))
}

fn after_one_run(mut trial: Trial<'_>) -> Result<Trial<'_>> {
    trial()?;
    Ok(trial)
}
