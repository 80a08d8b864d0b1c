//! `ssh -L`, `-D`, `-W` and `-R`.

use std::net::{Ipv4Addr, TcpListener};

use ramet_protocol::net::HOST_NAME;
use ramet_tests::web::serve_on_host;
use ramet_tests::{MIB, host};

use super::{ADD_ANN, SshClient, at, suspended};
use crate::support::{home, small, vm_from};

#[test]
fn a_local_forward_reaches_the_guests_servers_with_all_its_data() {
    let vm = vm_from(small());
    let person = SshClient::operator(home());
    vm.serve_page("127.0.0.1:80", "inside");
    vm.sh("nc -ll -p 7 -e cat >/dev/null 2>&1 & until netstat -ltn | grep -q ':7 '; do sleep 0.1; done");
    vm.go_through(&["suspend"]);
    let place = at(vm.id());
    let bytes = host::random_bytes(2 * MIB);
    let echoed = person.start("ssh", &["-W", "localhost:7", &place]).feed(bytes.clone()).finish();
    echoed.ok();
    assert!(echoed.stdout == bytes);

    let socks = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().to_string();
    let mut ssh = person.start("ssh", &["-L", "./web:127.0.0.1:80", "-D", &socks, &place, "echo open; cat"]);
    assert_eq!(ssh.line(), "open");
    let many = person
        .sh("curl -sS --noproxy '*' --parallel --parallel-immediate --unix-socket web 'http://web/?[1-8]'");
    assert_eq!(many, ["inside"; 8].join("\n"));
    assert_eq!(
        person.sh(&format!("curl -sS --noproxy '' --socks5-hostname {socks} http://localhost/")),
        "inside"
    );
    ssh.finish().ok();
}

#[test]
fn a_local_forward_leaves_from_the_guest_and_under_its_policy() {
    let vm = suspended("");
    let person = SshClient::operator(home());
    let port = serve_on_host("outside");
    let fetch = |host: &str| {
        let ssh = person.start("ssh", &["-W", &format!("{host}:{port}"), &at(vm.id())]);
        ssh.feed("GET / HTTP/1.0\r\n\r\n".into()).finish()
    };
    for host in ["127.0.0.1", HOST_NAME] {
        let refused = fetch(host);
        assert_eq!(refused.exits(255), "");
        assert!(refused.stderr.contains("open failed: connect failed: cannot"), "{}", refused.stderr);
    }
    vm.attempt("network", &["--allow", &format!("{HOST_NAME}:{port}")]).ok();
    assert!(fetch(HOST_NAME).ok().ends_with("outside"));
}

#[test]
fn a_remote_forward_listens_in_the_guest_as_its_user_until_a_suspend() {
    let vm = suspended(ADD_ANN);
    let person = SshClient::operator(home());
    let port = serve_on_host("from the client");
    let as_ann = at(&format!("{}+ann", vm.id()));
    let forward = |from: u16, command| {
        person.start("ssh", &["-R", &format!("{from}:127.0.0.1:{port}"), &as_ann, command])
    };
    let mut ssh =
        forward(8080, "for n in 1 2 3; do wget -qO- http://127.0.0.1:8080/ & done; wait; echo; cat");
    assert_eq!(ssh.line(), "from the client".repeat(3));
    assert_eq!(
        vm.sh("awk '$2 ~ /:1F90$/ && $4 == \"0A\" { print $2, $8 }' /proc/net/tcp"),
        "0100007F:1F90 1000"
    );
    for taken_or_privileged in [8080, 80] {
        forward(taken_or_privileged, "true").finish().fails(255, "remote port forwarding failed");
    }
    vm.go_through(&["suspend"]);
    let ended = ssh.finish();
    assert!(!ended.status.success() && ended.stderr.contains("was suspended"), "{}", ended.stderr);
    assert_eq!(forward(8080, "wget -qO- http://127.0.0.1:8080/").finish().ok(), "from the client");
}
