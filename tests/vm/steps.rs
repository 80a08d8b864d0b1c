//! Guarded commands and races.

use std::os::unix::fs::MetadataExt;

use ramet_protocol::api::{ExecResult, RaceResult};
use ramet_tests::{Home, Vm, host, shared, wait_until};
use rustix::process::Signal;
use serde_json::json;

const NOTE: &str = "echo $WORD >>/run/notes; echo $WORD >>/root/notes; sync";

#[test]
fn a_guarded_command_is_undone_if_it_fails_and_each_try_finds_the_vm_as_the_first_did() {
    let home = shared();
    let vm = shared().vm();
    let count = vm.start_counter();
    vm.note("a");
    let failing = format!("WORD=bad; {NOTE}; xargs </run/notes; exit 7");
    let ended =
        vm.attempt("exec", &["--rollback-on-failure", "--retries", "1", "--backoff", "0.1", &failing]);
    assert_eq!(ended.exits(7), "a bad\na bad");
    assert!(ended.stderr.contains("try 1 ended with status 7") && ended.stderr.contains("went back to"));
    assert_eq!(vm.notes(), ["a", "a"]);

    // Only what is outside the VM can tell two tries apart.
    let first = vm.sh("ramet-guest generation");
    let command = format!("WORD=b; {NOTE}; [ $(ramet-guest generation) != {first} ]");
    let request = json!({"command": command, "retries": 3, "backoffMs": 0, "rollbackOnFailure": true});
    let result = home.call("POST", &format!("/v1/vms/{}/exec-await", vm.id()), request);
    let result: ExecResult = serde_json::from_value(result).unwrap();
    assert_eq!((result.exit_code, result.tries, result.rolled_back_to), (0, Some(2), None));

    // Ctrl-C ends the tries, and is a failure like any other.
    let slow = format!("WORD=cut; {NOTE}; echo running; sleep 600");
    let mut job = vm.begin("exec", &["--rollback-on-failure", "--retries", "5", &slow]);
    assert_eq!(job.line(), "running");
    vm.attempt("exec", &["--rollback-on-failure", "true"]).fails(125, "is under way");
    job.signal(Signal::INT);
    job.finish().fails(130, "went back to");
    assert_eq!((vm.notes(), vm.count()), (["a b", "a b"].map(String::from), count.plus(1)));
}

#[test]
fn a_vm_takes_over_the_state_of_the_first_command_to_succeed_and_no_fork_is_left() {
    let home = Home::fresh().without_seal_checks();
    let vm = home.boot(&["--name", "racing"]);
    let count = vm.start_counter();
    let commands = ["fails; exit 3", "slow; sleep 600", "wins; echo mine"]
        .map(|rest| format!("WORD={}", rest.replacen(';', &format!("; {NOTE};"), 1)));
    let won = vm.attempt("race", &commands.each_ref().map(String::as_str));
    assert_eq!(won.ok(), "mine");
    assert!(
        won.stderr.contains("command 3 won") && won.stderr.contains("command 2 was outrun"),
        "{}",
        won.stderr
    );
    assert_eq!((vm.notes(), vm.count()), (["wins", "wins"].map(String::from), count.plus(1)));
    assert_eq!(vm.sh("echo $(ramet-guest id) $(hostname)"), format!("{} racing", vm.id()));
    assert_eq!(home.list().len(), 1);

    let lost: RaceResult =
        serde_json::from_str(&vm.attempt("race", &["--json", &commands[0]]).exits(1)).unwrap();
    assert_eq!((lost.winner, lost.results[0].exit_code), (None, Some(3)));
    assert_eq!(vm.notes(), ["wins", "wins"]);

    // Neither a client nor a daemon that ends in mid-race leaves a fork.
    for is_daemon in [false, true] {
        let job = vm.begin("race", &["sleep 600"]);
        wait_until("the fork runs", || home.status().vms.running_count == 2);
        host::kill(if is_daemon { home.daemon_pid() } else { job.pid() });
        job.finish();
        wait_until("the fork is gone", || home.list().len() == 1);
    }
    drop(vm);
    home.assert_no_orphans();
    home.assert_nothing_stored();
}

fn newest_checkpoint(vm: &Vm, reason: &str) -> String {
    let listed = shared().get(&format!("/v1/vms/snapshots?checkpoints={}", vm.id()));
    let mut all = listed["snapshots"].as_array().unwrap().iter();
    all.rfind(|one| one["checkpoint"]["reason"] == reason).unwrap()["id"].as_str().unwrap().to_owned()
}

#[test]
fn what_a_rollback_replaces_has_all_that_a_running_command_reported_and_a_disk_whose_memory_is_damaged() {
    let vm = shared().vm();
    let blank = vm.snapshot();
    let mut job = vm.begin_sh("for i in $(seq 99999); do echo $i >>/root/done; echo $i; sleep 0.02; done");
    job.line();
    vm.attempt("rollback", &[&blank]).ok();
    let reported: u32 = job.finish().text().lines().last().map_or(1, |last| last.parse().unwrap());
    vm.attempt("rollback", &[&newest_checkpoint(&vm, "rollback")]).ok();
    let kept: u32 = vm.sh("tail -n 1 /root/done").parse().unwrap();
    assert!(kept >= reported, "{kept} of {reported}");

    vm.note("kept");
    vm.sh("ramet-guest load fill 32M");
    vm.go_through(&["suspend"]);
    let own = host::tree(&vm.folder());
    let memory = own.iter().filter(|file| file.metadata().unwrap().nlink() == 1);
    std::fs::remove_file(memory.max_by_key(|file| file.metadata().unwrap().blocks()).unwrap()).unwrap();
    vm.attempt("rollback", &[&blank]).ok();
    vm.attempt("rollback", &[&newest_checkpoint(&vm, "rollback")]).ok();
    assert_eq!(vm.notes(), ["", "kept"]);
}

#[test]
fn what_a_race_a_guarded_command_or_a_rollback_replaces_is_a_checkpoint_even_if_the_vm_keeps_none() {
    let vm = shared().vm();
    vm.set(&["--checkpoint-keep", "0"]);
    let newest = |reason| newest_checkpoint(&vm, reason);
    vm.note("a");
    vm.attempt("race", &[&format!("WORD=won; {NOTE}")]).ok();
    vm.attempt("exec", &["--rollback-on-failure", &format!("WORD=bad; {NOTE}; false")]).exits(1);
    let listed = shared().get(&format!("/v1/vms/snapshots?checkpoints={}", vm.id()));
    let reasons = listed["snapshots"].as_array().unwrap().iter().map(|one| &one["checkpoint"]["reason"]);
    assert_eq!(Vec::from_iter(reasons), ["race", "rollback"]);
    vm.note("b");
    vm.attempt("rollback", &[&newest("rollback")]).ok();
    assert_eq!(vm.notes(), ["a won bad"; 2]);
    vm.attempt("rollback", &[&newest("rollback")]).ok();
    assert_eq!(vm.notes(), ["a won b"; 2]);
    vm.attempt("rollback", &[&newest("race")]).ok();
    assert_eq!(vm.notes(), ["a"; 2]);
}

#[test]
fn a_try_that_crashes_its_guest_is_undone_and_its_signal_is_given_again() {
    let vm = shared().vm();
    let count = vm.start_counter();
    vm.note("a");
    vm.attempt("signal", &["go", "once"]).ok();
    let fatal = format!("WORD=$(ramet-guest wait go); {NOTE}; echo c >/proc/sysrq-trigger");
    let ended = vm.attempt("exec", &["--rollback-on-failure", &fatal]);
    ended.exits(125);
    assert!(ended.stderr.contains("crashed") && ended.stderr.contains("went back to"), "{}", ended.stderr);
    assert_eq!((vm.notes(), vm.count()), (["a", "a"].map(String::from), count.plus(1)));
    assert_eq!(vm.sh("ramet-guest wait go"), "once");
}

#[test]
#[ignore = "slow"]
fn a_winner_whose_state_cannot_be_taken_over_is_kept() {
    let home = shared();
    let vm = shared().vm();
    vm.attempt("budget", &["cost=1,grace=1h"]).ok();
    let ended = vm.attempt("race", &[&format!("WORD=won; {NOTE}; ramet-guest spend 1")]);
    ended.exits(1);
    let fork =
        home.list().into_iter().find(|fork| fork.parent_id.as_ref().is_some_and(|id| id.as_str() == vm.id()));
    let fork = Vm::new(home, fork.unwrap().id.to_string());
    assert!(ended.stderr.contains(fork.id()) && ended.stderr.contains("cost budget"), "{}", ended.stderr);
    assert_eq!(fork.notes(), ["won", "won"]);
}

#[test]
fn a_race_says_when_its_output_reached_the_limit() {
    let vm = shared().vm();
    let race: RaceResult =
        serde_json::from_str(&vm.attempt("race", &["--json", "yes | head -c 2000000"]).ok()).unwrap();
    assert_eq!((race.results[0].truncated, race.results[0].stdout.len()), (true, 1 << 20));
}
