//! What a guest flushed survives the death of its processes. `emulated` cuts the host's power.

use ramet_protocol::api::VmState;
use ramet_tests::{host, shared, wait_until};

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
        assert_eq!(vm.inspect().last_exit.unwrap().reason, "crashed");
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
fn killing_a_vm_under_load_keeps_flushed_writes_and_a_clean_file_system() {
    let vm = shared().vm();
    vm.start_load();
    vm.snapshot();
    vm.note("flushed");
    vm.go_through(&["kill", "start"]);
    assert_eq!(vm.notes(), ["", "flushed"]);
    vm.check_file_system();
}
