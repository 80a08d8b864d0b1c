//! How fast a guest reaches its disk, by its own clock.

use ramet_protocol::size::{MIB, Size};

use super::steps::{self, contestants};
use super::targets::{API, FIRECRACKER, HALF, NO_SLOWER};
use crate::host::scale;
use crate::lab::Lab;
use crate::products::product::FirecrackerMode;
use crate::products::product::Product;
use crate::race::race;
use crate::report::{Row, Series};

pub fn run(lab: &Lab) -> Vec<Row> {
    let large = Size(64 * MIB * scale());
    let small = Size(2 * MIB * scale());
    let mut contestants =
        contestants(lab, &[API, FIRECRACKER, Product::Firecracker(FirecrackerMode::AsyncDisk)], |product| {
            let mut vm = steps::standard_guest(lab, product, "0")?;
            steps::work(lab, &*vm, &format!("write {large} depth 16"))?;
            steps::settle(lab, &mut *vm)?;
            Ok(vm)
        });
    let cases = [
        ("sequential write", "write", large),
        ("sequential read", "read", large),
        ("4 KiB random write", "write-random", small),
        ("4 KiB random read", "read-random", small),
    ];
    let mut rows = Vec::new();
    for (depth, target) in [(1, NO_SLOWER), (16, HALF)] {
        for (title, verb, size) in cases {
            let order = format!("{verb} {size} depth {depth}");
            let [times] = race(lab.runs, &mut contestants, |vm| Ok([steps::timed_work(lab, &**vm, &order)?]));
            times[1..].iter().filter_map(Series::failure).for_each(|failure| lab.note(format!("{failure}.")));
            let best = Series::least(&times[1..]).map_or(1, |index| index + 1);
            rows.push(Row::times(
                format!("disk: {title} of {size}, {depth} at a time"),
                &times,
                best,
                target,
            ));
        }
    }
    rows
}
