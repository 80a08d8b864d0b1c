use std::net::Shutdown;

use ramet_protocol::limits::{MAX_VSOCK_BACKLOG_BYTES, VSOCK_BULK_THRESHOLD_BYTES, VSOCK_BULK_WINDOW_BYTES};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::super::packet::shut;
use super::*;
use crate::virtio::fake::new_ram;

fn shutdown(port: u32, flags: u32) -> Header {
    Header { flags, ..packet(port, op::SHUTDOWN) }
}

/// Sends all that the device gives credit for, to a client that does not read.
fn flood(guest: &mut Guest, port: u32) -> Vec<u8> {
    let source = text(1 << 20);
    let mut sent = 0;
    let mut limit = MAX_VSOCK_BACKLOG_BYTES as usize;
    while sent < limit {
        let end = limit.min(sent + (64 << 10));
        guest.send(packet(port, op::RW), &source[sent..end]);
        sent = end;
        for (header, _) in guest.receive() {
            assert_eq!(header.op, op::CREDIT_UPDATE);
            limit = (header.fwd_cnt + header.buf_alloc) as usize;
        }
    }
    source[..sent].to_vec()
}

fn read_to_end(guest: &mut Guest, client: &mut UnixStream) -> Vec<u8> {
    let mut all = Vec::new();
    for _ in 0..100 {
        guest.run();
        let (bytes, ended) = read(client);
        all.extend(bytes);
        if ended {
            return all;
        }
    }
    panic!("the stream does not end");
}

#[test]
fn a_client_waits_for_the_driver_and_its_early_bytes_are_kept() {
    let mut guest = Driver::new(Vsock::make(), new_ram());
    let mut client = guest.dial(b"CONN");
    guest.run();
    for rest in [&b""[..], b"ECT 52\nearly"] {
        client.write_all(rest).unwrap();
        guest.start(u64::MAX);
        guest.run();
    }
    guest.fill(RX, 1, RX_BUFFER_BYTES);
    let request = guest.expect(op::REQUEST);
    assert_eq!((request.src_cid, request.dst_cid, request.dst_port), (2, 3, PORT));
    guest.send(packet(request.src_port, op::RESPONSE), b"");
    assert_eq!(guest.receive_data(), b"early");
}

#[test]
fn a_refused_client_reads_a_clean_end() {
    let mut guest = guest();
    let mut client = guest.dial(b"CONNECT 52\nunwanted");
    let port = guest.expect(op::REQUEST).src_port;
    guest.send(packet(port, op::RST), b"");
    assert_eq!((read(&mut client), guest.counter("openConnections")), ((vec![], true), 0));
}

#[test]
fn a_bad_handshake_is_closed_and_never_reaches_the_guest() {
    let mut guest = guest();
    drop(guest.dial(b"CONNECT 5"));
    for greeting in [&b"GET /\n"[..], b"CONNECT\n", b"CONNECT 4294967296\n", b"\xff\n", &[b'C'; 32]] {
        let mut client = guest.dial(greeting);
        assert_eq!((guest.receive(), read(&mut client)), (vec![], (vec![], true)));
    }
    assert_eq!(guest.counter("openConnections"), 0);
}

#[test]
fn packets_of_no_connection_are_refused() {
    let mut guest = guest();
    let (mut client, port) = guest.connect();
    for stray in [
        packet(80, op::REQUEST),
        Header { src_port: PORT + 1, ..packet(port, op::RW) },
        Header { kind: 2, ..packet(port, op::RW) },
    ] {
        guest.send(stray, b"x");
        let refusal = guest.expect(op::RST);
        assert_eq!((refusal.src_port, refusal.dst_port), (stray.dst_port, stray.src_port));
    }
    guest.send(packet(80, op::RST), b"");
    assert_eq!((guest.receive(), read(&mut client)), (vec![], (vec![], false)));
}

#[test]
fn the_guest_gets_no_more_than_its_credit() {
    let mut guest = guest();
    let (mut client, port) = guest.connect();
    let credit = |fwd_cnt| Header { buf_alloc: 5000, fwd_cnt, ..packet(port, op::CREDIT_UPDATE) };
    guest.send(credit(0), b"");
    client.write_all(&text(9000)).unwrap();
    assert_eq!(guest.receive_data(), text(5000));
    guest.send(credit(5000), b"");
    assert_eq!(guest.receive_data(), text(9000)[5000..]);
}

#[test]
fn a_stream_arrives_whole_through_uneven_and_unusable_buffers() {
    let mut guest = Driver::started(Vsock::make());
    guest.fill(RX, 1, RX_BUFFER_BYTES);
    let (mut client, _) = guest.connect();
    for length in [HEADER_BYTES + 1, 3000, HEADER_BYTES, 500, 8, RX_BUFFER_BYTES, RX_BUFFER_BYTES] {
        guest.fill(RX, 1, length);
    }
    client.write_all(&text(9000)).unwrap();
    guest.run();
    let mut lengths = Vec::new();
    let mut arrived = Vec::new();
    while let Some((address, length)) = guest.take_used(RX) {
        if length > 0 {
            let bytes = guest.peek(address, length as usize);
            lengths.push(Header::decode(&bytes).unwrap().len);
            arrived.extend_from_slice(&bytes[HEADER_BYTES..]);
        }
    }
    assert_eq!(lengths, [4096, 1, 2956, 456, 1491]);
    assert!(arrived == text(9000));
    assert_eq!(guest.counter("malformedChains"), 2);

    client.write_all(b"next").unwrap();
    assert_eq!(guest.receive_data(), b"next");
}

#[test]
fn only_so_many_bulk_transfers_get_the_large_window_and_each_is_told_at_once() {
    let mut guest = guest();
    let payload = guest.data(&text(64 << 10));
    let window_after_bulk = |guest: &mut Guest| {
        let (mut client, port) = guest.connect();
        let header = guest.data(&Header { len: payload.1, ..packet(port, op::RW) }.encode());
        let mut window = MAX_VSOCK_BACKLOG_BYTES;
        for _ in 0..VSOCK_BULK_THRESHOLD_BYTES / payload.1 {
            guest.add(TX, &[header, payload]);
            window = guest.receive().last().map_or(window, |(update, _)| update.buf_alloc);
            assert!(guest.take_used(TX).is_some());
            assert_eq!(read(&mut client).0.len(), payload.1 as usize);
        }
        (window, port, client)
    };
    let wide: Vec<_> = (0..MAX_VSOCK_BULK_CONNECTIONS).map(|_| window_after_bulk(&mut guest)).collect();
    assert!(wide.iter().all(|(window, ..)| *window == VSOCK_BULK_WINDOW_BYTES));
    let (window, _, _client) = window_after_bulk(&mut guest);
    assert_eq!(window, MAX_VSOCK_BACKLOG_BYTES);

    guest.send(packet(wide[0].1, op::RST), b"");
    assert_eq!(window_after_bulk(&mut guest).0, VSOCK_BULK_WINDOW_BYTES);
}

#[test]
fn a_guest_with_a_small_buffer_is_given_credit_in_time() {
    let mut guest = guest();
    let (_client, port) = guest.connect();
    guest.send(Header { buf_alloc: 1000, ..packet(port, op::RW) }, &text(1000));
    assert_eq!(guest.expect(op::CREDIT_UPDATE).fwd_cnt, 1000);
    guest.send(packet(port, op::CREDIT_REQUEST), b"");
    guest.expect(op::CREDIT_UPDATE);
}

#[test]
fn a_slow_client_gets_every_byte_however_the_guest_ends() {
    let endings: [fn(&mut Guest, u32); 4] = [
        |guest, port| guest.send(shutdown(port, shut::SEND), b""),
        |guest, port| guest.send(shutdown(port, shut::BOTH), b""),
        |guest, port| guest.send(packet(port, op::RST), b""),
        |guest, _| guest.start(u64::MAX),
    ];
    for end in endings {
        let mut guest = guest();
        let (mut client, port) = guest.connect();
        let sent = flood(&mut guest, port);
        end(&mut guest, port);
        assert!(read_to_end(&mut guest, &mut client) == sent);
    }
}

#[test]
fn a_guest_that_overruns_its_credit_is_reset() {
    let mut guest = guest();
    let (_client, port) = guest.connect();
    flood(&mut guest, port);
    guest.send(packet(port, op::RW), &text(128 << 10));
    guest.expect(op::RST);
}

#[test]
fn the_guest_can_answer_after_the_client_half_closes() {
    let mut guest = guest();
    let (mut client, port) = guest.connect();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.expect(op::SHUTDOWN).flags, shut::SEND);
    guest.send(packet(port, op::RW), b"answer");
    guest.send(shutdown(port, shut::BOTH), b"");
    guest.expect(op::RST);
    assert_eq!((read(&mut client), guest.counter("openConnections")), ((b"answer".into(), true), 0));
}

#[test]
fn a_client_can_send_after_the_guest_half_closes_and_then_close() {
    let mut guest = guest();
    let (mut client, port) = guest.connect();
    guest.send(shutdown(port, shut::SEND), b"");
    assert_eq!(read(&mut client), (vec![], true));
    client.write_all(&text(150_000)).unwrap();
    drop(client);
    let mut packets = guest.receive();
    let (last, _) = packets.pop().unwrap();
    assert_eq!((last.op, last.flags, guest.counter("openConnections")), (op::SHUTDOWN, shut::BOTH, 0));
    assert!(packets.into_iter().flat_map(|packet| packet.1).eq(text(150_000)));
}

#[test]
fn each_side_learns_that_the_other_stopped_reading() {
    let mut guest = guest();
    let (mut client, port) = guest.connect();
    guest.send(shutdown(port, shut::RECEIVE), b"");
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);

    let (client, port) = guest.connect();
    client.shutdown(Shutdown::Read).unwrap();
    guest.send(packet(port, op::RW), b"x");
    assert_eq!(guest.expect(op::SHUTDOWN).flags, shut::RECEIVE);
}

#[test]
fn a_busy_connection_does_not_hold_up_another() {
    let mut guest = guest();
    let (mut busy, _) = guest.connect();
    let (mut quiet, port) = guest.connect();
    busy.write_all(&text(150_000)).unwrap();
    quiet.write_all(b"x").unwrap();
    assert!(guest.receive()[..2].iter().any(|packet| packet.0.src_port == port));
}

#[test]
fn a_client_beyond_the_limit_waits_for_a_place() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut guest = guest();
    let dial = |_| {
        guest.step();
        guest.dial(b"CONNECT 52\n")
    };
    let _clients: Vec<_> = (0..=MAX_VSOCK_CONNECTIONS).map(dial).collect();
    let requests = guest.receive();
    assert_eq!(requests.len(), MAX_VSOCK_CONNECTIONS);
    guest.send(packet(requests[0].0.src_port, op::RST), b"");
    guest.expect(op::REQUEST);
}
