//! `ramet serve --emulate`. These tests run directly on the host, and need no KVM.
//!
//! An emulated host takes long to start, so each test checks several things on one.

mod cpu_models;
mod delegation;
mod full_disk;
mod kvm_access;
mod memory;
mod monitoring;
mod network;
mod own_host;
mod parallel;
mod power_cuts;
mod service;
mod tls;

use std::fs;

use ramet_protocol::api::VmState;
use ramet_tests::{Home, Job, host, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

fn serve(home: &Home) -> Job {
    let mut daemon = home.start(&["serve", "--emulate"]);
    assert!(daemon.line().contains("http://"));
    assert!(home.status().emulated);
    daemon
}

#[test]
fn the_same_commands_work_and_a_process_survives_a_restart_of_the_host() {
    let scratch = host::scratch();
    let home = Home::at(scratch.path().join("a long, odd name ".repeat(8)));
    let daemon = serve(&home);
    let parent = home.boot(&[]);
    let count = parent.start_counter();
    let file = scratch.path().join("file");
    let bytes = host::random_bytes(2_000_000);
    fs::write(&file, &bytes).unwrap();
    home.ramet(&["vm", "cp", text(&file), &parent.path("/root/file")]).ok();
    let child = parent.fork();
    assert_eq!(child.count(), count.plus(1));

    let status = home.status();
    let mut remote = home.command("ramet");
    remote.env("RAMET_URL", status.url).env("RAMET_API_KEY", status.api_key);
    assert!(Job::run(remote.args(["vm", "exec", child.id(), "cat /root/file"])).stdout == bytes);

    let qemu = home.qemu_pid();
    daemon.signal(Signal::TERM);
    daemon.finish().ok();
    assert!(!host::is_alive(qemu));

    // The directory stays an emulated one, with no flag and whatever KVM there is.
    assert!(home.status().emulated);
    for (vm, asked) in [(&parent, 1), (&child, 2)] {
        assert_eq!(vm.inspect().state, VmState::Suspended);
        vm.go_through(&["start"]);
        vm.check_clock();
        assert_eq!(vm.count(), count.plus(asked));
    }

    // An emulated host whose outer process is killed suspends its VMs by itself.
    host::kill(home.daemon_pid());
    assert_eq!(parent.count(), count.plus(2));
    drop((parent, child));
    let qemu = home.qemu_pid();
    home.ramet(&["shutdown"]).ok();
    assert!(!host::is_alive(qemu));
}

#[test]
fn flushed_writes_snapshots_and_suspended_vms_survive_a_power_cut() {
    let home = Home::fresh();
    let mut daemon = serve(&home);
    let parent = home.boot(&[]);
    let count = parent.start_counter();
    parent.note("before");
    let snapshot = parent.snapshot();
    let sleeper = parent.fork();
    sleeper.go_through(&["suspend"]);
    // Only the child's flush makes this durable: the parent never asks for it to be.
    parent.sh("echo inherited >>/root/notes");
    let child = parent.fork();
    child.note("child");
    let route = format!("/v1/vms/{}/exec-await", child.id());
    let key = [("Idempotency-Key", "cut")];
    let command = json!({"command": "touch /run/begun; sleep 3000"});
    let _unanswered = home.send("POST", &route, &key, &command).unwrap();
    child.sh("until [ -e /run/begun ]; do sleep 0.1; done");
    host::kill(home.qemu_pid());
    wait_until("the daemon ends with its host", || !daemon.is_running());

    assert_eq!(
        [&parent, &child, &sleeper].map(|vm| vm.inspect().state),
        [VmState::Stopped, VmState::Stopped, VmState::Suspended]
    );
    // Each boots or resumes on its next use.
    assert_eq!(child.notes(), ["", "before inherited child"]);
    // Nobody can know how far that command got, so it is not run again.
    assert_eq!(home.api_with("POST", &route, &key, command).1["code"], "KEY_CONFLICT");
    assert!(["before", "before inherited"].contains(&parent.notes()[1].as_str()));
    assert_eq!(sleeper.count(), count.plus(1));
    home.ramet(&["snapshot", "verify", &snapshot]).ok();

    // Now the parent's side of a fork, with the cut straight after its flush.
    drop((parent, child));
    let child = sleeper.fork();
    sleeper.note("parent");
    host::kill(home.qemu_pid());
    sleeper.go_through(&["start"]);
    assert_eq!(sleeper.notes(), ["", "before parent"]);
    drop(child);
}
