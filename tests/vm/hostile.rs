//! Guests whose root does its worst.

use std::fs;

use ramet_protocol::api::VmState;
use ramet_protocol::limits::MAX_CONSOLE_LOG_BYTES;
use ramet_protocol::vmm::CONSOLE_FILE;
use ramet_tests::{Home, Job, MIB, Vm, host, text, wait_until};

/// Starts `script` once the command that brought it has returned, and waits until the console says `sign`.
fn unleash(vm: &Vm, script: &str, sign: &str) {
    vm.sh(&format!("(set +e; sleep 1; {script}) >/dev/console 2>&1 </dev/null &"));
    let socket = vm.socket();
    wait_until(sign, || socket.console().contains(sign));
}

fn replace_agent(vm: &Vm, home: &Home, mode: &str) {
    let scratch = host::scratch();
    let stripped = scratch.path().join("false-agent");
    Job::run(home.command("strip").arg("-o").arg(&stripped).arg(env!("CARGO_BIN_EXE_false-agent"))).ok();
    home.ramet(&["vm", "cp", text(&stripped), &vm.path("/root/false-agent")]).ok();
    unleash(vm, &format!("/root/false-agent {mode}"), "the agent is replaced");
}

/// Calls `misbehave` on a guest that has a neighbour, and checks that only that guest suffers.
fn is_contained(misbehave: impl FnOnce(&Vm, &Home)) {
    let home = Home::fresh().without_seal_checks();
    let neighbour = home.boot(&[]);
    let count = neighbour.start_counter();
    let hostile = neighbour.fork();
    let daemon = home.daemon_pid();
    let before = host::peak_memory_bytes(home.daemon_pid());
    misbehave(&hostile, &home);

    assert_eq!(neighbour.fork().count(), count.plus(1));
    let status = hostile.socket().status();
    assert!(host::peak_memory_bytes(status.runner_pid.unwrap()) < status.memory_bytes + 64 * MIB);
    assert!(host::peak_memory_bytes(status.pid) < 64 * MIB);
    assert!(host::peak_memory_bytes(daemon) < before + 64 * MIB);
    let length = |path: &str| fs::metadata(home.path().join(path)).unwrap().len();
    assert!(
        length(&format!("vms/{}/{CONSOLE_FILE}", hostile.inspect().vm_instance_id)) <= MAX_CONSOLE_LOG_BYTES
    );
    assert!(length("daemon.log") + length("vmm.log") < 16 << 10);

    hostile.go_through(&["kill"]);
    assert_eq!(hostile.inspect().state, VmState::Stopped);
    drop(hostile);
    assert_eq!((neighbour.count(), home.daemon_pid()), (count.plus(1), daemon));
    home.assert_no_orphans();
}

#[test]
fn a_guest_that_fills_its_disk_floods_its_console_and_fork_bombs_harms_only_itself() {
    let script = "dd if=/dev/zero of=/root/all bs=1M; yes flood & bomb() { bomb | bomb & }; bomb";
    is_contained(|vm, _| unleash(vm, script, "flood\r\nflood"));
}

#[test]
fn a_guest_whose_false_agent_floods_vsock_harms_only_itself() {
    false_agent_is_contained("flood");
}

#[test]
#[ignore = "the twin of the flood"]
fn a_guest_whose_false_agent_never_finishes_an_answer_harms_only_itself() {
    false_agent_is_contained("drip");
}

fn false_agent_is_contained(mode: &str) {
    let mut waiting = None;
    is_contained(|vm, home| {
        replace_agent(vm, home, mode);
        waiting = Some(vm.begin("exec", &["true"]));
    });
    assert_eq!(waiting.unwrap().finish().status.code(), Some(125));
}
