//! Forks, and the parent's pause.

use std::time::Duration;

use anyhow::Result;
use ramet_protocol::size::Size;

use super::start::SIZES;
use super::steps::{self, GUEST, SMALL_GUEST, entrants};
use crate::lab::Lab;
use crate::products::firecracker::{Firecracker, Snapshots};
use crate::products::qemu::Ram;
use crate::products::{AnyVm, Product, Vm};
use crate::race::{Entrant, race};
use crate::report::{Row, Target, Unit};

const DIFFS: Product = Product::Firecracker(Snapshots::Diff);
const A_TENTH: Target = Target::RatioAtMost(0.1);
/// Twice the largest change, so that a scattered one has a gap after every page.
const LATER_IN_USE: &str = "512M";

/// What a guest does between two forks.
struct Change {
    name: &'static str,
    title: &'static str,
    order: &'static str,
    /// Whether it goes on writing during the fork.
    trickles: bool,
    judges_pause: bool,
}

const CHANGES: [Change; 5] = [
    Change::new("later-16-contiguous", "16 MiB changed, contiguous", "dirty 16M", false),
    Change::new("later-16-scattered", "16 MiB changed, scattered", "scatter 16M", false),
    Change::new("later-256-contiguous", "256 MiB changed, contiguous", "dirty 256M", true),
    Change::new("later-256-scattered", "256 MiB changed, scattered", "scatter 256M", true),
    Change {
        trickles: true,
        ..Change::new("later-256-writing", "256 MiB changed, still writing", "dirty 256M", true)
    },
];
pub const LATER_NAMES: [&str; 5] =
    [CHANGES[0].name, CHANGES[1].name, CHANGES[2].name, CHANGES[3].name, CHANGES[4].name];

impl Change {
    const fn new(name: &'static str, title: &'static str, order: &'static str, judges_pause: bool) -> Self {
        Self { name, title, order, trickles: false, judges_pause }
    }
}

pub fn beside_qemu(lab: &Lab) -> Vec<Row> {
    let mut entrants = entrants(lab, &[Product::Qemu(Ram::Migrated)], Ok);
    let [times, pauses] =
        race(lab.runs, &mut entrants, |product| first_fork(lab, *product, SMALL_GUEST, "1M"));
    vec![
        Row::times("first fork, 512 MiB guest", &times, 1, Target::None),
        Row::times("pause in that fork", &pauses, 1, Target::None),
    ]
}

pub fn by_size(lab: &Lab) -> Vec<Row> {
    let mut entrants = SIZES.map(|size| Entrant::new(size.to_string(), Ok(size)));
    let [times, _] = race(lab.runs, &mut entrants, |size| first_fork(lab, Product::Ramet, *size, "1M"));
    vec![Row::times("first fork, 4 GiB guest", &times, 1, Target::RatioAtMost(1.5))]
}

pub fn first(lab: &Lab) -> Vec<Row> {
    let mut entrants = entrants(lab, &[DIFFS], Ok);
    let [times, pauses] =
        race(lab.long_runs(), &mut entrants, |product| first_fork(lab, *product, GUEST, "256M"));
    vec![
        Row::times("first fork, 256 MiB in use", &times, 1, Target::RatioAtMost(0.2)),
        Row::times("pause in that fork", &pauses, 1, Target::None),
    ]
}

/// The time to the child's answer, and the pause.
fn first_fork(lab: &Lab, product: Product, memory: Size, in_use: &str) -> Result<[f64; 2]> {
    let mut parent = steps::guest(lab, product, memory, in_use)?;
    let fork = steps::fork(lab, &mut *parent)?;
    steps::check_child(&*parent, &*fork.child)?;
    Ok([fork.to_answer, fork.pause])
}

/// A VM that has been forked before, and its last child, which is still alive at the next fork.
struct Family<'a> {
    child: AnyVm<'a>,
    parent: AnyVm<'a>,
}

impl<'a> Family<'a> {
    fn new(lab: &'a Lab, product: Product, in_use: &str) -> Result<Self> {
        let mut parent = steps::guest(lab, product, GUEST, in_use)?;
        let child = steps::fork(lab, &mut *parent)?.child;
        steps::settle(lab, &*parent)?;
        Ok(Self { child, parent })
    }

    /// The time to the child's answer, that time less any copying, the pause, and the longest stall
    /// that a trickling guest saw.
    fn fork_after(&mut self, lab: &Lab, order: &str, trickles: bool) -> Result<[f64; 4]> {
        steps::work(lab, &*self.parent, order)?;
        if trickles {
            self.parent.load("trickle 1M")?;
            self.parent.load("stall")?;
        }
        let fork = steps::fork(lab, &mut *self.parent)?;
        let mut stall = 0.0;
        if trickles {
            stall = steps::timed_work(lab, &*self.parent, "stall")?;
            self.parent.load("trickle 0")?;
            fork.child.load("trickle 0")?;
        } else {
            steps::check_child(&*self.parent, &*fork.child)?;
        }
        self.child = fork.child;
        steps::settle(lab, &*self.parent)?;
        Ok([fork.to_answer, fork.to_answer - fork.copying, fork.pause, stall])
    }
}

pub fn later(lab: &Lab) -> Vec<Row> {
    let mut peers = vec![DIFFS];
    if lab.has(DIFFS) {
        match is_full_snapshot_faster(lab) {
            Ok(true) => {
                lab.note(
                    "Firecracker's later forks are full snapshots, which beat a copy and a diff on trial.",
                );
                peers.push(Product::Firecracker(Snapshots::Full));
            }
            Ok(false) => lab.note(
                "Firecracker's later forks are a copy and a diff, which beat a full snapshot on trial.",
            ),
            Err(error) => lab.note(format!("The trial of Firecracker's full snapshot failed: {error:#}.")),
        }
    }
    let best = peers.len();
    let mut entrants = entrants(lab, &peers, |product| Family::new(lab, product, LATER_IN_USE));
    let mut rows = Vec::new();
    for Change { title, order, trickles, judges_pause, .. } in
        CHANGES.iter().filter(|change| lab.wants(change.name))
    {
        let [times, uncopied, pauses, stalls] =
            race(lab.long_runs(), &mut entrants, |family| family.fork_after(lab, order, *trickles));
        if !trickles {
            rows.push(Row::times(format!("later fork, {title}"), &times, best, Target::RatioAtMost(1.0)));
            if times.len() > 1 {
                rows.push(Row::times(
                    "the same, with the peer's memory file copied off the clock",
                    &uncopied,
                    1,
                    Target::None,
                ));
            }
        }
        if *judges_pause {
            rows.push(Row::times(format!("pause in a later fork, {title}"), &pauses, best, A_TENTH));
        }
        if *trickles {
            rows.push(Row::times(
                "the longest stall that this guest saw itself",
                &stalls,
                best,
                Target::None,
            ));
        }
    }
    rows
}

/// Tries both ways on a guest of its own, since a full snapshot ends the chain of diffs.
fn is_full_snapshot_faster(lab: &Lab) -> Result<bool> {
    let mut vm = Firecracker::prepare(lab, GUEST, lab.scratch(), Snapshots::Diff)?;
    steps::bring_up(lab, &mut vm, LATER_IN_USE)?;
    let _child = steps::fork(lab, &mut vm)?;
    vm.load("dirty 256M")?;
    let fork = steps::fork(lab, &mut vm)?;
    vm.writes_full_snapshot_within(Duration::from_secs_f64((fork.copying + fork.pause) / 1e3))
}

pub fn pause_by_change(lab: &Lab) -> Vec<Row> {
    const MEASURE: &str = "pause in a later fork, 1 GiB changed";
    const TARGET: Target = Target::RatioAtMost(2.0);
    let mut family = match Family::new(lab, Product::Ramet, "1G") {
        Ok(family) => family,
        Err(error) => return vec![Row::failed(MEASURE, Unit::Milliseconds, &error, TARGET)],
    };
    let mut entrants =
        [Entrant::new("Ramet", Ok("dirty 1G")), Entrant::new("16 MiB changed", Ok("dirty 16M"))];
    let [_, _, pauses, _] =
        race(lab.long_runs(), &mut entrants, |order| family.fork_after(lab, order, false));
    vec![Row::times(MEASURE, &pauses, 1, TARGET)]
}
