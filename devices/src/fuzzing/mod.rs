//! The fuzz target `virtio`: a driver that makes requests of one device, mangles some, writes its
//! registers, and is restored from a state that may be forged.

mod block;
mod net;
mod small;
mod vsock;

use ramet_fuzz_kit::{Input, Target, noise};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;

use crate::balloon::Balloon;
use crate::block::Block;
use crate::entropy::Entropy;
use crate::net::Net;
use crate::virtio::fake::{Driver, HEAP, Part, RAM_BYTES, SEAM};
use crate::virtio::{Device, Registers};
use crate::vsock::Vsock;

pub const TARGET: Target = Target { name: "virtio", run, seeds: || noise(40, 300) };

/// Few enough for all their buffers to fit in RAM.
const MAX_STEPS: usize = 64;
/// The rings and the first buffers. A look at all of RAM would take most of the time.
const WATCHED_BYTES: usize = HEAP as usize + (16 << 10);
/// Where a large buffer starts, so that it spans two regions.
const LARGE: u64 = SEAM - 4096;

trait Subject: Device + Sized {
    /// What the device is joined to.
    type Host;
    /// A queue whose requests the device completes at once.
    const QUEUE: usize;

    fn make() -> (Self, Self::Host);

    /// The usual choices make a valid request.
    fn request(driver: &mut Driver<Self>, queue: usize, input: &mut Input) -> Vec<Part>;

    fn act(_host: &mut Self::Host, _input: &mut Input) {}
}

fn run(bytes: &[u8]) -> bool {
    let mut input = Input::new(bytes);
    let drives: [fn(&mut Input) -> bool; 5] =
        [drive::<Block<block::Disk>>, drive::<Net>, drive::<Vsock>, drive::<Entropy>, drive::<Balloon>];
    input.pick(&drives)(&mut input)
}

fn drive<D: Subject>(input: &mut Input) -> bool {
    let (device, mut host) = D::make();
    let mut driver = Driver::started(device);
    // Rings that lie on each other can keep a device busy for ever, as a busy driver can.
    let mut rings_are_apart = true;
    let mut has_served = false;
    for _ in 0..MAX_STEPS {
        match input.below(32) {
            _ if input.is_empty() => break,
            0..20 => submit(&mut driver, input),
            20..27 => D::act(&mut host, input),
            27 => driver.offer(input.below(D::QUEUE_SIZES.len()), input.number() as u16),
            28 => driver.poke(input.below(WATCHED_BYTES) as u64, input.bytes()),
            29 => {
                driver.start(!(1 << input.below(64)) | 1 << VIRTIO_F_VERSION_1);
                rings_are_apart = true;
            }
            30 => {
                let register = 4 * input.below(0x50) as u64;
                let offset = input.usually(register);
                let width = input.usually(4) as usize % 9;
                driver.mmio.write(offset, &input.number().to_le_bytes()[..width]);
                driver.mmio.read(offset, &mut [0; 8][..width]);
                rings_are_apart = false;
            }
            _ => {
                let is_forged = input.flag();
                if let Some(restored) = restore(&driver, is_forged, input) {
                    (driver, host) = restored;
                    rings_are_apart &= !is_forged;
                }
            }
        }
        if !rings_are_apart {
            driver.step();
        } else if !input.rarely() {
            driver.run_watching(WATCHED_BYTES);
        }
        has_served = has_served || driver.counter("requests") > 0;
    }
    assert_serves_after_reset(&mut driver);
    has_served
}

fn submit<D: Subject>(driver: &mut Driver<D>, input: &mut Input) {
    let queue = input.below(D::QUEUE_SIZES.len());
    let mut chain = Vec::new();
    for (address, length, flags) in D::request(driver, queue, input) {
        match input.below(32) {
            0..24 => chain.push((address, length, flags)),
            24..28 => {
                let cut = input.below(length as usize + 1) as u32;
                chain.extend([(address, cut, flags), (address + u64::from(cut), length - cut, flags)]);
            }
            28 => chain.push((input.pick(&[0, SEAM, RAM_BYTES]).wrapping_add(input.number()), length, flags)),
            29 => chain.push((address, input.number() as u32, flags)),
            30 => chain.push((address, length, input.byte().into())),
            _ => {}
        }
    }
    if input.rarely() {
        chain = chain.repeat(input.below(200));
    }
    if input.rarely() || chain.len() > 16 {
        chain = vec![driver.indirect(&chain)];
    }
    let copies = if input.rarely() { input.below(256) + 2 } else { 1 };
    (0..copies).for_each(|_| driver.add(queue, &chain));
}

/// Whatever state a guest reaches can be restored. A forged one may be refused.
fn restore<D: Subject>(old: &Driver<D>, is_forged: bool, input: &mut Input) -> Option<(Driver<D>, D::Host)> {
    let (device, host) = D::make();
    let state = old.mmio.save();
    let mut cbor = Vec::new();
    if !is_forged {
        let driver = old.restore_on(old.ram.clone(), device, &state).unwrap();
        assert_eq!(driver.mmio.save(), state);
        return Some((driver, host));
    }
    ciborium::into_writer(&state, &mut cbor).unwrap();
    input.spoil(&mut cbor);
    Some((old.restore_on(old.ram.clone(), device, &ciborium::from_reader(&cbor[..]).ok()?).ok()?, host))
}

fn assert_serves_after_reset<D: Subject>(driver: &mut Driver<D>) {
    driver.start(u64::MAX);
    let request = D::request(driver, D::QUEUE, &mut Input::new(&[]));
    let before = driver.counter("requests");
    driver.add(D::QUEUE, &request);
    driver.run_watching(0);
    assert_eq!(driver.counter("requests"), before + 1, "the {} device is stuck", D::NAME);
}

#[test]
fn known_inputs_pass_and_most_seeds_are_served() {
    assert!(TARGET.replay() > 0.75);
}
