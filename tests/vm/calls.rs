//! What a guest's programs ask of the daemon: checkpoints, progress and signals.

use ramet_protocol::api::VmState;
use ramet_tests::{Home, Vm, host, shared, wait_until};
use serde_json::{Value, json};

/// Runs a command with nobody attached. [`result`] gives its output and status.
fn leave(vm: &Vm, name: &str, command: &str) {
    vm.sh(&format!(
        "(set +e; {command}; echo \" $?\") </dev/null >/run/{name}.new 2>/dev/null && mv /run/{name}.new /run/{name} &"
    ));
}

fn result(vm: &Vm, name: &str) -> String {
    vm.sh(&format!("until [ -e /run/{name} ]; do sleep 0.1; done; cat /run/{name}"))
}

fn status(vm: &Vm) -> Value {
    let both = vm.sh("ramet-guest status --json; ramet-guest generation; cat /run/ramet/generation");
    let lines: Vec<_> = both.lines().collect();
    let status: Value = serde_json::from_str(lines[0]).unwrap();
    assert!(
        status["vmId"] == vm.id() && lines[1..].iter().all(|line| status["generation"] == *line),
        "{both}"
    );
    status
}

fn waits_for(vm: &Vm, names: &[&str]) {
    wait_until(&format!("it waits for {names:?}"), || vm.inspect().waiting_for == names);
}

#[test]
fn a_copy_knows_that_it_is_one_and_does_not_repeat_the_checkpoint_that_made_it() {
    let home = shared();
    let vm = shared().vm();
    let first = status(&vm);
    assert_eq!(first["origin"], "restored");
    leave(&vm, "saved", "ramet-guest checkpoint first");
    let saved = result(&vm, "saved");
    let checkpoint = saved.strip_suffix("\n 0").unwrap();
    vm.go_through(&["suspend", "start"]);
    assert_eq!(status(&vm), first);

    let fork = vm.fork();
    let forked = status(&fork);
    assert_eq!(forked["origin"], "forked");
    fork.attempt("rollback", &[checkpoint]).ok();
    vm.attempt("rollback", &[checkpoint]).ok();
    // Each rollback has added a checkpoint of the state that it replaced.
    for (copy, before, checkpoints) in [(&fork, &forked, 1), (&vm, &first, 2)] {
        assert_eq!(result(copy, "saved"), "restored\n 0");
        let now = status(copy);
        assert!(now["origin"] == "restored" && now["generation"] != before["generation"], "{now}");
        assert_eq!(home.count_events(copy.id(), "checkpointed"), checkpoints);
    }

    vm.attempt("exec", &["--user", "65534", "ramet-guest progress 40% 'built\x1b[2J' it"]).ok();
    let progress = vm.inspect().progress.unwrap();
    assert_eq!((progress.percent, progress.message.as_deref()), (Some(40), Some("built [2J it")));
    let events = home.events(vm.id());
    let asked = events.iter().filter(|event| event["actor"] == "guest");
    let asked: Vec<_> = asked.map(|event| json!([event["kind"], event["name"], event["percent"]])).collect();
    assert_eq!(asked, [json!(["checkpointed", "first", null]), json!(["progress", null, 40])]);
}

#[test]
fn a_waiting_vm_sleeps_until_its_own_signal_or_its_timeout() {
    let home = shared();
    let vm = shared().vm();
    vm.set(&["--idle-timeout", "86400"]);
    vm.attempt("signal", &["early", "one"]).ok();
    vm.begin("signal", &["early", "-"]).feed("tw\u{f6}\n\n".into()).finish().ok();
    let script = "for _ in 1 2 3; do ramet-guest wait early --timeout 0; echo \"[$?]\"; done";
    assert_eq!(vm.attempt("exec", &[script]).ok(), "one[0]\ntw\u{f6}\n\n[0]\n[124]");

    leave(&vm, "answer", "ramet-guest wait approve");
    waits_for(&vm, &["approve"]);
    let fork = vm.fork();
    for sleeper in [&vm, &fork] {
        sleeper.wait_for(VmState::Suspended);
        let sleeper = sleeper.inspect();
        assert_eq!(sleeper.last_exit.unwrap().message.unwrap(), "it waits for a signal");
        assert_eq!(sleeper.waiting_for, ["approve"]);
    }
    for (sleeper, data) in [(&vm, "hidden yes"), (&fork, "hidden no")] {
        assert_eq!(home.state(sleeper.id()), "suspended");
        sleeper.attempt("signal", &["approve", data]).ok();
        waits_for(sleeper, &[]);
        assert_eq!(result(sleeper, "answer"), format!("{data} 0"));
        assert_eq!(home.count_events(sleeper.id(), "waiting"), 1);
        assert!(!json!(home.events(sleeper.id())).to_string().contains("hidden"));
    }

    leave(&vm, "late", "ramet-guest wait never --timeout 15");
    waits_for(&vm, &["never"]);
    vm.go_through(&["suspend"]);
    vm.wait_for(VmState::Running);
    assert_eq!(result(&vm, "late"), " 124");
}

#[test]
#[ignore = "slow"]
fn a_wait_outlasts_the_daemon_and_a_signal_that_a_crash_took_is_given_again() {
    let home = Home::fresh();
    let vm = home.boot(&["--recover", "--idle-timeout", "never"]);
    let first = status(&vm);
    assert_eq!(first["origin"], "booted");
    vm.attempt("signal", &["go", "old"]).ok();
    leave(&vm, "answer", "ramet-guest wait go; ramet-guest wait go");
    waits_for(&vm, &["go"]);
    vm.sh("ramet-guest checkpoint");

    host::kill(home.daemon_pid());
    vm.attempt("signal", &["go", "new"]).ok();
    assert_eq!((result(&vm, "answer").as_str(), &status(&vm)), ("oldnew 0", &first));

    host::kill(vm.inspect().pid.unwrap());
    wait_until("it has recovered", || home.count_events(vm.id(), "recovered") == 1);
    assert_eq!(result(&vm, "answer"), "oldnew 0");
    assert_eq!(status(&vm)["origin"], "restored");
    vm.attempt("exec", &["ramet-guest wait go --timeout 0"]).exits(124);

    leave(&vm, "lost", "ramet-guest wait again");
    waits_for(&vm, &["again"]);
    vm.attempt("exec", &["reboot -f"]);
    waits_for(&vm, &[]);
    assert_eq!(status(&vm)["origin"], "booted");
}

#[test]
#[ignore = "slow"]
fn a_wait_does_not_put_to_sleep_a_vm_that_is_ephemeral_kept_awake_attached_or_never_idle() {
    let witness = shared().vm();
    witness.set(&["--idle-timeout", "86400"]);
    let [ephemeral, kept, attached, never] = witness.forks();
    ephemeral.set(&["--persistence", "ephemeral"]);
    kept.sh("ramet-guest keep-awake 1h");
    never.set(&["--idle-timeout", "never"]);
    let command = attached.begin("exec", &["ramet-guest wait x"]);
    [&ephemeral, &kept, &never].into_iter().for_each(|vm| leave(vm, "x", "ramet-guest wait x"));
    leave(&witness, "x", "ramet-guest wait x");
    for _ in 0..2 {
        witness.go_through(&["start"]);
        witness.wait_for(VmState::Suspended);
    }
    for vm in [&ephemeral, &kept, &attached, &never] {
        assert_eq!(vm.inspect().waiting_for, ["x"]);
        assert_eq!(shared().count_events(vm.id(), "suspended"), 0);
    }
    attached.attempt("signal", &["x", "yes"]).ok();
    assert_eq!(command.finish().ok(), "yes");
}
