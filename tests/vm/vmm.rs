//! `ramet-vmm` with no daemon.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ramet_protocol::vmm::{EXIT_FILE, Exit, Forked, Saved, State, Status};
use ramet_tests::{Job, Vmm, host, wait_until};
use serde_json::json;

fn last_exit(directory: &Path) -> Exit {
    serde_json::from_slice(&fs::read(directory.join(EXIT_FILE)).unwrap()).unwrap()
}

#[test]
fn a_config_file_boots_at_once_with_the_console_on_standard_input_and_output() {
    let scratch = host::scratch();
    let config = scratch.path().join("vm.json");
    let machine = Vmm::machine("echo ready; read -r word; echo heard $word; sleep 0.5; poweroff -f");
    fs::write(&config, machine.to_string()).unwrap();
    let mut vmm = Job::start(Vmm::command().env("TMPDIR", scratch.path()).arg("--config").arg(&config));
    while vmm.line() != "ready" {}
    vmm.take_input().write_all(b"hello\n").unwrap();
    assert!(vmm.finish().ok().contains("heard hello"));
    assert_eq!(host::tree(scratch.path()), [config]);
}

#[test]
fn a_panic_ends_the_process_with_a_failure_and_is_recorded() {
    let scratch = host::scratch();
    let config = scratch.path().join("vm.json");
    let dir = scratch.path().join("vm");
    fs::write(&config, Vmm::machine("exit").to_string()).unwrap();
    Job::run(Vmm::command().arg("--config").arg(config).arg("--dir").arg(&dir)).fails(1, "panicked");
    assert_eq!(last_exit(&dir), Exit::Panicked);
}

#[test]
fn a_guest_counts_on_without_a_gap_through_pause_and_suspend() {
    let scratch = host::scratch();
    let first = Vmm::start(scratch.path(), "vm");
    first.boot_counter();
    assert_eq!(first.socket.post::<Status>("/pause", &json!({})).state, State::Paused);
    // What the guest had printed is still on its way to the log.
    sleep(Duration::from_secs(1));
    let paused = first.counts();
    sleep(Duration::from_secs(1));
    assert_eq!(first.counts(), paused);
    assert_eq!(first.socket.post::<Status>("/resume", &json!({})).state, State::Running);
    first.check_counting();
    first.socket.post::<Saved>("/suspend", &json!({}));
    assert_eq!(last_exit(&first.dir), Exit::Suspended);

    let second = Vmm::start(scratch.path(), "vm");
    assert!(!second.socket.post::<Status>("/restore", &json!({})).last_start.is_empty());
    second.check_counting();
    let counts = second.counts();
    assert_eq!(counts, (1..=counts.len() as u32).collect::<Vec<_>>());
}

#[test]
fn a_fork_makes_all_of_its_children_or_none() {
    let scratch = host::scratch();
    let parent = Vmm::start(scratch.path(), "parent");
    parent.boot_counter();
    let [left, right, homeless] = ["left", "right", "no/such"].map(|name| Vmm::planned(scratch.path(), name));
    let request = json!({ "children": [left.as_child(), homeless.as_child(), right.as_child()] });
    parent.socket.refuses("/fork", request, 400, "no/such");
    assert_eq!(host::vmms_under(scratch.path()), [parent.socket.status().pid].into());
    for child in [&left, &right] {
        assert!(!child.dir.exists() && !child.socket.0.exists());
    }
    parent.check_counting();

    let forked: Forked =
        parent.socket.post("/fork", &json!({ "children": [left.as_child(), right.as_child()] }));
    assert_eq!(forked.pids, [left.socket.status().pid, right.socket.status().pid]);
    assert!(!parent.socket.status().last_fork.is_empty());
    [parent, left, right].iter().for_each(Vmm::check_counting);
}

#[test]
fn a_runner_ends_with_its_launcher() {
    let scratch = host::scratch();
    let vmm = Vmm::start(scratch.path(), "vm");
    let runner = vmm.socket.post::<Status>("/boot", &Vmm::machine("sleep 1000")).runner_pid.unwrap();
    drop(vmm);
    wait_until("the runner is gone", || !host::is_alive(runner));
}

#[test]
fn a_guest_that_is_suspended_as_it_starts_to_boot_goes_on_booting() {
    let scratch = host::scratch();
    let first = Vmm::start(scratch.path(), "vm");
    first.socket.post::<Status>("/boot", &Vmm::machine("while :; do echo count 1; sleep 0.2; done"));
    first.socket.post::<Saved>("/suspend", &json!({}));
    let second = Vmm::start(scratch.path(), "vm");
    second.socket.post::<Status>("/restore", &json!({}));
    second.check_counting();
}
