//! The daemon's own life, and what it leaves to its VMs.

use std::process::Command;

use ramet_protocol::api::VmState;
use ramet_tests::{Home, Job, Vm, host, wait_until};
use rustix::process::Signal;

#[test]
fn a_process_keeps_its_pid_and_memory_through_suspend_a_daemon_restart_and_resume() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    let count = vm.start_counter();
    vm.go_through(&["suspend"]);
    let first_daemon = home.daemon_pid();
    home.ramet(&["shutdown"]).ok();
    assert!(!host::is_alive(first_daemon));
    vm.go_through(&["start"]);
    assert_eq!(vm.count(), count.plus(1));

    // A shutdown suspends what is running.
    home.ramet(&["shutdown"]).ok();
    assert!(host::vmms_under(home.path()).is_empty());
    assert_eq!(vm.inspect().state, VmState::Suspended);
    vm.go_through(&["start"]);
    assert_eq!(vm.count(), count.plus(2));
}

#[test]
fn the_vms_of_a_killed_daemon_run_on_and_are_adopted() {
    let home = Home::fresh();
    let parent = home.boot(&[]);
    let count = parent.start_counter();
    let [child, doomed] = parent.forks();
    let pids = [&parent, &child, &doomed].map(|vm| vm.inspect().pid);
    host::kill(home.daemon_pid());
    host::kill(pids[2].unwrap());

    assert_eq!([&parent, &child, &doomed].map(|vm| vm.inspect().pid), [pids[0], pids[1], None]);
    assert_eq!([parent.count(), child.count()], [count.plus(1); 2]);
    child.go_through(&["suspend", "start"]);
    assert_eq!(child.count(), count.plus(2));
    // The end of a process that is not the daemon's child is noticed too.
    host::kill(pids[0].unwrap());
    parent.wait_for(VmState::Stopped);
}

/// Calls `interrupt` on a create, and then on a fork, each once it has started a VMM.
fn interrupt_create_and_fork(interrupt: impl Fn(&Home, &Job)) {
    let home = Home::fresh();
    let parent = home.boot(&[]);
    let create = ["vm", "create", "--memory", "128M", "--disk", "64M"];
    for (args, made) in [(&create[..], 1), (&["vm", "fork", parent.id(), "--count", "3"], 3)] {
        let command = home.start(args);
        wait_until("a VMM starts", || host::vmms_under(home.path()).len() > 1);
        interrupt(&home, &command);
        command.finish();
        home.assert_no_orphans();
        let others: Vec<_> = home.list().into_iter().filter(|vm| vm.id.as_str() != parent.id()).collect();
        assert!([0, made].contains(&others.len()), "{args:?} made {} VMs", others.len());
        for vm in others {
            Vm::new(&home, vm.id.to_string()).sh("true");
        }
    }
    parent.sh("true");
    drop(parent);
    home.assert_nothing_stored();
}

#[test]
fn ctrl_c_during_a_create_or_a_fork_leaves_no_orphan() {
    interrupt_create_and_fork(|_, command| command.signal(Signal::INT));
}

#[test]
#[ignore = "slow"]
fn ctrl_c_while_a_fork_waits_for_its_parent_leaves_all_or_none_and_the_parent_free() {
    let home = Home::fresh();
    let parent = home.boot(&[]);
    let launcher = parent.inspect().pid.unwrap();
    host::signal(launcher, Signal::STOP);
    let fork = parent.begin("fork", &["--count", "3"]);
    wait_until("the forks are recorded", || home.status().vms.starting_count == 3);
    fork.signal(Signal::INT);
    fork.finish();
    host::signal(launcher, Signal::CONT);

    parent.fork().sh("true");
    home.assert_no_orphans();
    let others: Vec<_> = home.list().into_iter().filter(|vm| vm.id.as_str() != parent.id()).collect();
    assert!([0, 3].contains(&others.len()), "the fork made {} VMs", others.len());
    for vm in others {
        Vm::new(&home, vm.id.to_string()).sh("true");
    }
}

#[test]
fn a_daemon_killed_during_a_create_or_a_fork_leaves_all_or_none_and_no_orphan() {
    interrupt_create_and_fork(|home, _| host::kill(home.daemon_pid()));
}

#[test]
fn a_daemon_started_in_a_pipeline_or_a_terminal_lets_go_of_it_and_lives_on() {
    // The second passes on a descriptor besides the standard ones; `script` closes its terminal.
    for line in ["ramet status 2>&1 | cat", "ramet status 7>&1 | cat", "script -qec 'ramet status' /dev/null"]
    {
        let home = Home::fresh();
        assert!(Job::run(home.command("sh").args(["-c", line])).ok().contains("http://"), "{line}");
        let daemon = home.daemon_pid();
        assert!(home.list().is_empty());
        assert_eq!(home.daemon_pid(), daemon, "{line}");
    }
}

#[test]
#[ignore = "slow"]
fn a_copy_of_a_data_directory_works_beside_the_original() {
    let home = Home::fresh();
    let scratch = host::scratch();
    let stopped = home.boot(&["--label", "team=a"]);
    let suspended = stopped.fork();
    let count = suspended.start_counter();
    [&suspended, &stopped].iter().for_each(|vm| vm.note("kept"));
    let snapshot = suspended.snapshot();
    stopped.go_through(&["kill"]);
    home.ramet(&["shutdown"]).ok();

    let copy = Home::at(scratch.path().join("copy"));
    Job::run(Command::new("cp").args(["-a", "--sparse=always"]).args([home.path(), copy.path()])).ok();
    let [twin, stopped_twin] = [&suspended, &stopped].map(|vm| Vm::new(&copy, vm.id().to_owned()));
    assert_eq!([twin.count(), twin.count(), suspended.count()], [1, 2, 1].map(|times| count.plus(times)));
    twin.note("copy");
    assert_eq!(suspended.notes(), ["kept"; 2]);

    // Nothing in the copy leads back to the original.
    drop((suspended, stopped));
    drop(home);
    stopped_twin.go_through(&["start"]);
    assert_eq!(stopped_twin.notes(), ["", "kept"]);
    twin.attempt("rollback", &[&snapshot]).ok();
    assert_eq!((twin.count(), twin.inspect().labels["team"].as_str()), (count.plus(1), "a"));
    copy.ramet(&["snapshot", "verify", &snapshot]).ok();
}

#[test]
fn a_data_directory_with_spaces_and_a_long_path_works_and_can_be_moved() {
    let scratch = host::scratch();
    let first = scratch.path().join("a long, \"odd\" näme ".repeat(10));
    let second = scratch.path().join("moved");
    let home = Home::at(first.clone());
    let moved = Home::at(second.clone());
    let id = home.ramet(&["vm", "create", "--memory", "128M", "--disk", "64M"]).ok();
    home.ramet(&["vm", "exec", &id, "echo kept | tee /run/notes /root/notes"]).ok();
    let child = home.ramet(&["vm", "fork", &id]).ok();
    home.ramet(&["shutdown"]).ok();

    std::fs::rename(first, second).unwrap();
    let child = Vm::new(&moved, child);
    child.go_through(&["start"]);
    assert_eq!(child.notes(), ["kept"; 2]);
}

#[test]
fn a_vm_that_never_idles_boots_by_itself_after_it_died_with_the_daemon() {
    let home = Home::fresh();
    let vm = home.boot(&["--idle-timeout", "never"]);
    vm.sh("echo flushed >/root/note; sync");
    let vmm = vm.inspect().pid.unwrap();
    host::kill(home.daemon_pid());
    host::kill(vmm);
    wait_until("it has a new process", || vm.inspect().pid.is_some_and(|pid| pid != vmm));
    assert_eq!(vm.sh("cat /root/note"), "flushed");
}
