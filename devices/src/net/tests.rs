use std::os::unix::net::UnixDatagram;

use ramet_net::Tap;
use ramet_protocol::size::Size;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use super::*;
use crate::virtio::Registers;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part, is_dirty};

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;

/// A datagram socket passes frames as a TAP device does.
fn wired() -> (Net, UnixDatagram) {
    let (device, wire) = UnixDatagram::pair().unwrap();
    [&device, &wire].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    (Net::new(Box::new(Tap::new(device.into()))).unwrap(), wire)
}

fn started() -> (Driver<Net>, UnixDatagram) {
    let (net, wire) = wired();
    (Driver::started(net), wire)
}

fn frame(length: usize) -> Vec<u8> {
    let body = (HEADER_BYTES..length).map(|at| at as u8);
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0].into_iter().chain(body).collect()
}

impl Subject for Net {
    const QUEUE: usize = FROM_GUEST;

    fn make() -> Self {
        wired().0
    }

    fn request(guest: &mut Driver<Self>) -> Vec<Part> {
        vec![guest.data(&frame(60))]
    }
}

suite!(Net);

#[test]
fn the_guest_is_told_its_address_and_the_mtu() {
    let mut config = [0; 12];
    started().0.mmio.read(VIRTIO_MMIO_CONFIG.into(), &mut config);
    assert_eq!((&config[..6], &config[10..]), (&GUEST_MAC[..], &1500u16.to_le_bytes()[..]));
}

#[test]
fn the_largest_frame_passes_each_way_however_it_is_cut() {
    let ((mut guest, wire), frame) = (started(), frame(*FRAME_BYTES.end()));
    let pieces = [&frame[..5], &frame[5..4000], &frame[4000..]].map(|piece| guest.data(piece));
    guest.add(FROM_GUEST, &pieces);
    wire.send(&frame).unwrap();
    guest.run();
    let mut seen = vec![0; 70_000];
    let length = wire.recv(&mut seen).unwrap();
    assert_eq!(seen[..length], frame);

    // The frame has waited for a buffer.
    let room = [guest.room(16), guest.room(100_000)];
    guest.add(TO_GUEST, &room);
    guest.run();
    assert_eq!(guest.take_used(TO_GUEST), Some((room[0].0, frame.len() as u32)));
    assert_eq!(guest.peek(room[0].0, frame.len()), frame);
    assert!(!is_dirty(&guest.ram, room[0].0 + 90_000), "unused room stays out of the next layer");
    assert_eq!(["sentBytes", "receivedBytes"].map(|name| guest.counter(name)), [65_553; 2]);
}

#[test]
fn frames_and_buffers_of_impossible_size_are_dropped_and_counted() {
    let (mut guest, wire) = started();
    for length in [HEADER_BYTES, FRAME_BYTES.end() + 1] {
        let part = guest.data(&frame(length));
        guest.add(FROM_GUEST, &[part]);
    }
    let room = guest.room(100);
    guest.add(TO_GUEST, &[room]);
    wire.send(&frame(60)).unwrap();
    guest.run();
    assert_eq!((guest.counter("dropped"), guest.counter("sentBytes")), (3, 0));
    assert!(wire.recv(&mut [0]).is_err());
}

#[test]
fn a_rate_limit_holds_frames_back_each_way_and_loses_none() {
    let (mut guest, wire) = started();
    let limit = |guest: &mut Driver<Net>, rate| {
        let limits = RateLimits { network_bytes_per_second: Size(rate), ..RateLimits::default() };
        guest.mmio.with(|net| net.limit(&limits));
        guest.mmio.kick();
    };
    let frames = |guest: &Driver<Net>| ["sentFrames", "receivedFrames"].map(|name| guest.counter(name));
    limit(&mut guest, 1);
    for _ in 0..3 {
        let (data, room) = (guest.data(&frame(1500)), guest.room(2000));
        guest.add(FROM_GUEST, &[data]);
        guest.add(TO_GUEST, &[room]);
        wire.send(&frame(1500)).unwrap();
    }
    guest.run();
    assert_eq!(frames(&guest), [1, 1]);

    // Only the timer can bring the last frames.
    limit(&mut guest, 10_000);
    let deadline = Instant::now() + Duration::from_secs(20);
    while frames(&guest) != [3, 3] {
        assert!(Instant::now() < deadline);
        guest.step();
    }
}
