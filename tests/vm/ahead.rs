//! What is done before anybody asks: cached boots, spare processes, and copies for the next fork.

use std::collections::HashSet;

use ramet_protocol::api::Snapshot;
use ramet_protocol::vmm::{COPIED_AHEAD_BYTES, Forked};
use ramet_tests::{Home, MIB, Vm, Vmm, host, shared, wait_until};
use serde_json::json;

fn has_booted_by_itself(vm: &Vm) -> bool {
    vm.socket().status().counters.contains_key("boots")
}

#[test]
fn a_create_resumes_a_cached_boot_that_has_nothing_of_another_vm() {
    let home = Home::configured("cacheBoots = true");
    let first = home.boot(&["--env", "WORD=first"]);
    first.note("first");
    wait_until("the boot is cached", || {
        let cached: Vec<Snapshot> = home.json(&["snapshot", "list", "--layers"]);
        cached.len() == 1 && host::vmms_under(home.path()).len() == 1
    });
    let (second, third, afresh) = (home.boot(&[]), home.boot(&[]), home.boot(&["--no-cache"]));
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
    let cached = || home.json::<Vec<Snapshot>>(&["snapshot", "list", "--layers"]);
    std::fs::write(home.snapshot_folder(cached()[0].id.as_str()).join("manifest"), "damaged").unwrap();
    assert!(has_booted_by_itself(&home.boot(&[])));
    wait_until("it is discarded", || cached().is_empty());
    second.go_through(&["suspend", "start", "stop", "start"]);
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
    let (parent, scratch) = (shared().vm(), host::scratch());
    parent.sh("ramet-guest load fill 24M");
    let first = parent.fork();
    let (old, socket) = (first.sh("ramet-guest load sum 24M"), parent.socket());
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
