//! The count of flows on which the guest may be waiting for an answer.

use std::io::{Read, Write};
use std::net::UdpSocket;

use ramet_protocol::limits::MAX_ANSWER_WAIT;
use ramet_protocol::net::HOST_ADDRESS;

use super::tcp::joined;
use super::*;
use crate::wire::FIN;

impl Guest {
    /// Takes in and acknowledges this many bytes.
    fn take(&mut self, stream: &mut Stream, bytes: usize) {
        let end = stream.acknowledged.wrapping_add(bytes as u32);
        while stream.acknowledged != end {
            let (tcp, data) = self.next_segment();
            stream.acknowledged = tcp.sequence.wrapping_add(data.len() as u32);
        }
        self.write(stream, 0, &[]);
    }
}

#[test]
fn an_http_request_counts_until_its_answer_is_whole_however_often_its_parts_are_sent() {
    let (mut guest, mut stream, mut peer) = joined();
    assert_eq!(guest.counter("awaiting"), 0);
    for _ in 0..2 {
        guest.write(&mut stream.clone(), 0, b"GET / HTTP/1.1\r\n\r\n");
    }
    stream.sequence = stream.sequence.wrapping_add(18);
    assert_eq!(guest.counter("awaiting"), 1);

    let start = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nab";
    peer.write_all(start).unwrap();
    while guest.next_segment().1.is_empty() {}
    // With no acknowledgement, it comes again.
    guest.skew += Duration::from_secs(2);
    guest.take(&mut stream, start.len());
    assert_eq!(guest.counter("awaiting"), 1);
    peer.write_all(b"cd").unwrap();
    guest.take(&mut stream, 2);
    assert_eq!(["flows", "awaiting"].map(|name| guest.counter(name)), [1, 0]);
}

#[test]
fn a_tls_connection_counts_after_its_server_has_spoken_up_to_the_bound() {
    let (mut guest, mut stream, mut peer) = joined();
    guest.write(&mut stream, 0, b"\x17\x03\x03request");
    peer.write_all(b"\x17\x03\x03ticket").unwrap();
    guest.take(&mut stream, 9);
    for (skew, count) in [(MAX_ANSWER_WAIT / 2, 1), (MAX_ANSWER_WAIT, 0)] {
        guest.skew = skew;
        guest.try_next();
        assert_eq!(["flows", "awaiting"].map(|name| guest.counter(name)), [1, count]);
    }
}

#[test]
fn a_guest_that_has_finished_sending_waits_until_its_peer_has_too() {
    let (mut guest, mut stream, mut peer) = joined();
    guest.write(&mut stream, FIN, b"request");
    peer.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(guest.counter("awaiting"), 1);
    drop(peer);
    guest.read_to_end(&mut stream);
    assert_eq!(guest.counter("awaiting"), 0);
}

#[test]
fn a_datagram_counts_until_one_comes_back() {
    let mut guest = Guest::on_loopback();
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    guest.send(HOST_ADDRESS, UDP, &udp(peer.local_addr().unwrap().port(), b"question"));
    assert_eq!(guest.counter("awaiting"), 1);
    peer.send_to(b"answer", peer.recv_from(&mut [0; 8]).unwrap().1).unwrap();
    guest.next();
    assert_eq!(guest.counter("awaiting"), 0);
}
