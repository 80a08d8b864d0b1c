//! Boot and resume through the VMM's socket, and the daemon's limits on hardware.

use std::time::Instant;

use anyhow::{Result, ensure};
use ramet_protocol::size::{GIB, Size};
use serde_json::json;

use super::steps::{self, GUEST, SMALL_GUEST, contestants, millis};
use super::targets::{FIRECRACKER, LEVEL};
use crate::files;
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::product::Product;
use crate::products::product::QemuRam;
use crate::products::vm::{AnyVm, Vm};
use crate::race::{Contestant, race};
use crate::report::{Row, Series, Target, Unit};

pub const SIZES: [Size; 2] = [Size(4 * GIB), SMALL_GUEST];
const READ_WORKING_SET: &str = "sum 128M";

pub fn boot_beside_qemu(lab: &Lab) -> Vec<Row> {
    let times = boots(lab, Product::Qemu(QemuRam::Migrated), SMALL_GUEST);
    vec![Row::times("boot, 512 MiB guest", &times, 1, Target::RatioAtMost(1.0))]
}

pub fn boot(lab: &Lab) -> Vec<Row> {
    vec![Row::times("boot", &boots(lab, FIRECRACKER, GUEST), 1, LEVEL)]
}

fn boots(lab: &Lab, peer: Product, memory: Size) -> Vec<Series> {
    let boot = |product: Product| steps::boot(lab, &mut *product.prepare(lab, memory, lab.scratch())?);
    // The first boot brings the program into the page cache.
    let mut contestants = contestants(lab, &[Product::Ramet, peer], |product| boot(product).map(|_| product));
    let [times] = race(lab.runs, &mut contestants, |product| Ok([boot(*product)?]));
    times
}

pub fn resume_beside_qemu(lab: &Lab) -> Vec<Row> {
    let products = [Product::Ramet, Product::Qemu(QemuRam::Migrated), Product::Qemu(QemuRam::Mapped)];
    let times = resumes(lab, contestants(lab, &products, |product| suspended(lab, product, SMALL_GUEST)));
    let row = |other, target| Row::times("resume, 512 MiB guest", &times, other, target);
    let mut rows = vec![row(1, Target::RatioAtMost(1.0 / 3.0))];
    rows.extend((times.len() > 2).then(|| row(2, Target::None)));
    rows
}

pub fn resume_by_size(lab: &Lab) -> Vec<Row> {
    let contestants =
        SIZES.map(|size| Contestant::new(size.to_string(), suspended(lab, Product::Ramet, size)));
    vec![Row::times("resume, 4 GiB guest", &resumes(lab, contestants.into()), 1, Target::RatioAtMost(1.5))]
}

fn suspended(lab: &Lab, product: Product, memory: Size) -> Result<AnyVm<'_>> {
    let mut vm = steps::guest(lab, product, memory, "1M")?;
    steps::prepare_resumes(lab, &mut *vm)?;
    Ok(vm)
}

fn resumes(lab: &Lab, mut contestants: Vec<Contestant<AnyVm>>) -> Vec<Series> {
    let [times] = race(lab.runs, &mut contestants, |vm| Ok([steps::resume_and_suspend(lab, &mut **vm)?]));
    times
}

pub fn cold_resume(lab: &Lab) -> Vec<Row> {
    let directory = lab.slow_dir();
    let trial = |(vm, checksum): &mut (AnyVm, String)| {
        files::evict(vm.dir())?;
        let resumed = steps::resume(lab, &mut **vm)?;
        let start = Instant::now();
        ensure!(vm.load(READ_WORKING_SET)? == *checksum, "the resumed guest's memory is wrong");
        let time = resumed + millis(start.elapsed());
        vm.suspend()?;
        Ok([time])
    };
    let mut contestants = contestants(lab, &[Product::Ramet, FIRECRACKER], |product| {
        let mut vm = product.prepare(lab, GUEST, &directory)?;
        steps::bring_up(lab, &mut *vm, "256M")?;
        let checksum = vm.load(READ_WORKING_SET)?;
        vm.suspend()?;
        let mut state = (vm, checksum);
        // The cycle in which Ramet learns the working set.
        trial(&mut state)?;
        Ok(state)
    });
    let [times] = race(lab.runs, &mut contestants, trial);
    vec![Row::times("resume from a cold disk, then read 128 MiB", &times, 1, Target::RatioAtMost(0.5))]
}

pub fn through_daemon(lab: &Lab) -> Vec<Row> {
    let trial = || {
        let mut vm = DaemonVm::new(lab.daemon()?, json!({}));
        steps::rest(lab)?;
        let create = steps::boot(lab, &mut vm)?;
        vm.suspend()?;
        Ok([create, steps::resume_and_suspend(lab, &mut vm)?])
    };
    // The first create brings the kernel and the image into the data directory.
    let [create, resume] = race(lab.runs, &mut [Contestant::new("Ramet", trial())], |_| trial());
    let row = |verb, times: &[Series], limit| {
        let measure = format!("{verb} through the daemon, 512 MiB guest");
        Row::alone(measure, Unit::Milliseconds, times, Target::UnderOnHardware(limit))
    };
    vec![row("create", &create, 500.0), row("resume", &resume, 100.0)]
}
