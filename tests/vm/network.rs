//! A guest's own way out, to servers in a made-up internet.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use ramet_protocol::net::{GATEWAY_ADDRESS, counter};
use ramet_protocol::vmm::{REFUSALS_FILE, Status};
use ramet_tests::world::{OWN, PRIVATE, PUBLIC, ip, isolated};
use ramet_tests::{Home, Job, MIB, TIMEOUT, Vm, Vmm, host, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

fn accept(listener: &TcpListener) -> TcpStream {
    rustix::net::sockopt::set_socket_timeout(listener, rustix::net::sockopt::Timeout::Recv, Some(TIMEOUT))
        .unwrap();
    let stream = listener.accept().unwrap().0;
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream
}

fn read_all(mut stream: &TcpStream) -> Vec<u8> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).unwrap();
    all
}

/// As `md5sum` prints it for its standard input.
fn checksum(data: &[u8]) -> String {
    Job::start(&mut Command::new("md5sum")).feed(data.to_vec()).finish().ok()
}

/// Greets each client until the test ends.
fn greet(listener: TcpListener) {
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut client| drop(client.write_all(b"hello\n")))
    });
}

#[track_caller]
fn reaches(vm: &Vm, server: impl ToString) -> bool {
    vm.attempt("exec", &["--", "nc", &server.to_string(), "7"]).text() == "hello"
}

#[test]
fn a_guest_resolves_a_name_downloads_64_mib_and_uploads_it_again() {
    isolated(|world| {
        let home = Home::fresh();
        let listener = world.listen(80);
        let data = host::random_bytes(64 * MIB);
        let vm = home.create(&["--memory", "256M", "--disk", "64M"]);
        let download =
            vm.begin_sh("nc files.test 80 -e dd of=/dev/shm/file bs=1M status=none; md5sum </dev/shm/file");
        accept(&listener).write_all(&data).unwrap();
        assert_eq!(download.finish().ok(), checksum(&data));

        let upload = vm.begin_sh("nc files.test 80 -e dd if=/dev/shm/file bs=1M status=none");
        assert!(read_all(&accept(&listener)) == data);
        upload.finish().ok();
        wait_until("the flows are freed", || vm.socket().status().counters[counter::FLOWS] == 0);
        let counters = vm.socket().status().counters;
        for name in [counter::SENT_BYTES, counter::RECEIVED_BYTES] {
            assert!((64 * MIB..80 * MIB).contains(&counters[name]), "{counters:?}");
        }
        assert!(counters[counter::LAST_TRAFFIC_UNIX_MILLIS] > 0 && counters[counter::DROPPED] == 0);
    });
}

#[test]
fn a_parent_keeps_its_connections_and_a_child_or_a_resumed_vm_is_reset() {
    // Only a reset ends these, as they send nothing.
    const READERS: &str = "
        nc files.test 80 -e sh -c 'cat >/run/file 2>/run/busy; md5sum </run/file >/run/sum' >/dev/null 2>&1 &
        nc files.test 81 -e sh -c 'echo >/run/open; cat 2>/run/idle' >/dev/null 2>&1 &
        until [ -e /run/open ]; do sleep 0.1; done";
    let error_of = |vm: &Vm, name: &str| {
        vm.sh(&format!("until [ -s /run/{name} ]; do sleep 0.1; done; cat /run/{name}"))
    };
    isolated(|world| {
        let (home, [busy, idle]) = (Home::fresh(), [80, 81].map(|port| world.listen(port)));
        greet(world.listen(7));
        let parent = home.boot(&["--egress", "none", "--allow", "files.test"]);
        let data = host::random_bytes(8 * MIB);
        parent.sh(READERS);
        let mut busy = accept(&busy);
        let _idle = accept(&idle);
        let child = thread::scope(|scope| {
            let fork = scope.spawn(|| parent.fork());
            let mut pieces = data.chunks(16 << 10);
            while !fork.is_finished() {
                pieces.next().into_iter().for_each(|piece| busy.write_all(piece).unwrap());
                thread::sleep(Duration::from_millis(20));
            }
            pieces.for_each(|piece| busy.write_all(piece).unwrap());
            fork.join().unwrap()
        });
        busy.shutdown(Shutdown::Write).unwrap();
        assert_eq!(error_of(&parent, "sum"), checksum(&data));
        assert_eq!(parent.sh("cat /run/busy /run/idle"), "");

        parent.go_through(&["suspend", "start"]);
        for (vm, name) in [(&child, "busy"), (&child, "idle"), (&parent, "idle")] {
            assert!(error_of(vm, name).contains("reset"));
        }
        // By address, so the answer from before the seal must have been kept.
        for vm in [&child, &parent] {
            assert!(reaches(vm, PUBLIC[0]) && !reaches(vm, PUBLIC[1]));
        }
    });
}

#[test]
fn a_guest_reaches_the_internet_and_no_more_by_tcp_dns_and_ping() {
    isolated(|world| {
        greet(world.listen(7));
        greet(TcpListener::bind("0.0.0.0:7").unwrap());
        fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
        let home = Home::fresh();
        let vm = home.boot(&["--deny", "*.ads.test"]);
        assert!(reaches(&vm, "a.test") && reaches(&vm, "listed.test"));
        for server in ["x.ads.test", "private.test", "host.ramet.internal", &OWN[0].to_string()] {
            assert!(!reaches(&vm, server), "{server}");
        }
        assert!(
            !world.asked.lock().unwrap().iter().any(|name| ["listed.test", "x.ads.test"].contains(&&**name))
        );
        assert!(vm.sh("nslookup -type=ptr 203.0.113.1").contains("other.cdn.test"));
        vm.sh(&format!("ping -c 1 -W 60 -s 65507 {}", PUBLIC[0]));
        assert!(!reaches(&vm, PRIVATE[4]));
    });
}

#[test]
fn a_thousand_connections_work_at_once() {
    isolated(|world| {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        let home = Home::fresh();
        let listener = world.listen(80);
        let vm = home.boot(&[]);
        let client = vm.begin_sh(&format!("ramet-guest load connect 1000 {}:80", PUBLIC[0]));
        let streams: Vec<_> = (0..1000).map(|_| accept(&listener)).collect();
        assert_eq!(vm.socket().status().counters[counter::FLOWS], 1000);
        for mut stream in &streams {
            io::copy(&mut stream.take(4), &mut stream).unwrap();
        }
        client.finish().ok();
        drop(streams);
        wait_until("the flows are freed", || vm.socket().status().counters[counter::FLOWS] == 0);
    });
}

/// A limit sets a least time, which a slow host cannot break.
#[test]
fn rate_limits_slow_the_network_each_way_and_the_disk() {
    isolated(|world| {
        let home = Home::fresh();
        let listener = world.listen(80);
        let vm = home.boot(&["--network-rate", "256K"]);
        let takes_seconds = |order: &str, serve: &dyn Fn()| {
            let job = vm.begin_sh(&format!("ramet-guest load {order}"));
            serve();
            assert!(
                Duration::from_nanos(job.finish().ok().parse().unwrap()) > Duration::from_secs(3),
                "{order}"
            );
        };
        let server = format!("1M {}:80", PUBLIC[0]);
        takes_seconds(&format!("download {server}"), &|| accept(&listener).write_all(&[0; 1 << 20]).unwrap());
        takes_seconds(&format!("upload {server}"), &|| {
            assert_eq!(read_all(&accept(&listener)).len(), 1 << 20)
        });
        vm.attempt("network", &["--disk-rate", "1M"]).ok();
        takes_seconds("write 5M", &|| ());
        let counters = vm.socket().status().counters;
        assert!(counters["net.throttled"] > 0 && counters["block.throttled"] > 0);
    });
}

/// A guest with no agent, which tries the server at its port 7 for ever and prints what it gets.
fn boot_caller(vmm: &Vmm, server: impl std::fmt::Display, network: serde_json::Value) {
    let mut machine = Vmm::machine(&format!(
        "ip address add 198.19.249.2/24 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY_ADDRESS}; \
         while :; do nc {server} 7 -e wc -c 2>&1; sleep 0.2; done"
    ));
    machine["network"] = network;
    vmm.socket.post::<Status>("/boot", &machine);
}

#[test]
fn a_policy_outlasts_a_resume_and_a_boot_unless_the_request_changes_it() {
    isolated(|world| {
        let scratch = host::scratch();
        let listener = world.listen(7);
        let refused = |vmm: &Vmm| {
            wait_until("the guest is refused", || {
                vmm.socket.status().counters.get(counter::REFUSED) > Some(&0)
            })
        };
        let vmm = Vmm::start(scratch.path(), "vm");
        boot_caller(&vmm, PUBLIC[0], json!({}));
        let _open = accept(&listener);
        vmm.socket.refuses(
            "/fork",
            json!({"children": [{"socket": "s", "network": {"egress": {"deny": ["a b"]}}}]}),
            400,
            "\"a b\"",
        );
        let closed = json!({"egress": {"base": "none"}});
        ramet_protocol::vmm::client::put::<Status>(&vmm.socket.0, "/network", &closed).unwrap();
        wait_until("the refusal is logged", || vmm.dir.join(REFUSALS_FILE).exists());

        let mut last = vmm;
        for (end, start) in [("/kill", "/boot"), ("/suspend", "/restore")] {
            last.socket.post::<serde_json::Value>(end, &json!({}));
            drop(last);
            last = Vmm::start(scratch.path(), "vm");
            last.socket.post::<Status>(start, &json!({}));
            refused(&last);
        }
        last.socket.post::<serde_json::Value>("/suspend", &json!({}));
        let vmm = Vmm::start(scratch.path(), "vm");
        vmm.socket.post::<Status>("/restore", &json!({"network": {"egress": {}}}));
        accept(&listener);
    });
}

#[test]
fn a_tap_device_carries_large_frames_and_is_not_shared() {
    isolated(|_| {
        ip(&format!("tuntap add tap0 mode tap;address add {GATEWAY_ADDRESS}/24 dev tap0;link set tap0 up"));
        let scratch = host::scratch();
        let listener = TcpListener::bind((GATEWAY_ADDRESS, 7)).unwrap();
        let vmm = Vmm::start(scratch.path(), "vm");
        let child = Vmm::planned(scratch.path(), "child");
        let mut missing = Vmm::machine("true");
        missing["network"] = json!({"backend": {"tap": "tap9"}});
        vmm.socket.refuses("/boot", missing, 400, "\"tap9\"");

        boot_caller(&vmm, GATEWAY_ADDRESS, json!({"backend": {"tap": "tap0"}}));
        let mut client = accept(&listener);
        client.write_all(&vec![0; 4 << 20]).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(read_all(&client), b"4194304\n");
        let counters = vmm.socket.status().counters;
        assert!(counters[counter::RECEIVED_BYTES] / counters["net.receivedFrames"] > 1514, "{counters:?}");

        let mut place = child.as_child();
        vmm.socket.refuses("/fork", json!({"children": [place]}), 400, "cannot share the TAP device tap0");
        place["network"] = json!({"backend": "nat"});
        vmm.socket.post::<serde_json::Value>("/fork", &json!({"children": [place]}));
        assert_eq!(child.socket.status().counters[counter::FLOWS], 0);
    });
}

#[test]
fn a_vm_without_a_network_device_resumes_and_cannot_gain_one() {
    let scratch = host::scratch();
    let first = Vmm::start(scratch.path(), "vm");
    let mut machine = Vmm::machine("while :; do echo count 1; sleep 0.2; done");
    machine["network"] = json!({"backend": "none"});
    first.socket.post::<Status>("/boot", &machine);
    first.check_counting();
    first.socket.post::<serde_json::Value>("/suspend", &json!({}));
    let second = Vmm::start(scratch.path(), "vm");
    second.socket.refuses(
        "/restore",
        json!({"network": {"backend": "nat"}}),
        400,
        "without a network device",
    );
    second.socket.post::<Status>("/restore", &json!({}));
    second.check_counting();
    assert!(!second.socket.status().counters.contains_key(counter::SENT_BYTES));
}
