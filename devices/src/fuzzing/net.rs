//! Buffers for the network device, whose wire is a socket pair. The NAT has a target of its own.

use std::os::unix::net::UnixDatagram;

use ramet_fuzz_kit::Input;
use ramet_net::Tap;

use super::{LARGE, Subject};
use crate::net::Net;
use crate::virtio::fake::{Driver, Part, WRITE};

const LARGEST_FRAME: usize = 12 + 18 + 65_535;

impl Subject for Net {
    type Host = UnixDatagram;
    const QUEUE: usize = 1;

    fn make() -> (Self, UnixDatagram) {
        let (device, wire) = UnixDatagram::pair().unwrap();
        [&device, &wire].iter().for_each(|end| end.set_nonblocking(true).unwrap());
        (Self::new(Box::new(Tap::new(device.into()))).unwrap(), wire)
    }

    fn request(driver: &mut Driver<Self>, queue: usize, input: &mut Input) -> Vec<Part> {
        match (queue == Self::QUEUE, input.flag()) {
            (true, false) => vec![driver.data(&[0; 26]), driver.data(input.bytes())],
            (true, true) => vec![(LARGE, LARGEST_FRAME as u32, 0)],
            (false, false) => vec![driver.room(input.pick(&[4096, 1526, 12]))],
            (false, true) => vec![(LARGE, LARGEST_FRAME as u32, WRITE)],
        }
    }

    fn act(wire: &mut UnixDatagram, input: &mut Input) {
        static FRAME: [u8; LARGEST_FRAME] = [1; LARGEST_FRAME];
        // A wire that is full or empty is as good a case as any.
        let _ = match input.below(4) {
            0 => wire.send(&FRAME[..input.pick(&[60, 1526, 4097, LARGEST_FRAME])]),
            1 => wire.send(&FRAME[..input.below(LARGEST_FRAME)]),
            2 => wire.send(input.bytes()),
            _ => wire.recv(&mut [0]),
        };
    }
}
