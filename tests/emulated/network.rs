//! Ports and egress through an emulated host.

use std::net::{Ipv4Addr, TcpListener};

use ramet_protocol::net::HOST_NAME;
use ramet_tests::web::{answer, ask, connect, get, serve_on, serve_on_host};
use ramet_tests::world::{OWN, PRIVATE, World, ip, isolated};
use ramet_tests::{Home, wait_until};

use super::serve;

#[test]
fn ports_and_egress_are_those_of_the_real_host() {
    isolated(check_ports_and_egress);
}

/// The inner daemon logs the cause, and the outer process ends only when the emulated host has.
#[test]
fn a_gateway_port_in_use_is_the_one_line_error_of_the_command_that_starts_the_daemon() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = taken.local_addr().unwrap();
    let home = Home::configured(&format!("emulate = true\ngatewayListen = \"{address}\""));
    let cause =
        format!("cannot start the daemon: cannot start the gateway: host port {} is in use", address.port());
    home.ramet(&["vm", "list"]).fails(1, &cause);
}

fn check_ports_and_egress(world: &World) {
    let home = Home::fresh();
    let on_loopback = serve_on_host("loopback");
    serve_on(world.listen(80), "world");
    serve_on(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap(), "host");
    let [own, private] = [OWN[1], PRIVATE[0]].map(|address| address.to_string());
    let daemon = serve(&home);
    let vm = home.boot(&["--name", "web", "--publish", "8080:80"]);
    vm.serve_page("127.0.0.1:80", "page");
    let gateway = home.status().gateway.unwrap().port;
    let check_ports = || {
        assert_eq!(get(8080), "page");
        assert_eq!(answer(ask(connect(gateway), "80-web.localhost")), (200, "page".to_owned()));
    };
    check_ports();
    vm.attempt("publish", &[&format!("{on_loopback}:81")])
        .fails(1, &format!("host port {on_loopback} is in use"));
    let fork = vm.fork();
    let forks_port = fork.host_port(80);
    assert_eq!(get(forks_port), "page");
    // The port's answer is cut, and must not look whole.
    let cut = connect(forks_port);
    fork.go_through(&["kill"]);
    assert_eq!(std::io::read_to_string(cut).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    drop(fork);
    TcpListener::bind((Ipv4Addr::LOCALHOST, forks_port)).unwrap();

    assert_eq!(vm.fetch("example.test"), Some("world".to_owned()));
    let host = format!("{HOST_NAME}:{on_loopback}");
    // The last is QEMU's own way to the real host's loopback.
    for closed in [&host, &own, &private, "10.0.2.2"] {
        assert_eq!(vm.fetch(closed), None, "{closed}");
    }
    ip("address add 192.0.2.4/24 dev world");
    wait_until("a new address of the host's is closed too", || vm.fetch("192.0.2.4").is_none());
    vm.attempt("network", &["--allow", &host, "--allow", &own]).ok();
    assert_eq!([vm.fetch(&host).unwrap(), vm.fetch(&own).unwrap()], ["loopback", "host"]);

    home.ramet(&["shutdown"]).ok();
    daemon.finish().ok();
    vm.go_through(&["start"]);
    check_ports();
    assert_eq!(vm.fetch(&host).unwrap(), "loopback");
}
