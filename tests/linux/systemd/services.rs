//! Services in a spec, and the systemd routes.

use ramet_tests::wait_until;
use serde_json::{Value, json};

use crate::support::build::SpecFile;
use crate::support::{debian, debian_home, debian_vm, home, small, vm_from};

const ODD: &str = "it's \"100%\" $HOME \\n";

#[test]
fn a_service_is_added_listed_read_restarted_stopped_and_removed() {
    let vm = debian_vm();
    let route = |rest: &str| format!("/v1/vms/{}/systemd/{rest}", vm.id());
    let state = || debian_home().get(&route("services/talker/status"))["activeState"].clone();
    let apply = |verb, name| {
        let reply = debian_home().call("POST", &route(verb), json!({ "services": [{ "id": name }] }));
        reply["results"][0]["success"].as_bool().unwrap()
    };
    let await_starts = |count| {
        wait_until("the service has spoken", || {
            let logs = debian_home().get(&route("services/talker/logs"));
            let lines = logs["logs"].as_array().unwrap().iter();
            lines.filter(|line| line["message"] == format!("nobody says {ODD}")).count() == count
        });
    };
    let exec = [r#"printf '%s says %s\n' "$USER" "$ODD"; exec sleep 1000"#];
    let service = json!({ "name": "talker", "exec": exec, "user": "nobody", "env": { "ODD": ODD } });
    debian_home().call("POST", &route("services"), service);
    await_starts(1);
    let listed = debian_home().get(&route("services"));
    let is_talker = |service: &Value| service["name"].as_str().unwrap().starts_with("talker");
    assert!(listed["services"].as_array().unwrap().iter().any(is_talker), "{listed}");

    vm.sh("systemctl kill --signal KILL talker");
    await_starts(2);
    assert!(apply("restart", "talker"));
    await_starts(3);
    assert!(apply("stop", "talker"));
    assert_eq!(state(), "inactive");
    assert!(apply("start", "talker") && !apply("start", "no-such-service"));
    assert_eq!(state(), "active");

    debian_home().call("DELETE", &route("services/talker"), Value::Null);
    debian_home().refuses("GET", &route("services/talker/status"), Value::Null, "NOT_FOUND");
    vm.attempt("exec", &["busybox pidof sleep"]).exits(1);
}

#[test]
fn the_systemd_routes_say_so_when_there_is_no_systemd() {
    let vm = vm_from(small());
    let route = format!("/v1/vms/{}/systemd/services", vm.id());
    assert!(home().refuses("GET", &route, Value::Null, "WRONG_STATE").contains("systemd"));
}

/// The body is spelled as Freestyle's client spells it.
#[test]
fn services_start_in_order_and_a_create_waits_for_their_ready_signal() {
    let services = json!([
        {
            "name": "second", "mode": "service", "after": ["first.service"], "readySignal": true,
            "exec": ["sleep 1; echo second >>/run/order; systemd-notify --ready; exec sleep 1000"],
        },
        { "name": "first", "mode": "oneshot", "exec": ["sleep 1", "cat /etc/word >>/run/order"] },
    ]);
    let template = json!({
        "snapshotId": debian(),
        "additionalFiles": { "/etc/word": { "content": "first\n" } },
        "systemd": { "services": services },
    });
    let id = debian_home()
        .make(json!({ "template": template, "waitForReadySignal": true, "readySignalTimeoutSeconds": 150 }));
    assert_eq!(debian_home().sh(&id, "cat /run/order"), "first\nsecond");
    debian_home().delete(&id);
}

#[test]
fn a_service_that_fails_to_start_fails_the_build_with_its_log() {
    let service = json!({ "name": "broken", "mode": "oneshot", "exec": ["echo out of $((6 * 7)); exit 3"] });
    let failed =
        SpecFile::json(debian_home(), &json!({ "snapshotId": debian(), "services": [service] })).attempt(&[]);
    failed.exits(1);
    assert!(failed.stderr.contains("out of 42") && failed.stderr.contains("broken"), "{}", failed.stderr);
}
