//! The event stream.

use ramet_tests::{Job, shared};
use serde_json::Value;

fn next(stream: &mut Job) -> Value {
    serde_json::from_str(&stream.line()).unwrap()
}

#[test]
fn each_change_of_a_vm_is_streamed_once_and_in_order() {
    let home = shared();
    let vm = shared().vm();
    let mut stream = home.start(&["--json", "events", "--follow", "--vm", vm.id(), "--after", "0"]);
    let mut seen = vec![next(&mut stream)];
    let snapshot = vm.snapshot();
    // The second of each has no effect, and so no event.
    vm.go_through(&["suspend", "suspend", "start", "start", "kill", "kill"]);
    vm.attempt("rollback", &[&snapshot]).ok();
    vm.set(&["--label", "a=b"]);
    vm.go_through(&["stop", "delete", "delete"]);
    home.ramet(&["snapshot", "delete", &snapshot]).ok();

    let kinds = [
        "created",
        "suspended",
        "started",
        "killed",
        "checkpointed",
        "rolledBack",
        "changed",
        "stopped",
        "deleted",
    ];
    assert_eq!(home.events_of(vm.id()), kinds);
    assert_eq!(home.events_of(&snapshot), ["created", "deleted"]);
    seen.extend(kinds[1..].iter().map(|_| next(&mut stream)));
    assert_eq!(seen, home.events(vm.id()));

    // A client that comes back gets what it missed.
    let after = seen[6]["id"].to_string();
    let mut resumed = home.start(&["--json", "events", "--follow", "--vm", vm.id(), "--after", &after]);
    assert_eq!([next(&mut resumed), next(&mut resumed)], seen[7..]);
}
