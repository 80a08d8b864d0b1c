use super::*;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part};

impl Subject for Entropy {
    const QUEUE: usize = 0;

    fn make() -> Self {
        Self::new()
    }

    fn request(driver: &mut Driver<Self>) -> Vec<Part> {
        vec![driver.room(64)]
    }
}

suite!(Entropy);

#[test]
fn forks_get_different_bytes_and_only_so_many() {
    let mut parent = Driver::started(Entropy::new());
    let room = parent.room(1 << 20);
    parent.add(0, &[room]);
    let [first, second] = [parent.fork(Entropy::new()), parent].map(|mut driver| {
        driver.run();
        assert_eq!(driver.take_used(0), Some((room.0, 4096)));
        assert_eq!(driver.peek(room.0 + 4096, 32), [0; 32]);
        driver.peek(room.0 + 4064, 32)
    });
    assert_ne!(first, second);
}

#[test]
fn a_turn_takes_one_ring_of_requests_and_asks_for_another() {
    let mut driver = Driver::started(Entropy::new());
    let room = driver.room(8);
    (0..16).for_each(|_| driver.add(0, &[room]));
    driver.step();
    assert_eq!(driver.counter("requests"), 16);
    // The device stopped before it asked for a kick, so none is sent for this one.
    driver.add(0, &[room]);
    driver.run();
    assert_eq!(driver.counter("requests"), 17);
}
