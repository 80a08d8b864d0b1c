//! Requests for the entropy device and the balloon, which take nothing but room.

use ramet_fuzz_kit::Input;
use vm_memory::GuestAddress;

use super::{LARGE, Subject};
use crate::balloon::Balloon;
use crate::entropy::Entropy;
use crate::virtio::fake::{Driver, Part, RAM_BYTES, WRITE};

impl Subject for Entropy {
    type Host = ();
    const QUEUE: usize = 0;

    fn make() -> (Self, ()) {
        (Self::new(), ())
    }

    fn request(driver: &mut Driver<Self>, _: usize, input: &mut Input) -> Vec<Part> {
        vec![if input.rarely() { (LARGE, 8192, WRITE) } else { driver.room(64) }]
    }
}

impl Subject for Balloon {
    type Host = ();
    const QUEUE: usize = 2;

    fn make() -> (Self, ()) {
        let release = |GuestAddress(start), length: u64| {
            assert!(
                (start | length).is_multiple_of(4096) && start + length <= RAM_BYTES,
                "{length} at {start}"
            );
        };
        (Self::new(Box::new(release)), ())
    }

    fn request(_: &mut Driver<Self>, _: usize, input: &mut Input) -> Vec<Part> {
        let ranges = 0..=input.below(3);
        let mut pages = |most| 4096 * (1 + input.below(most) as u32);
        ranges.map(|_| (pages(RAM_BYTES as usize / 4096).into(), pages(256), WRITE)).collect()
    }
}
