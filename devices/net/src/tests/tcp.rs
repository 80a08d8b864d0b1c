use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use ramet_protocol::limits::{MAX_FLOWS, MAX_NAT_BACKLOG_BYTES};
use ramet_protocol::net::HOST_ADDRESS;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::wire::FIN;

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn join(guest: &mut Guest) -> (Stream, TcpStream) {
    let (listener, port) = listen();
    let stream = guest.connect(HOST_ADDRESS, port).unwrap();
    let peer = listener.accept().unwrap().0;
    peer.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    (stream, peer)
}

pub fn joined() -> (Guest, Stream, TcpStream) {
    let mut guest = Guest::on_loopback();
    let (stream, peer) = join(&mut guest);
    (guest, stream, peer)
}

fn pattern(length: usize) -> Vec<u8> {
    (0..=250).collect::<Vec<u8>>().repeat(length / 251)
}

fn read_all(mut peer: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut all = Vec::new();
    peer.read_to_end(&mut all).map(|_| all).map_err(|error| error.kind())
}

/// Sends as a guest does, until the window closes. Returns how much was acknowledged.
fn write_until_held(guest: &mut Guest, stream: &mut Stream, data: &[u8]) -> usize {
    let mut done = 0;
    let mut window = 60_000;
    while let count @ 1.. = window.min(60_000).min(data.len() - done) {
        let before = stream.sequence;
        guest.write(stream, 0, &data[done..done + count]);
        let mut reply = guest.next_segment().0;
        while let Some((_, later)) = guest.try_next() {
            reply = Tcp::parse(&later).unwrap().0;
        }
        stream.sequence = reply.acknowledged;
        window = usize::from(reply.window) << 5;
        done += reply.acknowledged.wrapping_sub(before) as usize;
    }
    done
}

#[test]
fn a_closed_port_refuses_the_syn() {
    let mut guest = Guest::on_loopback();
    let (listener, port) = listen();
    // It keeps the port, and no longer listens.
    rustix::net::shutdown(&listener, rustix::net::Shutdown::Read).unwrap();
    assert!(guest.connect(HOST_ADDRESS, port).is_none());
    assert_eq!(["flows", "refused"].map(|name| guest.counter(name)), [0, 0]);
}

#[test]
fn a_guest_that_closes_its_half_first_still_gets_everything() {
    let (mut guest, mut stream, mut peer) = joined();
    let data = pattern(3 << 20);
    guest.write(&mut stream, FIN, b"request");
    assert_eq!(read_all(&peer).unwrap(), b"request");
    let sent = data.clone();
    thread::spawn(move || peer.write_all(&sent));
    assert!(guest.read_to_end(&mut stream) == (data, FIN));
    assert_eq!((guest.counter("flows"), guest.try_next().is_some()), (0, false));
}

#[test]
fn a_peer_that_closes_its_half_first_still_gets_everything() {
    let (mut guest, mut stream, mut peer) = joined();
    peer.write_all(b"greeting").and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(guest.read_to_end(&mut stream), (b"greeting".to_vec(), FIN));
    guest.write(&mut stream, FIN, b"reply");
    assert_eq!(guest.next_segment().0.acknowledged, stream.sequence);
    assert_eq!((read_all(&peer).unwrap(), guest.counter("flows")), (b"reply".to_vec(), 0));
}

#[test]
fn a_flow_that_the_peer_has_closed_is_freed_once_the_peer_is_gone() {
    let (mut guest, mut stream, mut peer) = joined();
    peer.write_all(b"bye").and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    assert_eq!((guest.read_to_end(&mut stream), guest.counter("flows")), ((b"bye".to_vec(), FIN), 1));
    // The reset that a keep-alive would draw.
    sockopt::set_socket_linger(peer, Some(Duration::ZERO)).unwrap();
    while !guest.next_segment().0.has(RST) {}
    assert_eq!(guest.counter("flows"), 0);
}

#[test]
fn a_flow_that_the_guest_has_closed_is_freed_even_if_the_peer_never_closes() {
    let (mut guest, mut stream, peer) = joined();
    guest.write(&mut stream, FIN, b"bye");
    guest.next_segment();
    // As long as the guest answers the probes, it may be waiting for a reply.
    for flags in [0; 20].into_iter().chain([RST]) {
        guest.skew += Duration::from_secs(31);
        assert_eq!(guest.next_segment().0.sequence, stream.acknowledged.wrapping_sub(1));
        assert_eq!(guest.counter("flows"), 1);
        guest.write(&mut stream, flags, &[]);
    }
    assert_eq!((guest.counter("flows"), read_all(&peer).unwrap()), (0, b"bye".to_vec()));
}

#[test]
fn a_flow_whose_guest_has_fallen_silent_is_freed() {
    let (mut guest, _, mut peer) = joined();
    peer.write_all(b"anyone?").unwrap();
    while !guest.next_segment().0.has(RST) {
        guest.skew += Duration::from_secs(31);
    }
    assert_eq!((guest.counter("flows"), read_all(&peer)), (0, Err(ErrorKind::ConnectionReset)));
}

#[test]
fn a_reset_passes_each_way_and_after_the_data_before_it() {
    let (mut guest, mut stream, mut peer) = joined();
    peer.write_all(b"too large").unwrap();
    sockopt::set_socket_linger(peer, Some(Duration::ZERO)).unwrap();
    assert_eq!(guest.read_to_end(&mut stream), (b"too large".to_vec(), RST));

    let (mut stream, peer) = join(&mut guest);
    guest.write(&mut stream, RST, &[]);
    assert_eq!((read_all(&peer), guest.counter("flows")), (Err(ErrorKind::ConnectionReset), 0));
}

#[test]
fn a_guest_that_does_not_read_holds_its_peer_back() {
    let (mut guest, mut stream, mut peer) = joined();
    let data = pattern(64 << 20);
    stream.window = 0;
    guest.write(&mut stream, 0, &[]);
    peer.set_nonblocking(true).unwrap();
    let mut sent = 0;
    while let Ok(count) = peer.write(&data[sent..]) {
        sent += count;
        assert!(guest.try_next().is_none() && sent < data.len());
    }
    assert_eq!(guest.counter("backlogBytes"), 0);
    drop(peer);
    stream.window = u16::MAX;
    guest.write(&mut stream, 0, &[]);
    assert!(guest.read_to_end(&mut stream).0 == data[..sent]);
}

#[test]
fn a_peer_that_does_not_read_holds_the_guest_back_and_loses_nothing_when_the_guest_is_gone() {
    let (mut guest, mut stream, peer) = joined();
    let data = pattern(64 << 20);
    let sent = write_until_held(&mut guest, &mut stream, &data);
    assert!(sent < data.len() && guest.counter("backlogBytes") <= 2 << 20);
    guest.write(&mut stream, FIN, &[]);
    guest.write(&mut stream, RST, &[]);
    let reader = thread::spawn(move || read_all(&peer));
    while !reader.is_finished() {
        guest.try_next();
    }
    assert!(reader.join().unwrap().unwrap() == data[..sent]);
    assert_eq!(["flows", "backlogBytes"].map(|name| guest.counter(name)), [0, 0]);
}

#[test]
fn a_reset_reaches_a_guest_that_waits_to_write_and_does_not_read() {
    let (mut guest, mut stream, peer) = joined();
    stream.window = 0;
    write_until_held(&mut guest, &mut stream, &pattern(64 << 20));
    drop(peer);
    while !guest.next_segment().0.has(RST) {}
    assert_eq!(guest.counter("flows"), 0);
}

#[test]
fn many_peers_that_do_not_read_take_bounded_memory_and_stop_no_other_flow() {
    let mut guest = Guest::on_loopback();
    let data = pattern(64 << 20);
    let stall = |_| {
        let (mut stream, peer) = join(&mut guest);
        write_until_held(&mut guest, &mut stream, &data);
        peer
    };
    let _stalled: Vec<_> = (0..40).map(stall).collect();
    assert!(guest.counter("backlogBytes") <= MAX_NAT_BACKLOG_BYTES as u64 + (2 << 20));
    let (mut stream, peer) = join(&mut guest);
    guest.write(&mut stream, FIN, b"through");
    assert_eq!(read_all(&peer).unwrap(), b"through");
}

#[test]
fn what_the_guest_loses_is_sent_again_after_a_timeout_or_three_duplicates() {
    let (mut guest, mut stream, mut peer) = joined();
    peer.write_all(b"lost").unwrap();
    let (first, _) = guest.next_segment();
    guest.skew += Duration::from_secs(2);
    assert_eq!(guest.try_next().unwrap().1[20..], *b"lost");
    (0..3).for_each(|_| guest.write(&mut stream, 0, &[]));
    let again = guest.try_next().unwrap().1;
    assert_eq!((Tcp::parse(&again).unwrap().0.sequence, &again[20..]), (first.sequence, &b"lost"[..]));
}

#[test]
fn what_the_guest_sends_twice_or_too_early_arrives_once_and_in_order() {
    let (mut guest, start, peer) = joined();
    for (offset, flags, data) in
        [(0, 0, "abc"), (6, FIN, "gh"), (1, 0, "bcdef"), (0, 0, "ab"), (6, FIN, "gh")]
    {
        guest.write(
            &mut Stream { sequence: start.sequence.wrapping_add(offset), ..start },
            flags,
            data.as_bytes(),
        );
    }
    assert_eq!(read_all(&peer).unwrap(), b"abcdefgh");
}

#[test]
fn a_child_is_reset_unasked_and_again_when_it_challenges_while_its_parent_goes_on() {
    let (mut parent, mut stream, mut peer) = joined();
    peer.write_all(b"in flight").unwrap();
    parent.next_segment();
    let nothing = || config(Base::None, &[], &[]);
    // A fork of a fork that has not run yet.
    let mut child = parent.fork(nothing()).fork(nothing());
    let (reset, _) = child.next_segment();
    assert!(reset.has(RST) && reset.sequence == stream.acknowledged.wrapping_add(9));
    child.write(&mut { stream }, 0, &[]);
    let (reset, _) = child.next_segment();
    assert!(reset.has(RST) && reset.sequence == stream.acknowledged);

    parent.write(&mut stream, FIN, b"still here");
    assert_eq!(read_all(&peer).unwrap(), b"still here");
}

#[test]
fn flows_work_up_to_the_limit_and_one_more_is_refused() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut guest = Guest::on_loopback();
    let (listener, port) = listen();
    let open = |_| (guest.connect(HOST_ADDRESS, port).unwrap(), listener.accept().unwrap().0);
    let mut all: Vec<_> = (0..MAX_FLOWS).map(open).collect();
    assert!(guest.connect(HOST_ADDRESS, port).is_none());
    assert!(guest.refusals.try_recv().unwrap().reason.contains(&MAX_FLOWS.to_string()));
    for (stream, peer) in &mut all {
        peer.write_all(&stream.ends.port.to_be_bytes()).unwrap();
    }
    for _ in 0..MAX_FLOWS {
        let (_, segment) = guest.next();
        assert_eq!(segment[2..4], segment[20..]);
    }
    guest.write(&mut all[0].0, RST, &[]);
    guest.nat.reset();
    assert_eq!(guest.counter("flows"), 0);
}

#[test]
fn data_after_an_urgent_mark_arrives_on_a_kernel_that_keeps_no_peek_offset() {
    LACKS_PEEK_OFFSET.set(true);
    let (mut guest, mut stream, peer) = joined();
    rustix::net::send(&peer, b"abcd", rustix::net::SendFlags::OOB).unwrap();
    (&peer).write_all(b"ef").and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(guest.next_segment().1, b"abc");
    assert!(guest.try_next().is_none());
    stream.acknowledged = stream.acknowledged.wrapping_add(3);
    guest.write(&mut stream, 0, &[]);
    assert_eq!(guest.read_to_end(&mut stream), (b"def".to_vec(), FIN));
}
