//! What is done before anybody asks: cached boots, spare processes, standbys, and copies for the next fork.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ramet_protocol::api::Snapshot;
use ramet_protocol::net::HOST_NAME;
use ramet_protocol::vmm::{COPIED_AHEAD_BYTES, Forked};
use ramet_tests::web::serve_on_host;
use ramet_tests::{Home, MIB, Vm, Vmm, host, shared, wait_until};
use serde_json::json;

fn has_booted_by_itself(vm: &Vm) -> bool {
    vm.socket().status().counters.contains_key("boots")
}

/// Waits until there is one. Returns its launcher.
fn standby(home: &Home) -> u32 {
    let has_vcpu = |pid: u32| {
        let files = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files
            .filter_map(|file| std::fs::read_link(file.path()).ok())
            .any(|to| to.ends_with("anon_inode:kvm-vcpu:0"))
    };
    let is_asleep = |pid| host::process_field(pid, "State").is_some_and(|state| state.starts_with('S'));
    let find = || {
        let waiting = host::vmms_under(&home.path().join("scratch"));
        waiting
            .into_iter()
            .find(|pid| host::children(*pid).into_iter().any(|pid| has_vcpu(pid) && is_asleep(pid)))
    };
    // The daemon has it a moment after its runner has gone to sleep.
    let stays = || {
        sleep(Duration::from_secs(2));
        find().is_some()
    };
    wait_until("there is a standby", || find().is_some() && stays());
    find().unwrap()
}

fn uptime(vm: &Vm) -> f64 {
    vm.sh("cut -d' ' -f1 /proc/uptime").parse().unwrap()
}

#[test]
fn a_standby_becomes_the_next_vm_of_its_snapshot_with_that_vms_policy_and_no_time_gone() {
    const WAIT: Duration = Duration::from_secs(20);
    let home = Home::configured("startAhead = true");
    let port = serve_on_host("host");
    let source = home.boot(&["--no-cache", "--cpus", "2", "--allow", &format!("{HOST_NAME}:{port}")]);
    source.note("saved");
    let snapshot = source.snapshot();
    let saved_by = uptime(&source);
    let first = home.create(&["--snapshot", &snapshot]);

    let pid = standby(&home);
    let began = Instant::now();
    sleep(WAIT);
    let waited = began.elapsed();
    let second = home.create(&["--snapshot", &snapshot, "--deny", &format!(":{port}")]);
    assert!(uptime(&second) < saved_by + (began.elapsed() - waited).as_secs_f64() + 1.0);
    assert_eq!(second.inspect().pid, Some(pid));
    assert_eq!((second.notes(), second.sh("hostname")), (["saved"; 2].map(String::from), second.id().into()));
    second.check_clock();
    assert_eq!([&first, &second].map(|vm| vm.fetch_from_host(port).is_some()), [true, false]);

    // A rollback takes one too, and one that has died is passed over.
    let pid = standby(&home);
    first.attempt("rollback", &[&snapshot]).ok();
    assert_eq!(first.inspect().pid, Some(pid));
    host::kill(standby(&home));
    assert_eq!(home.create(&["--snapshot", &snapshot]).notes(), ["saved"; 2]);

    let pid = standby(&home);
    home.ramet(&["snapshot", "delete", &snapshot]).ok();
    assert!(!host::is_alive(pid));
    second.note("second");
    second.go_through(&["suspend", "start", "stop", "start"]);
    assert_eq!(second.notes(), ["", "saved second"]);
}

#[test]
fn a_create_resumes_a_cached_boot_that_has_nothing_of_another_vm() {
    let home = Home::configured("startAhead = true");
    let first = home.boot(&["--env", "WORD=first"]);
    first.note("first");
    let cached = || home.json::<Vec<Snapshot>>(&["snapshot", "list", "--layers"]);
    standby(&home);
    wait_until("only the boot is cached", || cached().len() == 1);
    let second = home.boot(&[]);
    let third = home.boot(&[]);
    let afresh = home.boot(&["--no-cache"]);
    assert_eq!([&first, &second, &third, &afresh].map(has_booted_by_itself), [true, false, false, true]);
    assert_eq!(home.ramet(&["--json", "vm", "commands", second.id()]).ok(), "[]");
    assert_eq!(second.inspect().snapshot_id, None);

    let mut seen = HashSet::new();
    for vm in [&first, &second, &third] {
        let unique = vm.sh("cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | xxd -p");
        assert!(unique.lines().all(|line| seen.insert(line.to_owned())), "two VMs have {unique}");
        assert_eq!(vm.sh("hostname"), vm.id());
        assert!(vm.sh("ramet-guest status --json").contains("booted"));
        vm.check_clock();
    }
    assert_eq!(second.sh("echo \"[$WORD]\""), "[]");
    second.note("second");
    assert_eq!(second.notes(), ["second"; 2]);

    // Neither a create nor a VM depends on the cache.
    home.ramet(&["shutdown"]).ok();
    std::fs::write(home.snapshot_folder(cached()[0].id.as_str()).join("manifest"), "damaged").unwrap();
    assert!(has_booted_by_itself(&home.boot(&[])));
    wait_until("it is discarded", || cached().is_empty());
    second.go_through(&["start", "stop", "start"]);
    assert_eq!(second.notes(), ["", "second"]);
}

#[test]
fn a_start_takes_a_spare_process_outlives_a_dead_one_and_leaves_none_behind_the_daemon() {
    let home = Home::fresh();
    let vm = home.boot(&[]);
    vm.go_through(&["suspend"]);
    let spares = || -> Vec<u32> {
        let waiting = || host::children(home.daemon_pid()).into_iter().filter(|pid| host::is_alive(*pid));
        wait_until("two are ready", || waiting().count() == 2);
        waiting().collect()
    };
    let ready = spares();
    vm.go_through(&["start"]);
    assert!(ready.contains(&vm.inspect().pid.unwrap()));

    vm.go_through(&["suspend"]);
    spares().into_iter().for_each(host::kill);
    vm.go_through(&["start", "suspend"]);

    let ready = spares();
    host::kill(home.daemon_pid());
    wait_until("they have ended", || ready.iter().all(|pid| !host::is_alive(*pid)));
}

#[test]
fn a_vm_that_has_forked_copies_its_changes_while_it_is_quiet_and_the_next_fork_has_them_all() {
    let parent = shared().vm();
    let scratch = host::scratch();
    parent.sh("ramet-guest load fill 24M");
    let first = parent.fork();
    let old = first.sh("ramet-guest load sum 24M");
    let socket = parent.socket();
    parent.sh("ramet-guest load dirty 24M");
    wait_until("it has copied ahead", || socket.status().counters[COPIED_AHEAD_BYTES] >= 24 * MIB);

    let child = Vmm::planned(scratch.path(), "child");
    let forked: Forked = socket.post("/fork", &json!({ "children": [child.as_child()] }));
    let copied = forked.seal.copied_before_pause_bytes + forked.seal.copied_in_pause_bytes;
    assert!(copied < 8 * MIB, "{forked:?}");

    // These pages have a copy that is out of date.
    parent.sh("ramet-guest load dirty 24M");
    wait_until("it has copied ahead", || socket.status().counters[COPIED_AHEAD_BYTES] >= 24 * MIB);
    let new = parent.sh("ramet-guest load scatter 1M && ramet-guest load sum 24M");
    assert_eq!(parent.fork().sh("ramet-guest load sum 24M"), new);
    assert_eq!(first.sh("ramet-guest load sum 24M"), old);
}
