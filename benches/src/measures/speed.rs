//! How fast a guest computes.

use std::time::Instant;

use anyhow::Result;

use super::steps::{self, GUEST, millis};
use super::targets::LEVEL;
use crate::host::scale;
use crate::lab::Lab;
use crate::products::product::Product;
use crate::products::vm::AnyVm;
use crate::race::{Contestant, race};
use crate::report::{Row, Target, Unit};

/// A guest that was never forked stands for "before", so that the runs can be interleaved.
pub fn after_fork(lab: &Lab) -> Vec<Row> {
    let order = format!("spin {}", 1_000_000 * scale());
    let warm_guests = || -> Result<[AnyVm; 3]> {
        let guest = || steps::guest(lab, Product::Ramet, GUEST, "64M");
        let mut parent = guest()?;
        let child = steps::fork(lab, &mut *parent)?.child;
        let mut guests = [parent, child, guest()?];
        for vm in &mut guests {
            steps::settle(lab, &mut **vm)?;
            vm.load("dirty 64M")?;
            vm.load(&order)?;
        }
        Ok(guests)
    };
    let mut contestants = match warm_guests() {
        Ok([parent, child, unforked]) => [("parent", parent), ("child", child), ("never forked", unforked)]
            .map(|(name, vm)| Contestant::new(name, Ok(vm))),
        Err(error) => return vec![Row::failed("work after a fork", Unit::Milliseconds, &error, LEVEL)],
    };
    let [times] = race(lab.runs, &mut contestants, |vm| Ok([steps::timed_work(lab, &**vm, &order)?]));
    vec![
        Row::times("work on CPU and memory after a fork, parent", &times, 2, LEVEL),
        Row::times("work on CPU and memory after a fork, child", &times[1..], 1, LEVEL),
    ]
}

/// By the host's clock, from the first start to the last end.
pub fn two_at_once(lab: &Lab) -> Vec<Row> {
    let order = format!("spin {}", 20_000_000 * scale());
    let guests = |count| (0..count).map(|_| steps::guest(lab, Product::Ramet, GUEST, "1M")).collect();
    let mut contestants =
        [("two at once", 2), ("one alone", 1)].map(|(name, count)| Contestant::new(name, guests(count)));
    let [times] = race(lab.runs, &mut contestants, |vms: &mut Vec<AnyVm>| {
        let start = Instant::now();
        steps::at_once(vms.iter(), |vm| vm.load(&order))?;
        Ok([millis(start.elapsed())])
    });
    vec![Row::times("two busy guests against one", &times, 1, Target::RatioAtMost(1.3))]
}
