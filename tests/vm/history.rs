//! A VM's history: each command once, however it ends, and who asked for what.

use ramet_protocol::api::VmState;
use ramet_tests::{Home, Job, Vm, host, shared, wait_until};
use serde_json::{Value, json};

use crate::terminals::TerminalClient;

/// The starts and exits of the command with this text, once there are that many.
#[track_caller]
fn events(home: &Home, vm: &Vm, text: &str, count: usize) -> Vec<Value> {
    let mut found = Vec::new();
    wait_until(&format!("{text:?} has {count} events"), || {
        found = home.history(vm.id(), "commandStarted,commandExited");
        found.retain(|event| event["command"] == text);
        found.len() >= count
    });
    assert_eq!(found.len(), count, "{found:?}");
    found
}

#[track_caller]
fn exit(home: &Home, vm: &Vm, text: &str) -> Value {
    let [start, exit] = events(home, vm, text, 2).try_into().unwrap();
    assert_eq!((&start["kind"], &exit["kind"]), (&json!("commandStarted"), &json!("commandExited")));
    assert_eq!((&start["commandId"], &start["actor"]), (&exit["commandId"], &exit["actor"]));
    exit
}

fn pick(event: &Value, fields: &[&str]) -> Value {
    fields.iter().map(|field| event[field].clone()).collect()
}

fn detach(vm: &Vm, text: &str) -> String {
    vm.attempt("exec", &["--detach", text]).ok()
}

fn terminate(home: &Home, vm: &Vm, id: &str) {
    home.call("POST", &format!("/v1/vms/{}/commands/{id}/signal", vm.id()), json!({"signal": 15}));
}

#[test]
fn each_interface_records_its_commands_once_with_who_asked() {
    let home = shared();
    home.call("PUT", "/v1/secrets/HISTORY", json!({"value": "hunter2-of-history"}));
    let vm = Vm::new(home, home.make_small(json!({"secrets": ["HISTORY"]})));
    let mut follower = vm.begin("history", &["--follow", "--json"]);
    let outcome = |text| pick(&exit(home, &vm, text), &["actor", "user", "mode", "exitCode", "timedOut"]);

    vm.attempt("exec", &["--env", "A=private", "sleep 1; exit 3 # hunter2-of-history \x1b[2J"]).exits(3);
    let first = exit(home, &vm, "sleep 1; exit 3 # *** \x1b[2J");
    assert!(first["exitCode"] == 3 && first["durationMs"].as_u64().unwrap() >= 500, "{first}");
    vm.attempt("ssh", &["exit 4"]).exits(4);
    assert_eq!(outcome("exit 4"), json!(["operator", "root", "session", 4, false]));
    let mut terminal = TerminalClient::of(vm.begin("terminal", &[]));
    terminal.ask("echo $((6 * 7))", "42");
    let mut second = TerminalClient::of(vm.begin("terminal", &[]));
    second.ask("echo $((6 * 8)); exit 5", "48");
    [terminal, second].map(TerminalClient::end).iter().for_each(|ended| drop(ended.exits(5)));
    assert_eq!(outcome("$SHELL"), json!(["operator", "root", "terminal", 5, false]));

    let body = json!({"command": ["sleep", "9999"], "timeoutMs": 500});
    for _ in 0..2 {
        home.api_with(
            "POST",
            &format!("/v1/vms/{}/commands", vm.id()),
            &[("Idempotency-Key", vm.id())],
            body.clone(),
        );
    }
    assert_eq!(outcome("sleep 9999"), json!(["operator", "root", "background", 124, true]));

    let snapshot = vm.snapshot();
    vm.go_through(&["suspend"]);
    let fork = vm.fork();
    let token: Value = home.json(&["token", "create", "--vm", vm.id(), "--user", "nobody"]);
    let mut command = home.command("ramet");
    command.env("RAMET_URL", home.status().url).env("RAMET_API_KEY", token["token"].as_str().unwrap());
    Job::run(command.args(["vm", "exec", vm.id(), "true"])).ok();
    assert_eq!(outcome("true"), json!([token["identityId"], "nobody", "exec", 0, false]));

    let verbs = home.history(vm.id(), "snapshotted,suspended,forked,started");
    assert!(verbs.iter().all(|verb| verb["durationMs"].is_u64()), "{verbs:?}");
    let verbs: Value =
        verbs.iter().map(|verb| pick(verb, &["kind", "actor", "snapshotExists", "forkId"])).collect();
    let expected = json!([
        ["snapshotted", "operator", true, null],
        ["suspended", "operator", null, null],
        ["forked", "operator", null, fork.id()],
        ["started", token["identityId"], null, null],
    ]);
    assert_eq!(verbs, expected);
    assert_eq!(home.history(fork.id(), "created")[0]["parentId"], vm.id());
    assert_eq!(home.events_of(vm.id()), ["created", "suspended", "started"]);

    home.ramet(&["snapshot", "delete", &snapshot]).ok();
    vm.go_through(&["delete"]);
    let table = vm.attempt("history", &[]).ok();
    assert!(table.contains(&format!("{snapshot} (gone)")) && !table.contains('\x1b'), "{table}");
    assert_eq!(table.lines().filter(|row| row.contains("exit 3")).count(), 1, "{table}");
    let all: Vec<Value> = home.json(&["vm", "history", vm.id()]);
    let text = json!(all).to_string();
    assert!(!text.contains("hunter2") && !text.contains("private"), "{text}");
    let followed: Vec<Value> = all.iter().map(|_| serde_json::from_str(&follower.line()).unwrap()).collect();
    assert!(followed.iter().map(|event| &event["id"]).eq(all.iter().map(|event| &event["id"])));
    follower.finish().ok();
}

#[test]
fn an_exit_is_recorded_once_whatever_happens_to_the_client_the_vm_and_the_daemon() {
    let home = &Home::fresh().without_seal_checks();
    let vm = home.boot(&[]);
    let outcome = |text| pick(&exit(home, &vm, text), &["exitCode", "message"]);

    drop(vm.begin_sh("sleep 1001"));
    let id = events(home, &vm, "echo running; sleep 1001", 1)[0]["commandId"].as_str().unwrap().to_owned();
    let survivor = detach(&vm, "sleep 1002");
    let _session = vm.begin("ssh", &["sleep 1003"]);
    events(home, &vm, "sleep 1003", 1);
    vm.attempt("exec", &["--detach", "--timeout", "2", "sleep 1004"]).ok();
    host::kill(home.daemon_pid());
    assert_eq!(pick(&exit(home, &vm, "sleep 1004"), &["exitCode", "timedOut"]), json!([124, true]));
    assert_eq!(outcome("sleep 1003"), json!([null, "its connection ended, so it was hung up"]));

    // Those that are followed keep no VM awake.
    vm.set(&["--idle-timeout", "1"]);
    vm.wait_for(VmState::Suspended);
    vm.set(&["--idle-timeout", "never"]);
    assert_eq!(home.history(vm.id(), "suspended")[0]["actor"], "ramet");
    terminate(home, &vm, &id);
    assert_eq!(outcome("echo running; sleep 1001"), json!([143, null]));

    // A crash with a checkpoint to go back to loses only what started since.
    vm.set(&["--recover", "--checkpoint-after-exec"]);
    vm.sh("true");
    let last = home.history(vm.id(), "commandExited,checkpointed").pop().unwrap();
    assert_eq!(pick(&last, &["kind", "snapshotExists"]), json!(["checkpointed", true]));
    vm.set(&["--checkpoint-after-exec=false", "--recover"]);
    detach(&vm, "sleep 1005");
    host::kill(vm.inspect().pid.unwrap());
    assert_eq!(outcome("sleep 1005"), json!([null, "the VM crashed, and went back to a checkpoint"]));
    terminate(home, &vm, &survivor);
    assert_eq!(outcome("sleep 1002"), json!([143, null]));

    detach(&vm, "sleep 1006");
    vm.attempt("rollback", &[last["snapshotId"].as_str().unwrap()]).ok();
    assert_eq!(outcome("sleep 1006"), json!([null, "the VM was rolled back"]));
    let again = events(home, &vm, "sleep 1002", 3).remove(2);
    assert!(again["message"].as_str().unwrap().contains("runs again"), "{again}");
    vm.go_through(&["kill"]);
    assert_eq!(events(home, &vm, "sleep 1002", 4)[3]["message"], "the VM was killed");
}
