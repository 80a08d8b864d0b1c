//! Suspend, resume and rollback.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ramet_protocol::api::VmState;
use ramet_tests::{host, shared, wait_until};

#[test]
fn five_cycles_of_append_suspend_and_start_leave_five_lines() {
    let vm = shared().vm();
    for line in 1..=5 {
        vm.sh(&format!("echo {line} >>/root/lines; echo {line} >>/run/lines"));
        vm.go_through(&["suspend", "start"]);
    }
    assert_eq!(vm.sh("xargs </run/lines"), "1 2 3 4 5");
    assert_eq!(vm.sh("sync; echo 3 >/proc/sys/vm/drop_caches; xargs </root/lines"), "1 2 3 4 5");
}

#[test]
fn a_suspended_vm_has_no_process() {
    let vm = shared().vm();
    let status = vm.socket().status();
    vm.go_through(&["suspend"]);
    let suspended = vm.inspect();
    assert_eq!((suspended.state, suspended.pid), (VmState::Suspended, None));
    wait_until("both are gone", || {
        !host::is_alive(status.pid) && !host::is_alive(status.runner_pid.unwrap())
    });
}

#[test]
fn sleep_1_takes_a_second_after_a_resume() {
    let vm = shared().vm();
    vm.go_through(&["suspend"]);
    sleep(Duration::from_secs(3));
    vm.go_through(&["start"]);
    let start = Instant::now();
    let uptimes = vm.sh("read -r a _ </proc/uptime; sleep 1; read -r b _ </proc/uptime; echo $a $b");
    let on_host = start.elapsed().as_secs_f64();
    let (before, after) = uptimes.split_once(' ').unwrap();
    let in_guest = after.parse::<f64>().unwrap() - before.parse::<f64>().unwrap();
    assert!((0.99..on_host + 0.02).contains(&in_guest), "{in_guest} s in the guest, {on_host} s on the host");
    // A clock that ran slow would now be behind.
    vm.check_clock();
}

#[test]
fn the_first_date_is_right_in_a_vm_from_a_snapshot_a_minute_old() {
    sleep(Duration::from_secs(60).saturating_sub(shared().base_taken().elapsed()));
    shared().vm().check_clock();
}

#[test]
fn rollback_brings_back_memory_and_disk() {
    let vm = shared().vm();
    let count = vm.start_counter();
    vm.note("kept");
    let snapshot = vm.snapshot();
    // The second round shows that running on a snapshot does not change it.
    for _ in 0..2 {
        vm.note("undone");
        vm.attempt("rollback", &[&snapshot]).ok();
        assert_eq!(vm.count(), count.plus(1));
        assert_eq!(vm.notes(), ["kept"; 2]);
    }
    assert_eq!(vm.sh("hostname"), vm.id());
}

#[test]
fn the_verb_after_a_rollback_finds_the_old_process_and_folder_gone() {
    let vm = shared().vm();
    let snapshot = vm.snapshot();
    let pid = vm.inspect().pid.unwrap();
    let folder = vm.folder();
    vm.attempt("rollback", &[&snapshot]).ok();
    vm.go_through(&["kill"]);
    assert_eq!((host::is_alive(pid), folder.exists()), (false, false));
}

#[test]
fn a_vm_outlives_the_snapshot_that_it_was_made_from() {
    let source = shared().vm();
    source.note("kept");
    let snapshot = source.snapshot();
    drop(source);
    let vm = shared().create(&["--snapshot", &snapshot]);
    shared().ramet(&["snapshot", "delete", &snapshot]).ok();
    assert!(!shared().ramet(&["snapshot", "list"]).ok().contains(&snapshot));
    vm.go_through(&["suspend", "start"]);
    assert_eq!(vm.notes(), ["kept"; 2]);
}

#[test]
fn discarding_memory_boots_a_suspended_vm_from_its_disk() {
    let vm = shared().vm();
    vm.note("flushed");
    vm.go_through(&["suspend"]);
    vm.attempt("start", &["--discard-memory"]).ok();
    assert_eq!(vm.notes(), ["", "flushed"]);
}

#[test]
fn stopping_a_suspended_vm_keeps_the_writes_that_were_only_in_its_memory() {
    let vm = shared().vm();
    vm.sh("echo unflushed >/root/notes");
    vm.go_through(&["suspend", "stop", "start"]);
    assert_eq!(vm.notes(), ["", "unflushed"]);
}
