//! Forks of a VM that has been forked before, after its guest has rewritten memory.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use ramet_protocol::size::MIB;

use super::steps::{self, contestants, millis};
use super::targets::{API, HALF, LEVEL, NO_SLOWER, TRACKING_FIRECRACKER};
use crate::lab::Lab;
use crate::products::product::Product;
use crate::products::vm::AnyVm;
use crate::race::{Contestant, race};
use crate::report::{Row, Series, Target, Unit};
use crate::stats::Random;
use crate::usage::ProcessUsage;

pub const NAMES: &[&str] = &[
    "later-16-contiguous",
    "later-16-scattered",
    "later-256-earlier",
    "later-256-scattered",
    "later-256-contiguous",
    "rewrite",
    "stall",
];

const A_TENTH: Target = Target::RatioAtMost(0.1);
/// Twice the largest change, so that a scattered one has a gap after every page.
const IN_USE: &str = "512M";
const REWRITE: &str = "rewrite 256M";
const COPIED_AHEAD: &str = "memory.copiedAheadBytes";

/// A VM that has been forked before, and its last child, which is still alive at the next fork.
struct Family<'a> {
    lab: &'a Lab,
    child: AnyVm<'a>,
    parent: AnyVm<'a>,
    /// Each product's has the same seed, so both wait equally long in a run.
    random: Random,
}

type Families<'a> = [Contestant<Family<'a>>];

pub fn run(lab: &Lab) -> Vec<Row> {
    let families = &mut families(lab);
    let mut rows = Vec::new();
    for (name, title, order) in [
        ("later-16-contiguous", "16 MiB rewritten, contiguous", "dirty 16M"),
        ("later-16-scattered", "16 MiB rewritten, scattered", "scatter 16M"),
    ] {
        if lab.wants(name) {
            let [times, _] = race(lab.long_runs(), families, |family| family.fork_after(order));
            rows.push(Row::times(format!("later fork, {title}"), &times, 1, HALF));
        }
    }
    if lab.wants("later-256-earlier") {
        rows.extend(rewritten_earlier(lab, families));
    }
    if lab.wants("later-256-scattered") {
        let [times, pauses] =
            race(lab.long_runs(), families, |family| family.fork_after("rewrite-scattered 256M"));
        rows.extend(just_now("scattered", &times, &pauses));
    }
    if lab.wants("later-256-contiguous") || lab.wants("rewrite") {
        rows.extend(rewritten_before_and_after(lab, families));
    }
    if lab.wants("stall") {
        let [stalls, times, lost] = race(lab.long_runs(), families, Family::fork_while_churning);
        rows.extend([
            Row::times("longest stall in a fork, while the guest rewrites 512 MiB", &stalls, 1, A_TENTH),
            Row::times("that fork's duration", &times, 1, Target::None),
            Row::times("the work that the guest lost to it", &lost, 1, Target::None),
        ]);
    }
    rows
}

fn families(lab: &Lab) -> Vec<Contestant<Family<'_>>> {
    contestants(lab, &[API, TRACKING_FIRECRACKER], |product| Family::new(lab, product, IN_USE))
}

fn rewritten_earlier(lab: &Lab, families: &mut Families) -> [Row; 3] {
    let [times, cpu, memory] = race(lab.long_runs(), families, Family::fork_after_a_wait);
    [
        Row::times("later fork, 256 MiB rewritten 1 to 10 s earlier", &times, 1, HALF),
        Row::alone("the VMM's CPU time in that wait", Unit::Milliseconds, &cpu, Target::None),
        Row::alone("memory copied ahead in that wait", Unit::Mebibytes, &memory, Target::None),
    ]
}

fn just_now(layout: &str, times: &[Series], pauses: &[Series]) -> [Row; 2] {
    let title = format!("later fork, 256 MiB rewritten just now, {layout}");
    [
        Row::times(&title, times, 1, NO_SLOWER),
        Row::times(format!("pause in a {title}"), pauses, 1, A_TENTH).aside(),
    ]
}

fn rewritten_before_and_after(lab: &Lab, families: &mut Families) -> Vec<Row> {
    let rewrites = lab.wants("rewrite");
    let [times, pauses, parent, child] = race(lab.long_runs(), families, |family| {
        let [time, pause] = family.fork_after(REWRITE)?;
        // A step that is not wanted has no figure, and no row.
        let [parent, child] = if rewrites { family.rewrite_in_both()? } else { [f64::NAN; 2] };
        Ok([time, pause, parent, child])
    });
    let mut rows = Vec::new();
    if lab.wants("later-256-contiguous") {
        rows.extend(just_now("contiguous", &times, &pauses));
    }
    if rewrites {
        rows.push(Row::times("the parent rewrites those 256 MiB after the fork", &parent, 1, LEVEL));
        rows.push(Row::times("the child rewrites them", &child, 1, Target::None));
    }
    rows
}

pub fn while_writing(lab: &Lab) -> Vec<Row> {
    let [pauses, stalls] = race(lab.long_runs(), &mut families(lab), Family::fork_while_trickling);
    vec![
        Row::times("pause in a later fork, 256 MiB changed, still writing", &pauses, 1, A_TENTH),
        Row::times("the longest stall that this guest saw itself", &stalls, 1, Target::None),
    ]
}

pub fn pause_by_change(lab: &Lab) -> Vec<Row> {
    const MEASURE: &str = "pause in a later fork, 1 GiB changed";
    const TARGET: Target = Target::RatioAtMost(2.0);
    let mut family = match Family::new(lab, Product::Ramet, "1G") {
        Ok(family) => family,
        Err(error) => return vec![Row::failed(MEASURE, Unit::Milliseconds, &error, TARGET)],
    };
    let mut contestants =
        [Contestant::new("Ramet", Ok("dirty 1G")), Contestant::new("16 MiB changed", Ok("dirty 16M"))];
    let [_, pauses] = race(lab.long_runs(), &mut contestants, |order| family.fork_after(order));
    vec![Row::times(MEASURE, &pauses, 1, TARGET)]
}

impl<'a> Family<'a> {
    fn new(lab: &'a Lab, product: Product, in_use: &str) -> Result<Self> {
        let mut parent = steps::standard_guest(lab, product, in_use)?;
        let child = steps::fork(lab, &mut *parent)?.child;
        Ok(Self { lab, child, parent, random: Random::new(1) })
    }

    /// Rests, and then has the parent obey `order`.
    fn change(&mut self, order: &str) -> Result<()> {
        steps::prepare_fork(self.lab, &mut *self.parent)?;
        steps::work(self.lab, &*self.parent, order).map(drop)
    }

    /// The time to the child's answer, and the pause.
    fn fork(&mut self) -> Result<[f64; 2]> {
        let fork = steps::fork_now(self.lab, &mut *self.parent)?;
        steps::check_child(&*self.parent, &*fork.child)?;
        self.child = fork.child;
        Ok([fork.to_answer, fork.pause])
    }

    fn fork_after(&mut self, order: &str) -> Result<[f64; 2]> {
        self.change(order)?;
        self.fork()
    }

    /// The time to the child's answer, and the CPU time and the MiB that the VMM spent in the wait.
    fn fork_after_a_wait(&mut self) -> Result<[f64; 3]> {
        let copied_before = self.copied_ahead()?;
        self.change(REWRITE)?;
        let wait = Duration::from_millis(1000 + self.random.below(9001) as u64);
        let pids = self.parent.pids()?;
        let cpu_before = ProcessUsage::of(&pids)?.cpu;
        thread::sleep(wait);
        let cpu = millis(ProcessUsage::of(&pids)?.cpu - cpu_before);
        let copied = self.copied_ahead()?.saturating_sub(copied_before) as f64 / MIB as f64;
        self.lab.log(format_args!("  waited {wait:.1?}, in which the VMM used {cpu} ms and {copied:.1} MiB"));
        let [time, _] = self.fork()?;
        Ok([time, cpu, copied])
    }

    fn copied_ahead(&self) -> Result<u64> {
        Ok(self.parent.status()?.and_then(|status| status.counters.get(COPIED_AHEAD).copied()).unwrap_or(0))
    }

    fn rewrite_in_both(&self) -> Result<[f64; 2]> {
        let rewrite = |vm: &AnyVm| {
            steps::rest(self.lab)?;
            steps::timed_work(self.lab, &**vm, REWRITE)
        };
        Ok([rewrite(&self.parent)?, rewrite(&self.child)?])
    }

    /// The parent's longest stall, the time to the child's answer, and the time that the parent lost.
    fn fork_while_churning(&mut self) -> Result<[f64; 3]> {
        self.change(&format!("churn {IN_USE}"))?;
        let fork = steps::fork_now(self.lab, &mut *self.parent)?;
        fork.child.load("churn 0")?;
        let lost = steps::timed_work(self.lab, &*self.parent, "lost")?;
        let stall = steps::timed_work(self.lab, &*self.parent, "stall")?;
        self.child = fork.child;
        Ok([stall, fork.to_answer, lost])
    }

    /// The pause, and the parent's longest stall.
    fn fork_while_trickling(&mut self) -> Result<[f64; 2]> {
        self.change("dirty 256M")?;
        self.parent.load("trickle 1M")?;
        self.parent.load("stall")?;
        let fork = steps::fork_now(self.lab, &mut *self.parent)?;
        let stall = steps::timed_work(self.lab, &*self.parent, "stall")?;
        self.parent.load("trickle 0")?;
        fork.child.load("trickle 0")?;
        self.child = fork.child;
        Ok([fork.pause, stall])
    }
}
