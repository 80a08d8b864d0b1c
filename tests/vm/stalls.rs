//! A VMM that makes no progress fails its own VM's verbs, and harms nothing.

use ramet_protocol::api::VmState;
use ramet_tests::{Home, Job, Pending, host, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
#[ignore = "slow"]
fn a_verb_on_a_stopped_vmm_fails_and_the_vm_goes_on_when_the_vmm_does() {
    let home = Home::configured("vmmTimeoutSeconds = 10");
    let vm = home.boot(&[]);
    let other = vm.fork();
    let mut count = vm.start_counter();
    let status = vm.socket().settled();
    let route = |verb| format!("/v1/vms/{}/{verb}", vm.id());
    for stopped in [status.runner_pid.unwrap(), status.pid] {
        host::signal(stopped, Signal::STOP);
        // A guest whose launcher alone is stopped would hear of a stop, and obey.
        for verb in
            ["snapshot", "fork", "suspend"].into_iter().chain((stopped != status.pid).then_some("stop"))
        {
            assert!(home.refuses("POST", &route(verb), json!({}), "VMM_STALLED").contains("no progress"));
        }
        home.ramet(&["shutdown"]).fails(1, "no progress");
        other.sh("true");
        host::signal(stopped, Signal::CONT);

        // What was given up on does not happen now.
        vm.socket().settled();
        count = count.plus(1);
        assert_eq!((vm.count(), vm.inspect().pid), (count, Some(status.pid)));
        assert_eq!((home.list().len(), host::tree(&home.path().join("snapshots")).len()), (2, 0));
        home.assert_no_orphans();
    }
}

#[test]
fn kill_and_delete_go_ahead_of_all_that_waits_for_a_stopped_vmm() {
    let home = Home::configured("vmmTimeoutSeconds = 100000");
    let killed = home.boot(&[]);
    killed.note("flushed");
    let [deleted, orphaned] = killed.forks();
    let [of_killed, of_deleted, of_orphaned] = [&killed, &deleted, &orphaned].map(|vm| vm.socket().settled());
    let send = |route: String| home.send("POST", &route, &[], &json!({})).unwrap();
    let code = |pending: Pending| pending.reply().unwrap().1["code"].clone();

    // The runner ends with its launcher, even if it cannot notice.
    host::signal(of_orphaned.runner_pid.unwrap(), Signal::STOP);
    host::kill(of_orphaned.pid);
    wait_until("its runner is gone", || !host::is_alive(of_orphaned.runner_pid.unwrap()));

    host::signal(of_killed.runner_pid.unwrap(), Signal::STOP);
    host::signal(of_deleted.pid, Signal::STOP);
    let fork = send(format!("/v1/vms/{}/fork", killed.id()));
    wait_until("the fork is under way", || home.status().vms.starting_count == 1);
    let shutdown = send("/v1/shutdown".into());
    wait_until("the shutdown is under way", || {
        home.api("PATCH", &format!("/v1/vms/{}", orphaned.id()), json!({})).1["code"] == "SHUTTING_DOWN"
    });

    killed.go_through(&["kill"]);
    assert_eq!(code(fork), "VM_GONE");
    home.delete(deleted.id());
    assert_eq!(code(shutdown), Value::Null);
    for status in [of_killed, of_deleted] {
        wait_until("both are gone", || {
            !host::is_alive(status.pid) && !host::is_alive(status.runner_pid.unwrap())
        });
    }
    assert_eq!(killed.inspect().state, VmState::Stopped);
    killed.go_through(&["start"]);
    assert_eq!(killed.notes(), ["", "flushed"]);
}

#[test]
#[ignore = "slow"]
fn a_containers_daemon_that_is_told_to_end_waits_for_a_vm_that_it_cannot_suspend_yet() {
    let home = Home::configured("vmmTimeoutSeconds = 10");
    let mut container = Job::start(home.command("sh").args(["-c", "exec ramet serve --supervise 2>&1"]));
    while !container.line().contains("http://") {}
    let vm = home.boot(&[]);
    let healthy = vm.fork();
    let count = vm.start_counter();
    let launcher = vm.socket().settled().pid;

    host::signal(launcher, Signal::STOP);
    container.signal(Signal::TERM);
    while !container.line().contains("trying again") {}
    home.refuses("POST", &format!("/v1/vms/{}/start", healthy.id()), json!({}), "SHUTTING_DOWN");
    host::signal(launcher, Signal::CONT);
    container.finish().ok();
    assert!(!host::is_alive(launcher));
    assert_eq!(vm.count(), count.plus(1));
}
