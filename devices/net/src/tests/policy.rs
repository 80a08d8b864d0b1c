//! Each address that is tried here has a server, so only the policy can stop a connection.

use std::io::{ErrorKind, Read};
use std::net::TcpListener;

use ramet_protocol::limits::{MAX_LOGGED_REFUSALS_PER_SECOND, MAX_REMEMBERED_ANSWERS};
use ramet_protocol::net::HOST_ADDRESS;
use ramet_tests::world::{OWN, PRIVATE, PUBLIC, RESOLVER, World, isolated};

use super::*;
use crate::policy::{Answers, Policy};

fn policy(base: Base, allow: &[&str], deny: &[&str]) -> Config {
    Config { servers: vec![(RESOLVER, 53).into()], ..config(base, allow, deny) }
}

fn with_servers(test: impl FnOnce(&World)) {
    isolated(|world| {
        let _servers =
            [80, 443].map(|port| (world.listen(port), TcpListener::bind(("0.0.0.0", port)).unwrap()));
        test(world)
    });
}

impl Guest {
    /// `HOST:PORT`, resolved first if it is a name.
    fn reaches(&mut self, server: &str) -> bool {
        let (host, port) = server.split_once(':').unwrap();
        let address = host.parse().ok().or_else(|| self.resolve(host));
        address.and_then(|address| self.connect(address, port.parse().unwrap())).is_some()
    }
}

/// Each server is tried by a new guest, which has resolved nothing else.
#[track_caller]
fn check(policy: Config, through: &[&str], stopped: &[&str]) {
    for server in through.iter().chain(stopped) {
        let mut guest = Guest::new(policy.clone());
        let is_open = through.contains(server);
        assert_eq!(
            (guest.reaches(server), guest.counter("refused")),
            (is_open, (!is_open).into()),
            "{server}"
        );
    }
}

#[test]
fn internet_is_public_addresses_that_are_not_the_hosts() {
    with_servers(|_| {
        let special =
            [HOST_ADDRESS, GATEWAY_ADDRESS, Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST];
        let closed = special.into_iter().chain(OWN).chain(PRIVATE).chain([Ipv4Addr::new(224, 0, 0, 1)]);
        let closed: Vec<_> = closed.map(|address| format!("{address}:80")).collect();
        let closed = closed.iter().map(String::as_str).chain(["private.test:80", "host.ramet.internal:80"]);
        let closed: Vec<_> = closed.collect();
        // With this, binding to an address no longer tells whether it is the host's.
        std::fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1").unwrap();
        check(policy(Base::Internet, &[], &[]), &["203.0.113.1:80", "a.test:443"], &closed);
        let broad = ["*", ":80", "0.0.0.0/0", "*.test", "*.ramet.internal"];
        check(policy(Base::None, &broad, &[]), &["203.0.113.1:80", "a.test:443"], &closed);
    });
}

#[test]
fn none_reaches_nothing_and_tells_the_resolver_nothing() {
    with_servers(|world| {
        check(policy(Base::None, &[], &[]), &[], &["203.0.113.1:80", "a.test:80", "10.0.0.53:53"]);
        check(policy(Base::None, &["a.test", "203.0.113.0/24"], &[]), &["a.test:80"], &["secret.a.test:80"]);
        assert_eq!(*world.asked.lock().unwrap(), ["a.test"]);
    });
}

#[test]
fn a_name_allows_the_addresses_that_it_resolved_to() {
    with_servers(|_| {
        let rules = policy(Base::None, &["a.test:443", "alias.test", "private.test:80"], &[]);
        let stopped = ["a.test:80", "b.a.test:443", "203.0.113.1:443", "private.test:443", "10.1.2.3:80"];
        check(rules, &["A.test:443", "alias.test:80", "private.test:80"], &stopped);
    });
}

#[test]
fn a_wildcard_allows_the_names_below_it() {
    with_servers(|_| {
        let rules = policy(Base::None, &["*.a.test:443"], &[]);
        let stopped = ["a.test:443", "xa.test:443", "x.a.test:80", "x.a.test.b:443", "private.a.test:443"];
        check(rules.clone(), &["x.a.test:443", "y.x.a.test:443"], &stopped);
        // The labels `x.a` and `test`.
        let mut dotted = query("x_a.test", 1);
        dotted[14] = b'.';
        assert_eq!(Guest::new(rules).ask(&dotted)[7], 0);
    });
}

#[test]
fn a_block_allows_its_addresses_even_private_ones() {
    with_servers(|_| {
        let rules = policy(Base::None, &["10.0.0.0/8:80", "203.0.113.2", "169.254.7.7", "192.0.2.3"], &[]);
        let through = ["10.1.2.3:80", "203.0.113.2:443", "169.254.7.7:80", "192.0.2.3:80"];
        check(rules, &through, &["10.1.2.3:443", "203.0.113.1:80", "192.168.0.1:80", "192.0.2.2:80"]);
    });
}

#[test]
fn a_port_or_a_range_allows_that_much_of_the_internet() {
    with_servers(|_| {
        for rule in [":443", ":81-443"] {
            check(
                policy(Base::None, &[rule], &[]),
                &["a.test:443", "203.0.113.2:443"],
                &["a.test:80", "10.1.2.3:443"],
            );
        }
    });
}

#[test]
fn the_host_is_opened_by_its_name_or_its_address() {
    with_servers(|_| {
        for rule in ["host.ramet.internal:80", "198.19.249.254:80", "127.0.0.1:80"] {
            let stopped = ["host.ramet.internal:443", "192.0.2.2:80", "127.0.0.1:80", "0.0.0.0:80"];
            check(policy(Base::Internet, &[rule], &[]), &["host.ramet.internal:80"], &stopped);
        }
        // As in an emulated host, where a private address leads to the real one.
        let moved = |rule| Config { host: PRIVATE[0], ..policy(Base::Internet, &[rule], &[]) };
        check(moved(HOST_NAME), &["host.ramet.internal:80"], &["10.0.0.53:53"]);
        check(moved("10.0.0.0/8"), &["10.0.0.53:53"], &["host.ramet.internal:80", "10.1.2.3:80"]);
    });
}

#[test]
fn a_dns_server_cannot_open_the_host_or_a_link_local_address() {
    with_servers(|_| {
        let rules = Config { host: PRIVATE[0], ..policy(Base::None, &["private.test"], &[]) };
        check(rules.clone(), &[], &["private.test:80"]);
        let policy = Policy { egress: rules.egress, host: rules.host, answers: Answers::default() };
        for address in [HOST_ADDRESS, GATEWAY_ADDRESS, Ipv4Addr::new(169, 254, 7, 7)].into_iter().chain(OWN) {
            assert_eq!(policy.believes(address), Ok(false), "{address}");
        }
        assert_eq!(policy.believes(PUBLIC[0]), Ok(true));
    });
}

#[test]
fn a_deny_rule_covers_the_address_behind_the_hosts_name() {
    with_servers(|_| {
        let rules = Config { host: PRIVATE[0], ..policy(Base::None, &[HOST_NAME], &["10.0.0.0/8:80"]) };
        check(rules, &["host.ramet.internal:443"], &["host.ramet.internal:80", "10.1.2.3:80"]);
    });
}

#[test]
fn each_kind_of_deny_rule_wins_over_any_allow_rule() {
    with_servers(|_| {
        let allow = ["other.a.test", "203.0.113.2", "*"];
        for rule in ["other.a.test", "other.a.test:80", "*.a.test", "203.0.113.2", "203.0.113.2/31:80", ":80"]
        {
            check(policy(Base::Internet, &allow, &[rule]), &["b.test:443"], &["other.a.test:80"]);
        }
        check(policy(Base::Internet, &[], &["a.test:80"]), &["a.test:443"], &["a.test:80"]);
        check(policy(Base::Internet, &[], &["*.cdn.test"]), &["other.test:80"], &["alias.test:80"]);
    });
}

#[test]
fn a_child_may_use_what_its_parent_resolved() {
    with_servers(|_| {
        let rules = || policy(Base::None, &["a.test"], &[]);
        let mut parent = Guest::new(rules());
        assert!(!parent.fork(rules()).reaches("203.0.113.1:80"));
        parent.resolve("a.test");
        assert!(parent.fork(rules()).reaches("203.0.113.1:80"));
    });
}

#[test]
fn a_new_policy_resets_both_ends_of_just_the_flows_that_it_forbids() {
    isolated(|world| {
        let mut guest = Guest::new(policy(Base::Internet, &[], &[]));
        let listener = world.listen(80);
        assert!(guest.reaches("a.test:80") && guest.reaches("other.test:80"));
        guest.nat.configure(policy(Base::Internet, &[], &["a.test"]));
        let (ip, segment) = guest.next();
        assert!(ip.source == PUBLIC[0] && Tcp::parse(&segment).unwrap().0.has(RST));
        assert_eq!(
            listener.accept().unwrap().0.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert_eq!(guest.counter("flows"), 1);
        let Refusal { protocol, destination, name, reason, .. } = guest.refusals.try_recv().unwrap();
        assert_eq!(
            [protocol, destination, name.unwrap(), reason],
            ["tcp", "203.0.113.1:80", "a.test", "denied by the rule a.test"]
        );
    });
}

#[test]
fn a_flood_of_refusals_is_counted_but_not_logged() {
    let mut guest = Guest::new(config(Base::None, &[], &[]));
    (0..100).for_each(|_| guest.send(HOST_ADDRESS, UDP, &udp(9, b"")));
    assert_eq!(guest.refusals.try_iter().count(), MAX_LOGGED_REFUSALS_PER_SECOND as usize);
    guest.skew += Duration::from_secs(2);
    guest.try_next();
    guest.send(HOST_ADDRESS, UDP, &udp(9, b""));
    let skipped = 100 - u64::from(MAX_LOGGED_REFUSALS_PER_SECOND);
    assert_eq!((guest.refusals.try_recv().unwrap().skipped, guest.counter("refused")), (skipped, 101));
}

#[test]
fn the_answer_that_was_given_longest_ago_is_forgotten_first() {
    let mut answers = Answers::default();
    for number in (0..MAX_REMEMBERED_ANSWERS as u32).chain([0, u32::MAX]) {
        answers.remember(number.into(), "a.test");
    }
    assert_eq!([0, 1, 2].map(|number: u32| answers.names(number.into()).count()), [1, 0, 1]);
    assert_eq!(answers.oldest_first().len(), MAX_REMEMBERED_ANSWERS);
}
