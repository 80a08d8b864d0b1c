use super::*;

/// Takes the reset event, and returns its buffer.
fn take_reset(guest: &mut Guest) -> Part {
    guest.run();
    let (address, length) = guest.take_used(EVENT).unwrap();
    assert_eq!((guest.peek(address, length as usize), guest.take_used(EVENT)), (vec![0; 4], None));
    (address, length, WRITE)
}

fn offer_event_buffers(guest: &mut Guest, count: usize) {
    for _ in 0..count {
        let (address, length, _) = guest.data(&[0xff; 4]);
        guest.add(EVENT, &[(address, length, WRITE)]);
    }
}

#[test]
fn a_child_hears_nothing_until_it_acknowledges_the_reset_and_the_parent_goes_on() {
    let mut parent = guest();
    offer_event_buffers(&mut parent, 8);
    let (mut old_client, old_port) = parent.connect();
    let mut child = parent.fork(Vsock::make());

    let _client = child.dial(b"CONNECT 52\n");
    let buffer = take_reset(&mut child);
    child.send(packet(old_port, op::RW), b"stale");
    assert_eq!(child.receive(), []);
    // The fake driver kicks only if the device has asked for it.
    child.add(EVENT, &[buffer]);
    let packets: Vec<_> = child.receive().iter().map(|packet| (packet.0.op, packet.0.src_port)).collect();
    assert_eq!(packets, [(op::RST, old_port), (op::REQUEST, old_port + 1)]);

    old_client.write_all(b"still here").unwrap();
    assert_eq!((parent.receive_data(), parent.take_used(EVENT)), (b"still here".into(), None));
}

#[test]
fn the_reset_waits_for_a_buffer_and_only_that_buffer_acknowledges_it() {
    let mut child = guest().fork(Vsock::make());
    child.run();
    let mut grandchild = child.fork(Vsock::make());
    let _client = grandchild.dial(b"CONNECT 52\n");
    assert_eq!(grandchild.receive(), []);
    offer_event_buffers(&mut grandchild, 1);
    let buffer = take_reset(&mut grandchild);
    offer_event_buffers(&mut grandchild, 7);
    assert_eq!(grandchild.receive(), []);
    grandchild.add(EVENT, &[buffer]);
    grandchild.expect(op::REQUEST);
}

#[test]
fn a_save_during_a_reset_goes_on_waiting_for_that_reset() {
    let mut parent = guest();
    offer_event_buffers(&mut parent, 8);
    let mut child = parent.fork(Vsock::make());
    let buffer = take_reset(&mut child);
    let mut grandchild = child.fork(Vsock::make());
    let _client = grandchild.dial(b"CONNECT 52\n");
    assert_eq!((grandchild.receive(), grandchild.take_used(EVENT)), (vec![], None));
    grandchild.add(EVENT, &[buffer]);
    grandchild.expect(op::REQUEST);
}

#[test]
fn every_generation_of_forks_is_reset() {
    let mut guest = guest();
    offer_event_buffers(&mut guest, 8);
    for generation in 0..20 {
        guest = guest.fork(Vsock::make());
        let buffer = take_reset(&mut guest);
        guest.add(EVENT, &[buffer]);
        assert_eq!(guest.connect().1, 1024 + generation);
    }
}

#[test]
fn host_ports_wrap_around_and_a_saved_one_out_of_range_is_refused() {
    let mut guest = guest();
    let (_first, first_port) = guest.connect();
    guest.mmio.with(|vsock| vsock.next_port = u32::MAX - 1);
    let last = guest.connect();
    let wrapped = guest.connect();
    assert_eq!([first_port, last.1, wrapped.1], [1024, u32::MAX - 1, 1025]);

    let mut state = guest.mmio.save();
    state.device.next_port = 0;
    assert!(matches!(guest.restore(Vsock::make(), &state), Err(Error::BadState { .. })));
}
