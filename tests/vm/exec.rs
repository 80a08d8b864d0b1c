//! Commands in a guest.

use std::thread::sleep;
use std::time::Duration;

use ramet_protocol::api::ExecResult;
use ramet_tests::{Home, Job, MIB, host, shared};
use rustix::process::Signal;

#[test]
fn output_errors_and_status_are_passed_on_apart() {
    let vm = shared().vm();
    let ended = vm.attempt("exec", &["echo out; echo err >&2; exit 3"]);
    assert_eq!((ended.exits(3).as_str(), ended.stderr.as_str()), ("out", "err\n"));
    assert_eq!(vm.attempt("exec", &["--", "printf", "%s|", "a b", "$HOME", ""]).ok(), "a b|$HOME||");
    let options = ["--user", "nobody", "--workdir", "/etc", "--env", "A=b c", "echo $(whoami) $PWD $A"];
    assert_eq!(vm.attempt("exec", &options).ok(), "nobody /etc b c");
    assert!(vm.attempt("exec", &["-t", "tty"]).ok().starts_with("/dev/pts/"));
}

#[test]
fn a_background_process_lives_on_and_does_not_hold_exec_up() {
    let vm = shared().vm();
    let pid = vm.sh("sleep 3000 & echo $!");
    vm.sh(&format!("sleep 0.5; grep -q 'State:.[SR]' /proc/{pid}/status"));
}

#[test]
fn large_output_read_slowly_arrives_whole_in_bounded_memory_while_the_vm_answers() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    let daemon_before = host::peak_memory_bytes(home.daemon_pid());
    let mut flood = vm.begin("exec", &["dd if=/dev/zero bs=50000 count=1000 status=none; touch /run/sent"]);
    for _ in 0..50 {
        assert!(flood.read_more());
        sleep(Duration::from_millis(100));
    }
    // A writer that is still held back shows that nothing on the way has swallowed its output.
    vm.sh("test ! -e /run/sent");
    assert!(host::peak_memory_bytes(flood.pid()) < 25 * MIB);
    let ended = flood.finish();
    assert!(ended.status.success(), "{}", ended.stderr);
    assert!(ended.stdout == vec![0; 50_000_000], "{} bytes arrived", ended.stdout.len());
    assert!(host::peak_memory_bytes(home.daemon_pid()) < daemon_before + 25 * MIB);
}

#[test]
fn random_bytes_pass_through_cat_unchanged() {
    let vm = shared().vm();
    let bytes = host::random_bytes(5_000_000);
    let ended = vm.begin("exec", &["-i", "--", "cat"]).feed(bytes.clone()).finish();
    assert!(ended.status.success(), "{}", ended.stderr);
    assert!(ended.stdout == bytes, "{} bytes came back, or other ones", ended.stdout.len());
}

#[test]
fn an_awaited_command_says_when_its_output_reached_the_limit() {
    let vm = shared().vm();
    let mut curl = shared().command("curl");
    curl.args(["-sSf", "--unix-socket"]).arg(shared().path().join("ramet.sock"));
    curl.arg(format!("http://localhost/v1/vms/{}/exec-await", vm.id()));
    curl.args(["-d", r#"{"command": "dd if=/dev/zero bs=1M count=17 status=none", "encoding": "base64"}"#]);
    let result: ExecResult = serde_json::from_str(&Job::run(&mut curl).ok()).unwrap();
    assert_eq!((result.truncated, result.exit_code), (true, 0));
    assert_eq!(result.stdout.len() as u64, (16 * MIB).div_ceil(3) * 4);
}

#[test]
fn a_timeout_kills_every_descendant_and_gives_124() {
    let vm = shared().vm();
    let script = "sleep 3000 & echo $!; setsid sleep 3000 & echo $!; wait";
    let pids = vm.attempt("exec", &["--timeout", "2", script]).exits(124);
    assert_eq!(pids.lines().count(), 2);
    for pid in pids.lines() {
        vm.sh(&format!("! grep -s 'State:.[^Z]' /proc/{pid}/status"));
    }
}

#[test]
fn ctrl_c_is_passed_on() {
    let vm = shared().vm();
    let mut command = vm.begin("exec", &["trap 'echo caught; exit 9' INT; echo ready; sleep 3000 & wait"]);
    assert_eq!(command.line(), "ready");
    command.signal(Signal::INT);
    assert_eq!(command.finish().exits(9), "caught");
}

#[test]
fn a_running_command_holds_up_no_command_fork_or_kill() {
    let vm = shared().vm();
    let mut sleeper = vm.begin_sh("sleep 3000");
    vm.sh("true");
    vm.fork().sh("true");
    assert!(sleeper.is_running());
    vm.go_through(&["kill"]);
    sleeper.finish().fails(125, "was killed");
}

#[test]
fn a_caller_is_told_which_verb_took_its_vm_away() {
    let vm = shared().vm();
    let snapshot = vm.snapshot();
    let verbs: [(_, &[&str], _); 3] = [
        ("suspend", &[], "was suspended"),
        ("rollback", &[&snapshot], "was rolled back"),
        ("delete", &[], "was deleted"),
    ];
    for (verb, args, cause) in verbs {
        vm.go_through(&["start"]);
        let sleeper = vm.begin_sh("sleep 3000");
        vm.attempt(verb, args).ok();
        sleeper.finish().fails(125, cause);
    }
}

#[test]
fn the_next_command_works_after_the_guest_runs_out_of_memory() {
    let vm = shared().vm();
    // Each buffer is one that the kernel will grant, and the two together are more than it has.
    let ended = vm.attempt(
        "exec",
        &["set -o pipefail; dd if=/dev/zero bs=80M count=1 | dd of=/dev/null bs=80M iflag=fullblock"],
    );
    assert!(!ended.status.success() && ended.status.code() != Some(125), "{}", ended.stderr);
    vm.sh("dmesg | grep -q 'Out of memory: Killed process'");
}

#[test]
fn the_next_command_works_after_the_guest_runs_out_of_disk() {
    let vm = shared().vm();
    let ended = vm.attempt("exec", &["dd if=/dev/zero of=/root/all bs=1M"]);
    assert!(!ended.status.success() && ended.stderr.contains("No space left"), "{}", ended.stderr);
    assert_eq!(vm.sh("echo alive"), "alive");
    assert_eq!(vm.fork().sh("rm /root/all; echo alive"), "alive");
}

#[test]
fn the_next_command_works_after_the_guest_runs_out_of_pids() {
    let vm = shared().vm();
    let ended = vm.attempt("exec", &["mkfifo /run/never; while :; do read -r _ </run/never & done"]);
    assert!(!ended.status.success() && ended.stderr.contains("can't fork"), "{}", ended.stderr);
    assert_eq!(vm.sh("echo alive | cat"), "alive");
}

#[test]
fn the_environment_holds_for_another_user_and_after_stop_and_start() {
    let vm = shared().boot(&["--env", "GREETING=hello there"]);
    let show = || vm.attempt("exec", &["--user", "nobody", "echo $GREETING:$PATH"]).ok();
    let first = show();
    assert!(first.starts_with("hello there:") && first.contains(":/bin"), "{first}");
    vm.go_through(&["stop", "start"]);
    assert_eq!(show(), first);
}

#[test]
fn output_that_passes_through_a_filter_after_the_shell_has_exited_arrives() {
    let vm = shared().vm();
    let script = "exec > >(sleep 1; cat) 2> >(tee /run/log >&2); echo late; echo later >&2";
    let ended = vm.attempt("exec", &[script]);
    assert_eq!((ended.ok().as_str(), ended.stderr.as_str()), ("late", "later\n"));
    assert_eq!(vm.attempt("exec", &["-t", "-u", "nobody", "exec > >(sleep 1; cat); echo late"]).ok(), "late");
}
