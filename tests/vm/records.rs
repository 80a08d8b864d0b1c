//! VMs outlive the loss of their daemon and of its database.

use std::fs;

use ramet_tests::{Home, Job, host, wait_until};
use rustix::process::Signal;
use serde_json::Value;

#[test]
fn a_running_vm_and_its_snapshot_come_back_after_the_log_is_lost() {
    let home = Home::fresh();
    let vm = home.boot(&["--name", "kept", "--env", "A=b"]);
    let count = vm.start_counter();
    let snapshot = vm.snapshot();
    let pid = vm.inspect().pid;
    host::kill(home.daemon_pid());
    fs::write(home.path().join("ramet.db-wal"), "").unwrap();

    home.ramet(&["vm", "list"]).fails_at_last(1, "ramet recover");
    let report: Value = serde_json::from_str(&home.ramet(&["--json", "doctor"]).exits(1)).unwrap();
    assert!(report["checks"].to_string().contains("it is damaged"), "{report}");
    let recovered = home.ramet(&["recover"]).ok();
    assert!(recovered.contains("kept") && recovered.contains(&snapshot), "{recovered}");
    assert_eq!((vm.inspect().pid, vm.count(), vm.sh("echo $A")), (pid, count.plus(1), "b".into()));

    home.ramet(&["shutdown"]).ok();
    assert_eq!(home.path().join("ramet.db-wal").metadata().unwrap().len(), 0);
    home.ramet(&["snapshot", "verify", &snapshot]).ok();
}

#[test]
fn the_daemon_of_a_container_dies_without_its_vms() {
    let home = Home::fresh();
    let serve = ["--pid", "--fork", "--mount-proc", "--map-root-user", "ramet", "serve"];
    let mut container = Job::start(home.command("unshare").args(serve));
    container.line();
    let vm = home.boot(&[]);
    let count = vm.start_counter();
    let first = host::parent_of(home.daemon_pid()).unwrap();
    host::kill(home.daemon_pid());
    assert_eq!(vm.count(), count.plus(1));
    assert_eq!(host::parent_of(home.daemon_pid()), Some(first));

    host::signal(first, Signal::TERM);
    wait_until("the container ends", || !container.is_running());
    container.finish().ok();
    assert_eq!(vm.count(), count.plus(2), "it was suspended");
}
