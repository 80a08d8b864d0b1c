//! Published ports and the gateway.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use ramet_protocol::net::GUEST_ADDRESS;
use ramet_tests::web::{answer, ask, connect, connect_at, get, serve_on_host};
use ramet_tests::{Home, Vm, host, shared, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn publish(vm: &Vm, port: u16) -> u16 {
    let url = vm.attempt("publish", &[&port.to_string()]).ok();
    url.strip_prefix("http://localhost:").unwrap().parse().unwrap()
}

/// Runs a script for each connection to a port of the guest.
fn serve_script(vm: &Vm, port: u16, script: &str) {
    vm.sh(&format!(
        "cat >/run/serve{port} <<'END'\n{script}\nEND
         nc -ll -p {port} -e sh /run/serve{port} >/dev/null 2>&1 &
         until netstat -ltn | grep -q ':{port} '; do sleep 0.1; done"
    ));
}

#[test]
fn ten_forks_of_a_web_server_each_answer_on_their_own_port_and_connect_out() {
    let home = Home::fresh().without_seal_checks();
    let outside = serve_on_host("outside");
    let parent = home.boot(&["--publish", "80", "--allow", &format!("host.ramet.internal:{outside}")]);
    parent.serve_page("80", "parent");
    let forks: [Vm; 10] = parent.forks();
    for fork in &forks {
        fork.sh(&format!("echo {} >/run/web/80/index.html", fork.id()));
    }
    let ports: BTreeSet<_> = forks.iter().chain([&parent]).map(|vm| vm.host_port(80)).collect();
    assert_eq!(ports.len(), 11);
    for fork in &forks {
        assert_eq!(get(fork.host_port(80)), fork.id());
        assert_eq!(fork.fetch_from_host(outside).unwrap(), "outside");
    }
    assert_eq!(get(parent.host_port(80)), "parent");
}

#[test]
fn two_hundred_requests_at_once_are_all_answered() {
    let vm = shared().vm();
    vm.serve_page("80", "page");
    let port = publish(&vm, 80);
    let clients: Vec<_> = (0..200).map(|_| ask(connect(port), "localhost")).collect();
    clients.into_iter().for_each(|client| assert_eq!(answer(client), (200, "page".to_owned())));
}

#[test]
#[ignore = "slow"]
fn a_thousand_connections_are_open_at_once_and_commands_still_run() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let home = Home::fresh();
    let vm = home.create(&["--memory", "512M", "--disk", "64M", "--publish", "7"]);
    vm.sh("nc -ll -p 7 -e cat >/dev/null 2>&1 & until netstat -ltn | grep -q ':7 '; do sleep 0.1; done");
    let port = vm.host_port(7);
    let clients: Vec<_> = (0..1000).map(|_| connect(port)).collect();
    for round in ["first", "second"] {
        for (index, mut client) in clients.iter().enumerate() {
            let line = format!("{round} {index}\n");
            let mut echo = String::new();
            client.write_all(line.as_bytes()).unwrap();
            BufReader::new(client).read_line(&mut echo).unwrap();
            assert_eq!(echo, line);
        }
        assert_eq!(vm.sh("pidof cat | wc -w"), "1000");
    }
}

#[test]
fn a_server_on_any_of_the_guests_addresses_answers_at_the_hosts_localhost() {
    let vm = shared().vm();
    let mut localhost: Vec<IpAddr> = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    localhost.retain(|address| TcpListener::bind((*address, 0)).is_ok());
    for (port, address) in (81..).zip(["0.0.0.0", "127.0.0.1", "[::1]", &GUEST_ADDRESS.to_string()]) {
        vm.serve_page(&format!("{address}:{port}"), address);
        let host_port = publish(&vm, port);
        for from in &localhost {
            assert_eq!(answer(ask(connect_at(*from, host_port), "localhost")), (200, address.to_owned()));
        }
    }
}

#[test]
fn all_data_arrives_after_a_half_close_and_the_connection_is_freed() {
    let vm = shared().vm();
    let sent = host::random_bytes(3_000_000);
    serve_script(&vm, 7, "cat >/run/got; cat /run/got");
    let descriptors = || vm.sh("ls -l /proc/[0-9]*/fd 2>/dev/null | grep -c socket:");
    let port = publish(&vm, 7);
    let before = descriptors();

    let mut client = connect(port);
    let mut got = Vec::new();
    client.write_all(&sent).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    client.read_to_end(&mut got).unwrap();
    assert!(got == sent);
    wait_until("the guest has closed its sockets", || descriptors() == before);

    let traffic = vm.inspect().traffic;
    assert!(traffic.sent_bytes >= 3_000_000 && traffic.received_bytes >= 3_000_000, "{traffic:?}");
    vm.go_through(&["suspend"]);
    assert!(vm.inspect().traffic.sent_bytes >= traffic.sent_bytes);
}

#[test]
fn a_parent_keeps_its_connection_across_a_fork_and_the_child_drops_it() {
    let parent = shared().vm();
    serve_script(&parent, 7, "exec cat");
    let client = connect(publish(&parent, 7));
    let sent = host::random_bytes(2_000_000);
    thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(&sent).and_then(|()| client.shutdown(Shutdown::Write)).unwrap());
        let mut got = vec![0; 1000];
        (&client).read_exact(&mut got).unwrap();
        let child = parent.fork();
        (&client).read_to_end(&mut got).unwrap();
        assert!(got == sent);
        wait_until("the child's server has lost its client", || child.sh("pidof cat || true").is_empty());
    });
}

#[test]
fn the_address_stays_through_suspend_rollback_stop_and_a_daemon_restart() {
    let home = Home::fresh();
    let vm = home.boot(&["--publish", "80"]);
    vm.serve_page("80", "page");
    let port = vm.host_port(80);
    let snapshot = vm.snapshot();
    let gateway = home.status().gateway.unwrap().port;
    let is_closed_promptly = || {
        let read = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).and_then(io::read_to_string);
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    };
    vm.go_through(&["suspend"]);
    assert_eq!(get(port), "page");

    vm.go_through(&["kill"]);
    is_closed_promptly();
    vm.attempt("rollback", &[&snapshot]).ok();
    assert_eq!(get(port), "page");

    host::kill(home.daemon_pid());
    assert_eq!((vm.host_port(80), get(port)), (port, "page".to_owned()));

    home.ramet(&["shutdown"]).ok();
    let other_program = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
    let started = vm.attempt("start", &[]);
    assert!(started.status.success() && started.stderr.contains(&format!("host port {port} is in use")));
    drop(other_program);
    wait_until("the daemon has the port back", || vm.inspect().ports[0].error.is_none());
    assert_eq!((get(port), home.status().gateway.unwrap().port), ("page".to_owned(), gateway));
}

#[test]
fn a_port_in_use_is_named_and_no_vm_is_made() {
    let home = Home::fresh();
    let taken = serve_on_host("");
    let created = home.ramet(&["vm", "create", "--publish", "80", "--publish", &format!("{taken}:81")]);
    created.fails(1, &format!("host port {taken} is in use"));
    assert!(home.list().is_empty());
}

/// The handshake of RFC 6455, one text frame, and then an echo of whatever comes.
const WEBSOCKET_SERVER: &str = r#"
    while read -r name value && [ -n "$value" ]; do
        [ "$name" != Sec-WebSocket-Key: ] || key=${value%?}
    done
    accept=$(printf %s "${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11" | sha1sum | cut -c1-40 | xxd -r -p | base64)
    printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n'
    printf 'Sec-WebSocket-Accept: %s\r\n\r\n\201\002hi' "$accept"
    exec cat"#;

#[test]
fn the_gateway_leads_to_pages_and_websockets() {
    let vm = shared().vm();
    let gateway = shared().status().gateway.unwrap().port;
    let through = |port| answer(ask(connect(gateway), &format!("{port}-{}.localhost:{gateway}", vm.id())));
    vm.serve_page("127.0.0.1:3000", "preview");
    assert!(matches!(through(3000), (401, page) if page.contains("not published")));
    ["3000", "3001", "9000"].iter().for_each(|port| drop(vm.attempt("publish", &[port]).ok()));
    assert_eq!(through(3000), (200, "preview".to_owned()));
    assert!(matches!(through(3001), (502, page) if page.contains("nothing listens on port 3001")));

    serve_script(&vm, 9000, WEBSOCKET_SERVER);
    let mut client = BufReader::new(connect(gateway));
    let request = format!(
        "GET /socket HTTP/1.1\r\nHost: 9000-{}.localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n",
        vm.id()
    );
    client.get_mut().write_all(request.as_bytes()).unwrap();
    let head: Vec<_> =
        (&mut client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains(" 101 ") && head.concat().contains("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="), "{head:?}");
    let mut frames = [0; 12];
    client.get_mut().write_all(b"\x81\x82\0\0\0\0yo").and_then(|()| client.read_exact(&mut frames)).unwrap();
    assert_eq!(&frames, b"\x81\x02hi\x81\x82\0\0\0\0yo");

    vm.go_through(&["suspend"]);
    assert!(matches!(client.read(&mut frames), Ok(0)));
    assert_eq!(through(3000), (200, "preview".to_owned()));
    vm.go_through(&["kill"]);
    assert!(matches!(through(3000), (503, page) if page.contains("stopped")));
}
