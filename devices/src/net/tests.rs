use std::os::unix::net::UnixDatagram;

use ramet_net::Tap;
use ramet_protocol::size::Size;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use super::*;
use crate::virtio::Registers;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part, RAM_BYTES, WRITE, is_dirty, new_ram};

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

/// With a driver that does not merge buffers.
fn started_unmerged() -> (Driver<Net>, UnixDatagram) {
    let (net, wire) = wired();
    let mut guest = Driver::new(net, new_ram());
    guest.start(!(1 << VIRTIO_NET_F_MRG_RXBUF));
    (guest, wire)
}

fn offer(guest: &mut Driver<Net>, count: usize, length: usize) {
    for _ in 0..count {
        let room = guest.room(length);
        guest.add(TO_GUEST, &[room]);
    }
}

/// Joins the next frame's buffers as Linux does, and puts their number back to that of [`frame`].
fn take_frame(guest: &mut Driver<Net>) -> Option<Vec<u8>> {
    let mut next = || guest.take_used(TO_GUEST).map(|(address, length)| guest.peek(address, length as usize));
    let mut frame = std::iter::from_fn(&mut next).find(|first| !first.is_empty())?;
    for _ in 1..std::mem::replace(&mut frame[10], 1) {
        frame.extend(next().unwrap());
    }
    Some(frame)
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
    let (mut guest, wire) = started();
    let frame = frame(*FRAME_BYTES.end());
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
    let (mut guest, wire) = started_unmerged();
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
fn a_guest_is_streaming_from_a_large_frame_until_a_small_one() {
    let (mut guest, _wire) = started();
    for (length, expected) in [(1500, false), (65_000, true), (60, false)] {
        let data = guest.data(&frame(length));
        guest.add(FROM_GUEST, &[data]);
        guest.run();
        assert_eq!(guest.mmio.with(|net| net.is_streaming()), expected);
    }
}

#[test]
fn a_rate_limit_holds_frames_back_each_way_and_loses_none() {
    let (mut guest, wire) = started_unmerged();
    let limit = |guest: &mut Driver<Net>, rate| {
        let limits = RateLimits { network_bytes_per_second: Size(rate), ..RateLimits::default() };
        guest.mmio.with(|net| net.limit(&limits));
        guest.mmio.kick();
    };
    let frames = |guest: &Driver<Net>| ["sentFrames", "receivedFrames"].map(|name| guest.counter(name));
    limit(&mut guest, 1);
    for _ in 0..3 {
        let data = guest.data(&frame(1500));
        let room = guest.room(2000);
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

#[test]
fn a_frame_takes_only_the_buffers_that_it_needs_and_waits_until_any_would_fit() {
    let (mut guest, wire) = started();
    let lengths = [60, 4096, 4097, *FRAME_BYTES.end(), 60];
    lengths.iter().for_each(|length| _ = wire.send(&frame(*length)).unwrap());
    offer(&mut guest, 16, 4096);
    guest.run();
    assert_eq!(take_frame(&mut guest), None);
    offer(&mut guest, 22, 4096);
    guest.run();
    for length in lengths {
        assert_eq!(take_frame(&mut guest), Some(frame(length)));
    }
    assert_eq!(guest.mmio.save().queues[TO_GUEST].next_available, 1 + 1 + 2 + 17 + 1);
}

#[test]
fn malformed_buffers_are_returned_and_counted_and_spoil_no_frame() {
    let (mut guest, wire) = started();
    for bad in [(RAM_BYTES - 1, 4096, WRITE), guest.room(HEADER_BYTES - 1), guest.data(&[0; 4096])] {
        guest.add(TO_GUEST, &[bad]);
        offer(&mut guest, 1, 4096);
    }
    offer(&mut guest, 16, 4096);
    wire.send(&frame(10_000)).unwrap();
    guest.run();
    assert_eq!(take_frame(&mut guest), Some(frame(10_000)));
    assert_eq!((guest.counter("dropped"), guest.mmio.save().queues[TO_GUEST].next_used), (3, 6));
}

#[test]
fn a_restored_guest_loses_no_buffer_whether_or_not_it_merges_them() {
    for (mut parent, wire) in [started(), started_unmerged()] {
        // These are more than a frame needs, so some stay joined when the state is saved.
        offer(&mut parent, 9, 10_000);
        wire.send(&frame(60)).unwrap();
        parent.run();
        let (first, _) = parent.take_used(TO_GUEST).unwrap();
        let (net, childs_wire) = wired();
        for (mut guest, wire) in [(parent.fork(net), childs_wire), (parent, wire)] {
            wire.send(&frame(9000)).unwrap();
            guest.run();
            assert_eq!(guest.take_used(TO_GUEST), Some((first + 10_000, 9000)));
            assert_eq!(guest.peek(first + 10_000, 9000), frame(9000));
        }
    }
}

#[test]
fn buffers_that_were_joined_are_forgotten_at_a_reset() {
    let (mut guest, wire) = started();
    offer(&mut guest, 5, 4096);
    wire.send(&frame(60)).unwrap();
    guest.run();
    guest.start(u64::MAX);
    offer(&mut guest, 17, 4096);
    guest.run();
    assert_eq!(take_frame(&mut guest), Some(frame(60)));
}

#[test]
fn an_allowance_stops_both_directions_within_a_frame_and_loses_none() {
    let (mut guest, wire) = started_unmerged();
    let allow = |guest: &mut Driver<Net>, bytes| {
        guest.mmio.with(|net| net.allow(bytes));
        guest.mmio.kick();
        guest.run();
        ["sentFrames", "receivedFrames"].map(|name| guest.counter(name))
    };
    allow(&mut guest, Some(0));
    for _ in 0..3 {
        let data = guest.data(&frame(1500));
        let room = guest.room(2000);
        guest.add(FROM_GUEST, &[data]);
        guest.add(TO_GUEST, &[room]);
        wire.send(&frame(1500)).unwrap();
    }
    assert_eq!(allow(&mut guest, Some(0)), [0, 0]);
    assert_eq!(allow(&mut guest, Some(2000)), [2, 0]);
    assert_eq!(allow(&mut guest, Some(5000)), [3, 1]);
    assert_eq!(allow(&mut guest, None), [3, 3]);
}
