//! Sleeping when idle, and waking on demand.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use ramet_protocol::api::VmState;
use ramet_tests::web::{answer, ask, connect, get};
use ramet_tests::{Home, Vm, host, shared, text, wait_until};
use serde_json::json;

const SHORT: [&str; 2] = ["--idle-timeout", "3"];
const LONG: [&str; 2] = ["--idle-timeout", "86400"];

fn falls_asleep(vm: &Vm) {
    vm.wait_for(VmState::Suspended);
    let exit = vm.inspect().last_exit.unwrap();
    assert_eq!((exit.reason.as_str(), exit.message.as_deref()), ("suspended", Some("it was idle")));
}

/// Gives the VMs a short timeout, and sees that they outlast an idle one that has three times that.
fn stay_awake(vms: &[&Vm], mut meanwhile: impl FnMut()) {
    let witness = shared().vm();
    vms.iter().for_each(|vm| vm.set(&SHORT));
    witness.set(&["--idle-timeout", "9"]);
    witness.sh("true");
    wait_until("the witness is suspended", || {
        meanwhile();
        shared().state(witness.id()) == "suspended"
    });
    for (index, vm) in vms.iter().enumerate() {
        assert_eq!(shared().count_events(vm.id(), "suspended"), 0, "VM {index} was suspended");
    }
}

#[test]
fn an_idle_web_server_has_no_process_and_fifty_requests_wake_it_once_with_its_old_memory() {
    shared().base_taken();
    let vm = shared().create(&["--snapshot", "base", "--publish", "80"]);
    // The page is in a tmpfs, and nothing would start the server at a boot.
    vm.serve_page("80", "old memory");
    let port = vm.host_port(80);
    let status = vm.socket().status();
    vm.set(&SHORT);
    falls_asleep(&vm);
    assert_eq!(vm.inspect().pid, None);
    assert!(!host::is_alive(status.pid) && !host::is_alive(status.runner_pid.unwrap()));

    vm.set(&LONG);
    let before = shared().events_of(vm.id()).len();
    assert_eq!(shared().state(vm.id()), "suspended");
    let requests: Vec<_> = (0..50).map(|_| ask(connect(port), "localhost")).collect();
    let answers: Vec<_> = requests.into_iter().map(answer).collect();
    assert_eq!(answers, vec![(200, "old memory".to_owned()); 50]);
    assert_eq!(shared().events_of(vm.id())[before..], ["started"]);
}

#[test]
fn an_attached_command_keep_awake_and_traffic_hold_a_vm_awake_until_they_end() {
    let attached = shared().vm();
    let [kept, visited] = attached.forks();
    let command = attached.begin_sh("exec sleep 3000");
    kept.sh("mkfifo /run/done; ramet-guest keep-awake -- cat /run/done >/dev/null 2>&1 &");
    visited.serve_page("80", "page");
    visited.attempt("publish", &["80"]).ok();
    let port = visited.host_port(80);
    stay_awake(&[&attached, &kept, &visited], || assert_eq!(get(port), "page"));

    // The command goes on in the guest, with nobody attached.
    drop(command);
    kept.sh("echo >/run/done");
    [&attached, &kept, &visited].into_iter().for_each(falls_asleep);
}

#[test]
fn an_unanswered_request_holds_a_vm_awake_and_its_connection_does_not_once_it_is_answered() {
    let vm = shared().vm();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    vm.attempt("network", &["--allow", &format!("host.ramet.internal:{port}")]).ok();
    let request = r"printf 'GET / HTTP/1.1\r\n\r\n'; sleep 3000";
    vm.attempt("exec", &["--detach", &format!("({request}) | nc host.ramet.internal {port} >/run/answer")])
        .ok();
    let mut model = server.accept().unwrap().0;
    model.read_exact(&mut [0; 18]).unwrap();
    model.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nans").unwrap();
    stay_awake(&[&vm], || ());
    model.write_all(b"wer").unwrap();
    falls_asleep(&vm);
    assert_eq!(vm.sh("tail -n 1 /run/answer"), "answer");
}

#[test]
fn busy_vcpus_hold_a_vm_awake_until_its_work_is_done() {
    let vm = shared().vm();
    vm.sh("while [ ! -e /run/done ]; do :; done >/dev/null 2>&1 &");
    stay_awake(&[&vm], || ());
    vm.sh("touch /run/done");
    falls_asleep(&vm);
}

#[test]
fn exec_and_file_calls_wake_a_vm_and_looking_at_it_does_not() {
    let home = shared();
    let vm = shared().vm();
    let scratch = host::scratch();
    let count = vm.start_counter();
    let file = scratch.path().join("file");
    let route = format!("/v1/vms/{}/files/run/file", vm.id());
    let calls: [&dyn Fn(); 4] = [
        &|| assert_eq!(vm.count(), count.plus(1)),
        &|| drop(home.call("PUT", &route, json!({"content": "in memory"}))),
        &|| assert_eq!(home.get(&route)["content"], "in memory"),
        &|| drop(home.ramet(&["vm", "cp", &vm.path("/run/file"), text(&file)]).ok()),
    ];
    for call in calls {
        vm.go_through(&["suspend"]);
        call();
        assert_eq!(home.state(vm.id()), "running");
    }
    assert_eq!(fs::read_to_string(&file).unwrap(), "in memory");

    vm.go_through(&["suspend", "inspect", "logs"]);
    home.ramet(&["snapshot", "delete", &vm.snapshot()]).ok();
    home.list();
    assert_eq!(home.state(vm.id()), "suspended");
}

#[test]
fn a_wake_can_be_scheduled_from_outside_or_by_the_guest_and_outlasts_the_daemon() {
    let home = Home::fresh();
    let outside = home.boot(&[]);
    let count = outside.start_counter();
    let [inside, cancelled] = outside.forks();
    cancelled.set(&["--wake-at", "+1h"]);
    assert!(cancelled.inspect().wake_at.is_some());
    cancelled.go_through(&["suspend"]);
    cancelled.set(&["--wake-at", "never"]);

    // The guest's wish is read as it is suspended. Where that takes too long, it asks again.
    let mut seconds = 4;
    wait_until("the guest is suspended before its wake is due", || {
        seconds *= 2;
        inside.sh(&format!("ramet-guest wake-at +{seconds}s"));
        !home.apply(inside.id(), "suspend")["wakeAt"].is_null()
    });
    outside.go_through(&["suspend"]);
    outside.set(&["--wake-at", "+2s"]);
    host::kill(home.daemon_pid());

    for vm in [&outside, &inside] {
        vm.wait_for(VmState::Running);
        assert_eq!((vm.count(), vm.inspect().wake_at), (count.plus(1), None));
    }
    assert_eq!((cancelled.inspect().state, cancelled.inspect().wake_at), (VmState::Suspended, None));
}

#[test]
fn the_start_after_a_shutdown_resumes_the_vms_that_never_idle() {
    let home = Home::fresh();
    let never = home.boot(&["--idle-timeout", "never"]);
    let count = never.start_counter();
    let [idles, put_to_sleep] = never.forks();
    idles.set(&LONG);
    put_to_sleep.go_through(&["suspend"]);
    home.ramet(&["shutdown"]).ok();
    assert!(host::vmms_under(home.path()).is_empty());

    never.wait_for(VmState::Running);
    assert_eq!(never.count(), count.plus(1));
    assert_eq!([&idles, &put_to_sleep].map(|vm| vm.inspect().state), [VmState::Suspended; 2]);
    assert_eq!(idles.inspect().last_exit.unwrap().message.unwrap(), "the daemon shut down");
}

#[test]
#[ignore = "slow"]
fn a_client_that_dies_with_its_input_unread_does_not_keep_the_vm_awake() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    let script = r#"yes | timeout -s KILL 15 ramet vm exec "$0" -i 'sleep 3000'"#;
    home.command("sh").args(["-c", script, vm.id()]).output().unwrap();
    vm.set(&["--idle-timeout", "2"]);
    vm.wait_for(VmState::Suspended);
}

#[test]
fn a_guarded_command_whose_client_has_left_lets_its_vm_sleep_and_is_still_undone() {
    let home = shared();
    let vm = shared().vm();
    vm.sh("mkfifo /run/go");
    let body = json!({"command": "touch /run/began; cat /run/go; false", "rollbackOnFailure": true});
    let route = format!("/v1/vms/{}/exec-await", vm.id());
    let client = home.send("POST", &route, &[("Idempotency-Key", vm.id())], &body).unwrap();
    wait_until("the command runs", || vm.sh("ls /run").contains("began"));
    drop(client);
    vm.set(&SHORT);
    falls_asleep(&vm);

    vm.set(&LONG);
    // The rollback may come before this command's end.
    vm.attempt("exec", &["echo >/run/go"]);
    wait_until("the command is undone", || home.count_events(vm.id(), "rolledBack") == 1);
    assert!(!vm.sh("ls /run").contains("began"));
}
