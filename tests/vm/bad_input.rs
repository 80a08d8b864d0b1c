//! Bad input gets one clear line, leaves no process or file, and harms no VM.

use std::fs;
use std::io::Write;
use std::path::Path;

use ramet_protocol::api::VmState;
use ramet_protocol::vmm::{Saved, State, Status};
use ramet_tests::{Home, Job, Socket, Vmm, guest_file, host, shared, text, wait_until};
use serde_json::{Value, json};

/// Makes files that are not kernels, and returns their paths with that of a missing one.
fn wrong_kernels(directory: &Path) -> Vec<String> {
    let start_of = |name| fs::read(guest_file(name)).unwrap()[..100_000].to_vec();
    let contents = [
        ("empty", Vec::new()),
        ("text", b"not a kernel\n".repeat(1000)),
        ("cut-vmlinux", start_of("vmlinux")),
        ("cut-bzImage", start_of("bzImage")),
        ("program", fs::read("/bin/sh").unwrap()),
    ];
    fs::create_dir(directory.join("directory")).unwrap();
    contents.iter().for_each(|(name, bytes)| fs::write(directory.join(name), bytes).unwrap());
    let names = contents.iter().map(|(name, _)| *name).chain(["directory", "missing"]);
    names.map(|name| text(&directory.join(name)).to_owned()).collect()
}

#[test]
fn a_create_with_a_wrong_kernel_or_an_impossible_size_leaves_nothing() {
    let home = Home::fresh();
    let scratch = host::scratch();
    home.status();
    let create = |options: &[&str]| home.ramet(&[&["vm", "create"], options].concat());
    for kernel in wrong_kernels(scratch.path()) {
        create(&["--kernel", &kernel, "--disk", "64M"]).fails(1, "kernel");
    }
    for (option, value, cause) in [
        ("--cpus", "0", "1 to 32"),
        ("--cpus", "33", "1 to 32"),
        ("--memory", "1M", "memory"),
        ("--memory", "9000G", "memory"),
        ("--disk", "1M", "disk"),
        ("--disk", "9000G", "disk"),
        ("--name", "Not_A_Label", "DNS label"),
        ("--snapshot", "nothing", "nothing"),
    ] {
        create(&[option, value]).fails(1, cause);
    }
    create(&["--memory", "lots"]).fails(2, "lots");
    assert!(home.list().is_empty());
    assert_eq!((home.stored_files(), host::vmms_under(home.path())), Default::default());
}

#[test]
fn every_verb_names_an_unknown_vm() {
    shared().status();
    for verb in ["fork", "snapshot", "suspend", "start", "stop", "kill", "delete", "inspect", "logs"] {
        shared().ramet(&["vm", verb, "nobody"]).fails(1, "nobody");
    }
    shared().ramet(&["vm", "exec", "nobody", "true"]).fails(125, "nobody");
    shared().ramet(&["vm", "cp", "nobody:/etc/passwd", "/dev/null"]).fails(1, "nobody");
    shared().ramet(&["snapshot", "delete", "nothing"]).fails(1, "nothing");
}

#[test]
fn a_verb_in_the_wrong_state_names_the_state_and_changes_nothing() {
    let vm = shared().vm();
    let count = vm.start_counter();
    vm.attempt("fork", &["--count", "0"]).fails(1, "1 to 256");
    vm.attempt("fork", &["--count", "257"]).fails(1, "1 to 256");
    vm.attempt("rollback", &["nothing"]).fails(1, "nothing");
    assert_eq!(vm.count(), count.plus(1));
    vm.go_through(&["kill"]);
    vm.attempt("suspend", &[]).fails(1, "stopped");
    vm.attempt("exec", &["true"]).fails(125, "stopped");
    assert_eq!(vm.inspect().state, VmState::Stopped);
}

#[test]
fn malformed_json_to_the_daemon_is_refused_and_harms_no_vm() {
    let vm = shared().vm();
    let api = Socket(shared().path().join("ramet.sock"));
    for route in ["/v1/vms".to_owned(), format!("/v1/vms/{}/suspend", vm.id())] {
        for (body, cause) in [("{", "JSON"), ("7", "JSON"), (r#"{"colour": 1}"#, "colour")] {
            api.refuses(&route, body, 400, cause);
        }
    }
    vm.sh("true");
}

/// Runs `check` while a snapshot is cut or foreign, in each of several ways.
fn with_each_damage(snapshot: &Path, check: impl Fn()) {
    let halve = |file: &fs::File| file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    let foreign = |mut file: &fs::File| file.write_all(&b"QFI\xfb".repeat(64)).unwrap();
    host::with_damaged(&host::largest_file(snapshot), halve, &check);
    host::with_damaged(&snapshot.join("manifest"), halve, &check);
    host::with_damaged(&snapshot.join("manifest"), foreign, &check);
}

#[test]
fn a_cut_or_foreign_snapshot_makes_no_vm_and_a_rollback_to_it_harms_none() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    let count = vm.start_counter();
    let snapshot = vm.snapshot();
    let pid = vm.inspect().pid.unwrap();
    with_each_damage(&home.snapshot_folder(&snapshot), || {
        home.ramet(&["vm", "create", "--snapshot", &snapshot]).fails(1, &snapshot);
        vm.attempt("rollback", &[&snapshot]).fails(1, &snapshot);
        assert_eq!(host::vmms_under(home.path()), [pid].into());
        assert_eq!(fs::read_dir(home.path().join("vms")).unwrap().count(), 1);
    });
    assert_eq!((home.list().len(), vm.count()), (1, count.plus(1)));
}

#[test]
fn a_vmm_refuses_a_bad_boot_and_can_still_boot() {
    let scratch = host::scratch();
    let vmm = Vmm::start(scratch.path(), "vm");
    let files = host::tree(&vmm.dir);
    let boot = |field: &str, value: Value, cause: &str| {
        let mut machine = Vmm::machine("true");
        machine[field] = value;
        vmm.socket.refuses("/boot", machine, 400, cause);
    };
    wrong_kernels(scratch.path()).iter().for_each(|kernel| boot("kernel", json!(kernel), "kernel"));
    boot("kernel", Value::Null, "needs a kernel");
    boot("initrd", json!(scratch.path().join("missing")), "missing");
    boot("disk", json!(scratch.path().join("missing")), "missing");
    boot("cpus", json!(33), "1 to 32");
    boot("memory", json!("1M"), "memory");
    boot("diskSize", json!("1M"), "at least");
    boot("args", json!("x".repeat(2000)), "at most");
    boot("vcpus", json!(2), "vcpus");
    vmm.socket.refuses("/boot", "{\"kernel\": ", 400, "JSON");
    vmm.socket.refuses("/reboot", "", 404, "/reboot");
    for route in ["/pause", "/resume", "/suspend", "/sync"] {
        vmm.socket.refuses(route, "", 409, "no VM");
    }

    let Status { state, pid, .. } = vmm.socket.status();
    assert_eq!((state, host::tree(&vmm.dir)), (State::Empty, files));
    wait_until("no runner is left", || host::children(pid).is_empty());
    vmm.boot_counter();
}

#[test]
fn a_vmm_refuses_a_bad_snapshot_or_restore_and_its_vm_runs_on() {
    let scratch = host::scratch();
    let running = Vmm::start(scratch.path(), "running");
    let empty = Vmm::start(scratch.path(), "empty");
    let snapshot = scratch.path().join("saved");
    let files = host::tree(&empty.dir);
    running.boot_counter();
    running.socket.post::<Saved>("/snapshot", &json!({ "path": snapshot }));

    let restore = json!({ "snapshot": snapshot });
    running.socket.refuses("/snapshot", json!({ "path": snapshot }), 400, "exists");
    running.socket.refuses("/snapshot", json!({ "path": scratch.path().join("no/such") }), 400, "no/such");
    running.socket.refuses("/snapshot", "{}", 400, "path");
    running.socket.refuses("/fork", json!({ "children": [] }), 400, "1 to 256");
    running.socket.refuses("/boot", Vmm::machine("true"), 409, "already");
    running.socket.refuses("/restore", &restore, 409, "already");
    running.check_counting();

    empty.socket.refuses("/restore", json!({ "snapshot": scratch.path() }), 400, text(scratch.path()));
    with_each_damage(&snapshot, || empty.socket.refuses("/restore", &restore, 400, "saved"));
    assert_eq!(host::tree(&empty.dir), files);
    empty.socket.post::<Status>("/restore", &restore);
    empty.check_counting();
}

#[test]
fn a_vmm_with_a_bad_config_or_flag_exits_and_leaves_nothing() {
    let scratch = host::scratch();
    let config = scratch.path().join("vm.json");
    let run = || Job::run(Vmm::command().env("TMPDIR", scratch.path()).arg("--config").arg(&config));
    run().fails(1, "vm.json");
    for (content, cause) in
        [("{", "JSON"), (r#"{"kernel": "vm.json"}"#, "kernel"), (r#"{"cpus": 0}"#, "vCPUs")]
    {
        fs::write(&config, content).unwrap();
        run().fails(1, cause);
    }
    Job::run(Vmm::command().arg("--sock")).fails(2, "--sock");
    assert_eq!(host::tree(scratch.path()), [config]);
}
