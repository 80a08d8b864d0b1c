//! What a guest says of its secrets goes no further, and its process gets none of the daemon's.

use std::fs;

use ramet_protocol::api::VmState;
use ramet_tests::{Vm, shared};
use serde_json::json;

#[test]
fn no_list_log_event_or_error_has_a_secret_even_after_it_was_replaced() {
    let home = shared();
    let set = |value| drop(home.call("PUT", "/v1/secrets/MASKED", json!({ "value": value })));
    set("hunter2-old");
    let vm = Vm::new(home, home.make_small(json!({"secrets": ["MASKED"]})));
    let variables = fs::read_to_string(format!("/proc/{}/environ", vm.inspect().pid.unwrap())).unwrap();
    assert!(!variables.contains("RAMET_HOME="), "{variables}");

    set("hunter2-new");
    vm.sh(r#"ramet-guest checkpoint "hunter2-old $MASKED""#);
    let mut shown = vec![vm.attempt("commands", &[]).ok(), vm.attempt("checkpoints", &[]).ok()];
    shown.push(vm.attempt("exec", &["--workdir", "/hunter2-old", "true"]).stderr);
    let crash = r#"echo "<0>key $MASKED" >/dev/kmsg; echo c >/proc/sysrq-trigger"#;
    shown.push(vm.attempt("exec", &[crash]).stderr);
    vm.wait_for(VmState::Stopped);
    shown.extend(["inspect", "logs", "history"].map(|verb| vm.attempt(verb, &[]).ok()));
    for text in shown {
        assert!(text.contains("***") && !text.contains("hunter2"), "{text}");
    }
}
