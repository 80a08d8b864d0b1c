//! What a guest flushed survives the death of its processes. `emulated` cuts the host's power.

use std::fs;

use ramet_protocol::api::VmState;
use ramet_tests::{host, shared, text, wait_until};
use serde_json::json;

#[test]
fn flushed_writes_survive_a_killed_vmm_on_both_sides_of_a_fork() {
    let parent = shared().vm();
    parent.note("before");
    let child = parent.fork();
    for (vm, word) in [(&child, "child"), (&parent, "parent")] {
        let status = vm.socket().status();
        vm.note(word);
        host::kill(status.pid);
        wait_until("the runner ends with its launcher", || !host::is_alive(status.runner_pid.unwrap()));
    }
    for (vm, words) in [(&child, "before child"), (&parent, "before parent")] {
        vm.wait_for(VmState::Stopped);
        assert_eq!(vm.inspect().last_exit.unwrap().reason.as_str(), "crashed");
        vm.go_through(&["start"]);
        assert_eq!(vm.notes(), ["", words]);
    }
}

#[test]
fn a_resumed_vm_whose_runner_is_killed_boots_and_never_pairs_its_disk_with_older_memory() {
    let vm = shared().vm();
    vm.note("before");
    vm.go_through(&["suspend", "start"]);
    vm.note("after");
    host::kill(vm.socket().status().runner_pid.unwrap());
    vm.wait_for(VmState::Stopped);
    vm.go_through(&["start"]);
    assert_eq!(vm.notes(), ["", "before after"]);
}

#[test]
#[ignore = "slow"]
fn killing_a_vm_under_load_keeps_flushed_writes_and_a_clean_file_system() {
    let vm = shared().vm();
    vm.start_load();
    vm.snapshot();
    vm.note("flushed");
    vm.go_through(&["kill", "start"]);
    assert_eq!(vm.notes(), ["", "flushed"]);
    vm.check_file_system();
}

#[test]
fn a_file_call_that_has_returned_survives_a_kill_and_any_write_survives_a_suspend() {
    let home = shared();
    let scratch = host::scratch();
    let vm = home.vm();
    let route = |rest| format!("/v1/vms/{}/{rest}", vm.id());
    fs::write(scratch.path().join("copied"), "copied ").unwrap();
    // A copy syncs the whole disk, so it must not come after the write.
    home.ramet(&["vm", "cp", text(&scratch.path().join("copied")), &vm.path("/root")]).ok();
    home.call("PUT", &route("files/root/new/written"), json!({"content": "written"}));
    home.call("POST", &route("mkdir/root/made"), json!({}));
    vm.go_through(&["kill", "start"]);
    assert_eq!(vm.sh("cd /root/made; cat ../copied ../new/written; echo unsynced >note"), "copied written");

    vm.go_through(&["suspend", "kill", "start"]);
    assert_eq!(vm.sh("cat /root/made/note"), "unsynced");
}
