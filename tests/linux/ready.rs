//! Waiting for a guest to get ready, and to end.

use serde_json::Value;

use crate::support::{assert_no_vm_named, home, small, vm_from};

#[test]
fn a_create_waits_for_the_ready_signal_but_not_beyond_its_timeout() {
    let impatient = ["--snapshot", small(), "--name", "unready", "--wait-ready", "--ready-timeout", "2"];
    home().ramet(&[&["vm", "create"], &impatient[..]].concat()).fails(1, "ready signal");
    assert_no_vm_named(home(), "unready");

    // It goes on only in a VM with another host name, and so not in the one that is snapshotted.
    let parent = vm_from(small());
    parent.sh("name=$(hostname); (while [ $(hostname) = $name ]; do sleep 0.2; done
        sleep 3; touch /run/prepared; ramet-guest ready) >/dev/null 2>&1 &");
    home().create(&["--snapshot", &parent.snapshot(), "--wait-ready"]).sh("test -e /run/prepared");
}

#[test]
fn wait_returns_when_the_guest_powers_itself_off() {
    let vm = vm_from(small());
    assert!(!vm.attempt("wait", &["--timeout", "1"]).status.success());
    let route = format!("/v1/vms/{}/await", vm.id());
    let waiting = home().send("POST", &route, &[], &Value::Null).unwrap();
    vm.sh("(sleep 1; poweroff) >/dev/null 2>&1 &");
    assert_eq!(waiting.reply().unwrap().1["exitStatus"], "stopped");
}
