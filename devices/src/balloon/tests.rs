use std::sync::mpsc;

use super::*;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part, RAM_BYTES, SEAM, WRITE, is_dirty};

impl Subject for Balloon {
    const QUEUE: usize = 2;

    fn make() -> Self {
        Self::new(Box::new(|_, _| {}))
    }

    fn request(_: &mut Driver<Self>) -> Vec<Part> {
        vec![(SEAM, 4096, WRITE)]
    }
}

suite!(Balloon);

fn report(ranges: &[Part]) -> (Driver<Balloon>, Vec<(u64, u64)>) {
    let (sender, released) = mpsc::channel();
    let release = move |start: GuestAddress, length| sender.send((start.0, length)).unwrap();
    let mut driver = Driver::started(Balloon::new(Box::new(release)));
    driver.add(2, ranges);
    driver.run();
    assert_eq!(driver.take_used(2), Some((ranges[0].0, 0)));
    (driver, released.try_iter().collect())
}

#[test]
fn reported_pages_are_released_and_not_marked() {
    let (driver, released) = report(&[(1 << 20, 8192, WRITE), (SEAM, 2 << 20, WRITE)]);
    assert_eq!(released, [(1 << 20, 8192), (SEAM, 2 << 20)]);
    assert!(!is_dirty(&driver.ram, SEAM));
}

#[test]
fn a_report_with_a_bad_range_releases_nothing() {
    for bad in [(SEAM + 1, 4096, WRITE), (SEAM, 100, WRITE), (RAM_BYTES - 4096, 8192, WRITE)] {
        let (driver, released) = report(&[(1 << 20, 4096, WRITE), bad]);
        assert_eq!((released, driver.counter("malformedChains")), (vec![], 1));
    }
}
