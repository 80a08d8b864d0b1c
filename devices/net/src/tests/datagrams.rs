use std::net::UdpSocket;

use ramet_protocol::net::{GATEWAY_MAC, HOST_ADDRESS};
use ramet_tests::world::{PRIVATE, PUBLIC, isolated};

use super::*;
use crate::is_traffic;
use crate::wire::ICMP;

fn bind() -> (UdpSocket, u16) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

fn ping(guest: &mut Guest, address: Ipv4Addr) -> Vec<u8> {
    guest.send(address, ICMP, &[8, 0, 0, 0, 0xab, 0xcd, 0, 1, b'h', b'i']);
    guest.next().1
}

#[test]
fn arp_is_answered_for_the_gateway_and_the_host_alone() {
    let mut guest = Guest::on_loopback();
    for (target, is_known) in [(GATEWAY_ADDRESS, true), (HOST_ADDRESS, true), (GUEST_ADDRESS, false)] {
        let request = [&[0; 24][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[0; 16], &target.octets()].concat();
        guest.nat.send(&[IoSlice::new(&request)]).unwrap();
        let mut reply = [0; 1526];
        assert_eq!(guest.nat.receive(&mut [IoSliceMut::new(&mut reply)]).is_some(), is_known);
        assert_eq!(reply[34..44] == [&GATEWAY_MAC[..], &target.octets()].concat(), is_known);
    }
}

#[test]
fn only_its_peer_can_answer_a_datagram_and_the_flow_ends_when_idle() {
    let mut guest = Guest::on_loopback();
    let (server, port) = bind();
    guest.send(HOST_ADDRESS, UDP, &udp(port, b"odd"));
    let mut heard = [0; 9];
    let (length, nat) = server.recv_from(&mut heard).unwrap();
    assert_eq!(&heard[..length], b"odd");
    bind().0.send_to(b"stranger", nat).unwrap();
    server.send_to(&[7; 60_001], nat).unwrap();
    let (ip, reply) = guest.next();
    assert!(ip.source == HOST_ADDRESS && reply[8..] == [7; 60_001]);
    guest.skew += Duration::from_secs(61);
    assert_eq!((guest.try_next().is_some(), guest.counter("flows")), (false, 0));
}

#[test]
fn a_datagram_in_fragments_arrives_whole() {
    let mut guest = Guest::on_loopback();
    let (server, port) = bind();
    let data: Vec<u8> = (0..65_507).map(|at| (at % 251) as u8).collect();
    let datagram = udp(port, &data);
    for (index, piece) in datagram.chunks(1480).enumerate() {
        let mut frame = frame(HOST_ADDRESS, UDP, piece);
        let header = &mut frame[LINK_BYTES..][..20];
        let field = (index * 185) as u16 | if piece.len() == 1480 { 0x2000 } else { 0 };
        header[6..8].copy_from_slice(&field.to_be_bytes());
        header[10..12].fill(0);
        let checksum = !wire::sum(&[header]);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        guest.nat.send(&[IoSlice::new(&frame)]).unwrap();
    }
    let mut heard = vec![0; 70_000];
    let length = server.recv(&mut heard).unwrap();
    assert!(heard[..length] == data);
}

#[test]
fn a_closed_port_and_a_forbidden_address_each_get_their_icmp_error() {
    isolated(|_| {
        let mut guest = Guest::new(config(Base::Internet, &[], &[]));
        for (address, code) in [(PUBLIC[0], 3), (PRIVATE[0], 13)] {
            guest.send(address, UDP, &udp(9, b"x"));
            let (_, error) = guest.next();
            assert_eq!((&error[..2], &error[28..]), (&[3, code][..], &udp(9, b"x")[..8]));
        }
    });
}

#[test]
fn ping_works_where_the_host_and_the_policy_allow_it() {
    isolated(|_| {
        let mut guest = Guest::new(config(Base::Internet, &[], &[":1-65535"]));
        assert_eq!(ping(&mut guest, GATEWAY_ADDRESS)[0], 0);
        assert_eq!(ping(&mut guest, PUBLIC[0])[..2], [3, 13]);
        assert!(guest.refusals.try_recv().unwrap().reason.contains("ping_group_range"));
        std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
        let reply = ping(&mut guest, PUBLIC[0]);
        assert_eq!((reply[0], &reply[4..]), (0, &[0xab, 0xcd, 0, 1, b'h', b'i'][..]));
        assert_eq!(ping(&mut guest, PRIVATE[0])[..2], [3, 13]);
        assert_eq!(ping(&mut Guest::new(config(Base::None, &[":80"], &[])), PUBLIC[0])[..2], [3, 13]);
    });
}

#[test]
fn keeping_a_connection_alive_is_not_traffic() {
    let segment = |flags, data: &[u8]| [&Tcp { flags, ..Tcp::default() }.to_bytes(1, 2)[..], data].concat();
    let packets =
        [(TCP, segment(ACK, b"")), (TCP, segment(ACK, b"x")), (TCP, segment(SYN, b"")), (UDP, udp(1, b""))];
    let counts = packets.map(|(protocol, payload)| is_traffic(&[frame(HOST_ADDRESS, protocol, &payload)]));
    assert_eq!(counts, [false, true, true, true]);
}
