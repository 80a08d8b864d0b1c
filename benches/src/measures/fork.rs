//! The first fork of a new guest, and what follows it in memory that the guest has never touched.

use anyhow::Result;
use ramet_protocol::size::Size;

use super::start::SIZES;
use super::steps::{self, GUEST, SMALL_GUEST, contestants};
use super::targets::{API, HALF, TRACKING_FIRECRACKER};
use crate::lab::Lab;
use crate::products::product::Product;
use crate::products::product::QemuRam;
use crate::race::{Contestant, race};
use crate::report::{Row, Target};

const GROW: &str = "grow 256M";

pub fn beside_qemu(lab: &Lab) -> Vec<Row> {
    let mut contestants = contestants(lab, &[Product::Ramet, Product::Qemu(QemuRam::Migrated)], Ok);
    let [times, pauses] = race(lab.runs, &mut contestants, |product| idle_fork(lab, *product, SMALL_GUEST));
    vec![
        Row::times("first fork, 512 MiB guest", &times, 1, Target::None),
        Row::times("pause in that fork", &pauses, 1, Target::None),
    ]
}

pub fn by_size(lab: &Lab) -> Vec<Row> {
    let mut contestants = SIZES.map(|size| Contestant::new(size.to_string(), Ok(size)));
    let [times, _] = race(lab.runs, &mut contestants, |size| idle_fork(lab, Product::Ramet, *size));
    vec![Row::times("first fork, 4 GiB guest", &times, 1, Target::RatioAtMost(1.5))]
}

/// The time to the child's answer, and the pause.
fn idle_fork(lab: &Lab, product: Product, memory: Size) -> Result<[f64; 2]> {
    let mut parent = steps::guest(lab, product, memory, "1M")?;
    let fork = steps::fork(lab, &mut *parent)?;
    steps::check_child(&*parent, &*fork.child)?;
    Ok([fork.to_answer, fork.pause])
}

/// Each run has a new guest, which all these rows share.
pub fn of_new_guests(lab: &Lab) -> Vec<Row> {
    let touches = lab.wants("first-touch");
    let grows = lab.wants("later-new");
    let mut contestants = contestants(lab, &[API, TRACKING_FIRECRACKER], Ok);
    let [first, pauses, child_touch, parent_touch, later] =
        race(lab.long_runs(), &mut contestants, |product| {
            let mut parent = steps::guest(lab, *product, GUEST, "256M")?;
            let first = steps::fork(lab, &mut *parent)?;
            steps::check_child(&*parent, &*first.child)?;
            // A step that is not wanted has no figure, and no row.
            let [mut child_touch, mut parent_touch, mut later] = [f64::NAN; 3];
            if touches {
                steps::rest(lab)?;
                child_touch = steps::timed_work(lab, &*first.child, GROW)?;
            }
            if grows {
                steps::prepare_fork(lab, &mut *parent)?;
                parent_touch = steps::timed_work(lab, &*parent, GROW)?;
                let second = steps::fork_now(lab, &mut *parent)?;
                steps::check_child(&*parent, &*second.child)?;
                later = second.to_answer;
            }
            Ok([first.to_answer, first.pause, child_touch, parent_touch, later])
        });
    let mut rows = Vec::new();
    if lab.wants("first-fork") {
        rows.push(Row::times("first fork, 256 MiB in use", &first, 1, Target::RatioAtMost(0.05)));
        rows.push(Row::times("pause in a first fork", &pauses, 1, Target::None).aside());
    }
    if touches {
        rows.push(Row::times("a fork's first touch of 256 MiB", &child_touch, 1, HALF));
    }
    if grows {
        rows.push(Row::times("its parent's first touch of 256 MiB", &parent_touch, 1, Target::None));
        rows.push(Row::times("later fork, 256 MiB newly allocated", &later, 1, HALF));
    }
    rows
}
