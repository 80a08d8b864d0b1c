//! The confinement of the process that runs a guest, as the host's kernel shows it.

use std::fs;

use ramet_protocol::vmm::Status;
use ramet_tests::{Home, host, shared, wait_until};
use rustix::process::Signal;

fn check_threads(status: &Status) {
    // A container's own filter is inherited, so it is the number of them that tells.
    let inherited: u32 = host::process_field(status.pid, "Seccomp_filters").unwrap().parse().unwrap();
    let mut names = Vec::new();
    for task in fs::read_dir(format!("/proc/{}/task", status.runner_pid.unwrap())).unwrap() {
        let thread = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        let [name, no_new_privileges, capabilities, filters] =
            ["Name", "NoNewPrivs", "CapPrm", "Seccomp_filters"]
                .map(|field| host::process_field(thread, field).unwrap());
        // KVM's own workers are listed among the threads, and run no code of the process.
        if !name.starts_with("kvm-") {
            assert_eq!((no_new_privileges.as_str(), capabilities.trim_matches('0')), ("1", ""), "{name}");
            assert_eq!(filters, (inherited + 2).to_string(), "the process's and its own, in {name}");
            names.push(name);
        }
    }
    names.sort();
    assert_eq!(names, ["devices", "disk", "memory", "ramet-vmm", "vcpu0"]);
}

#[test]
fn each_thread_of_a_parent_and_of_its_fork_is_confined() {
    let parent = shared().boot(&[]);
    let child = parent.fork();
    for vm in [&parent, &child] {
        check_threads(&vm.socket().settled());
    }
}

#[test]
#[ignore = "slow"]
fn a_runner_that_obeys_no_order_is_killed_with_its_vm() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    let status = vm.socket().settled();
    let runner = status.runner_pid.unwrap();
    // A launcher that waits for its runner's answer is as deaf as one that is stopped.
    [runner, status.pid].into_iter().for_each(|pid| host::signal(pid, Signal::STOP));
    vm.go_through(&["kill"]);
    wait_until("the runner is gone", || !host::is_alive(runner));
}
