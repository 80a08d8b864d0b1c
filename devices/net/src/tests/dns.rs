use std::net::UdpSocket;

use ramet_protocol::net::HOST_ADDRESS;
use ramet_tests::world::{PUBLIC, RESOLVER, TXT, answer, isolated};

use super::*;
use crate::dns::hosts;
use crate::dns::message::{Code, with_length};
use crate::wire::FIN;

fn asking(servers: &[(Ipv4Addr, u16)]) -> Guest {
    let servers = servers.iter().map(|server| (*server).into()).collect();
    Guest::new(Config { servers, ..config(Base::Internet, &[], &[]) })
}

#[test]
fn every_type_of_record_gets_the_resolvers_own_answer() {
    isolated(|_| {
        let mut guest = asking(&[(RESOLVER, 53)]);
        for (name, kind) in
            [("A.test", 1), ("a.test", 28), ("_x._tcp.test", 33), ("a.test", TXT), ("1.2.in-addr.arpa", 12)]
        {
            assert_eq!(guest.ask(&query(name, kind)), answer(&query(name, kind), 512));
        }
        assert_eq!(guest.counter("flows"), 0);
    });
}

#[test]
fn a_reply_too_large_for_udp_is_marked_and_comes_whole_over_tcp() {
    isolated(|_| {
        let mut guest = asking(&[(RESOLVER, 53)]);
        let large = query("large.test", TXT);
        let small = query("a.test", 1);
        assert_eq!(guest.ask(&large)[2] & 2, 2);
        let mut stream = guest.connect(GATEWAY_ADDRESS, 53).unwrap();
        let both = [with_length(&large), with_length(&small)].concat();
        guest.write(&mut stream, 0, &both[..1]);
        guest.write(&mut stream, FIN, &both[1..]);
        let replies = [large, small].map(|query| with_length(&answer(&query, usize::MAX))).concat();
        assert!(replies.len() > 8000 && guest.read_to_end(&mut stream) == (replies, FIN));
        assert_eq!(guest.counter("flows"), 0);
    });
}

#[test]
fn a_resolver_that_is_down_or_silent_gives_way_to_the_next() {
    isolated(|_| {
        let down = (Ipv4Addr::LOCALHOST, 1);
        let silent = (Ipv4Addr::LOCALHOST, 2);
        let _silent = UdpSocket::bind(silent).unwrap();
        assert_eq!(asking(&[down, silent, (RESOLVER, 53)]).resolve("a.test"), Some(PUBLIC[0]));
        assert!(Code::ServerFailure.is_in(&asking(&[down]).ask(&query("a.test", 1))));
    });
}

#[test]
fn the_hosts_own_names_need_no_resolver() {
    let hosts = hosts("127.0.0.1 localhost app.test\n10.9.9.9 db");
    let mut guest =
        Guest::new(Config { hosts, ..config(Base::None, &[HOST_NAME, "localhost", "app.test", "db"], &[]) });
    let found =
        ["Host.Ramet.Internal", "app.test", "localhost", "db"].map(|name| guest.resolve(name).unwrap());
    assert_eq!(found, [HOST_ADDRESS, HOST_ADDRESS, Ipv4Addr::LOCALHOST, Ipv4Addr::new(10, 9, 9, 9)]);
    let reply = guest.ask(&query(HOST_NAME, 28));
    assert!(Code::Success.is_in(&reply) && reply[7] == 0);
}
