//! Checkpoints, and coming back from one after a crash.

use std::process::Command;
use std::time::Duration;

use ramet_protocol::api::{CheckpointReason, Event, EventKind, Snapshot, VmState};
use ramet_tests::{Home, Job, Vm, host, programs, shared, source, wait_until};
use rustix::process::Signal;

fn checkpoints(home: &Home, vm: &Vm) -> Vec<Snapshot> {
    home.json(&["vm", "checkpoints", vm.id()])
}

fn reasons(home: &Home, vm: &Vm) -> Vec<CheckpointReason> {
    checkpoints(home, vm).into_iter().map(|snapshot| snapshot.checkpoint.unwrap().reason).collect()
}

#[test]
#[ignore = "slow"]
fn the_example_agent_finishes_and_never_goes_back_past_its_last_checkpoint() {
    let mut example = Command::new(source("docs/examples/durable-agent/run.sh"));
    let ended = Job::run(example.arg("--json").env("RAMET", programs().join("ramet")));
    let history: Vec<Event> = serde_json::from_str(&ended.ok()).unwrap();
    assert!(ended.stderr.contains("killing the daemon"));

    let time = |event: &Event| humantime::parse_rfc3339(&event.time).unwrap();
    let step = |event: &Event| event.message.as_ref()?.strip_prefix("step ")?.parse::<u32>().ok();
    let recoveries: Vec<_> =
        (0..history.len()).filter(|at| history[*at].kind == EventKind::Recovered).collect();
    assert_eq!(recoveries.len(), 3);
    let mut furthest = 0;
    for (before, after) in recoveries.into_iter().map(|at| history.split_at(at)) {
        let last = before.iter().rfind(|event| event.kind == EventKind::Checkpointed).unwrap();
        assert_eq!(after[0].details.snapshot_id, last.details.snapshot_id);
        // Times are cut to the second.
        let begun = time(last) - Duration::from_millis(last.details.duration_ms.unwrap() + 1000);
        let since_recovery = before.rsplit(|event| event.kind == EventKind::Recovered).next().unwrap();
        let saved = since_recovery.iter().filter(|event| time(event) <= begun).filter_map(step).max();
        furthest = furthest.max(saved.unwrap_or(0));
        assert!(after.iter().filter_map(step).all(|step| step >= furthest), "{history:#?}");
    }
    assert!(furthest > 0, "{history:#?}");
    let notes: Vec<_> = (1..=20).map(|step| step.to_string()).collect();
    let result = format!("finished with a total of 2870, and the notes {}", notes.join(" "));
    assert!(history.iter().any(|event| event.message.as_ref() == Some(&result)), "{history:#?}");
}

#[test]
fn a_crash_goes_back_to_the_last_checkpoint_and_keeps_the_newer_disk() {
    let home = Home::fresh().without_seal_checks();
    let vm = home.boot(&["--recover"]);
    assert_eq!(reasons(&home, &vm), [CheckpointReason::Start]);
    let count = vm.start_counter();
    vm.note("saved");
    vm.sh("ramet-guest checkpoint mine");
    vm.note("flushed");

    host::kill(vm.inspect().pid.unwrap());
    assert_eq!(vm.count(), count.plus(1));
    assert_eq!(vm.notes(), ["saved", "saved"]);
    let [disk] = &home.json::<Vec<Snapshot>>(&["snapshot", "list"])[..] else {
        panic!("not one disk is kept")
    };
    assert_eq!(disk.labels["ramet/crashed"], vm.id());
    let old = home.create(&["--snapshot", disk.id.as_str(), "--recover=false"]);
    assert_eq!(old.sh("xargs </root/notes"), "saved flushed");
    drop(old);

    // A suspend is a checkpoint too. The host then goes down: no process is left, and none said why.
    vm.note("slept");
    vm.go_through(&["suspend"]);
    vm.note("lost");
    let vmm = vm.inspect().pid.unwrap();
    host::kill(home.daemon_pid());
    host::kill(vmm);
    wait_until("it is back unasked", || {
        home.status().vms.running_count == 1 && home.count_events(vm.id(), "recovered") == 2
    });
    assert_eq!(vm.notes(), ["saved slept", "saved slept"]);

    // So is a signal that the daemon did not send; but a kill that a user asks for is no crash.
    host::signal(vm.inspect().pid.unwrap(), Signal::TERM);
    wait_until("it is back again", || home.count_events(vm.id(), "recovered") == 3);
    vm.go_through(&["kill"]);
    vm.attempt("exec", &["true"]).fails(125, "it is stopped");
    assert_eq!(vm.inspect().state, VmState::Stopped);

    drop(vm);
    for disk in home.json::<Vec<Snapshot>>(&["snapshot", "list"]) {
        home.ramet(&["snapshot", "delete", disk.id.as_str()]).ok();
    }
    home.assert_nothing_stored();
}

#[test]
fn each_command_leaves_a_checkpoint_that_can_be_forked_until_the_rule_drops_it() {
    let home = shared();
    let vm = shared().vm();
    let labelled = vm.attempt("checkpoint", &["before it all"]).ok();
    vm.set(&["--checkpoint-after-exec", "--checkpoint-keep", "2", "--recover=false"]);
    ["a", "b", "c"].iter().for_each(|word| vm.note(word));
    let kept = checkpoints(home, &vm);
    assert_eq!(reasons(home, &vm), [CheckpointReason::Asked, CheckpointReason::Exec, CheckpointReason::Exec]);
    assert_eq!(kept[0].id.as_str(), labelled);

    let fork = Vm::new(home, vm.attempt("fork", &["--from", kept[1].id.as_str()]).ok());
    assert_eq!(fork.notes(), ["a b", "a b"]);
    assert_eq!(fork.inspect().parent_id.unwrap().as_str(), vm.id());
    fork.attempt("fork", &["--from", &labelled]).fails(1, "was not taken of it");

    vm.set(&["--checkpoint-after-exec=false", "--checkpoint-keep", "0"]);
    assert!(checkpoints(home, &vm).is_empty());
    vm.attempt("checkpoint", &[]).fails(1, "it keeps none");
    vm.attempt("set", &["--checkpoint-every", "5"]).fails(1, "keeps no checkpoints");

    // Recovery is only for a VM that asked for it.
    host::kill(fork.inspect().pid.unwrap());
    assert_eq!(fork.attempt("wait", &[]).exits(1), "crashed");
}

#[test]
#[ignore = "slow"]
fn a_vm_that_keeps_crashing_is_left_stopped_and_one_whose_checkpoint_is_damaged_boots() {
    let home = Home::fresh().without_seal_checks();
    let vm = home.boot(&["--recover"]);
    for crashes in 1..=10 {
        host::kill(vm.inspect().pid.unwrap());
        wait_until("it is back", || home.count_events(vm.id(), "recovered") == crashes);
    }
    host::kill(vm.inspect().pid.unwrap());
    vm.attempt("wait", &[]).fails(1, "10 times in the last hour");

    let other = home.boot(&["--recover"]);
    other.note("flushed");
    let last = checkpoints(&home, &other).pop().unwrap();
    std::fs::write(home.snapshot_folder(last.id.as_str()).join("manifest"), "damaged").unwrap();
    host::kill(other.inspect().pid.unwrap());
    assert_eq!(other.sh("cat /root/notes; [ ! -e /run/notes ]"), "flushed");
}
