//! How long a VM is kept: the persistence modes, and eviction.

use ramet_tests::{Home, MIB, SmallDisk, host, id_of, shared, wait_until};
use serde_json::{Value, json};

const GONE: &str = "VM_NOT_FOUND";

fn sticky(priority: u8) -> Value {
    json!({"type": "sticky", "priority": priority})
}

#[test]
fn a_vm_is_sticky_unless_it_says_and_then_outlasts_idling_and_stopping() {
    let (home, vm) = (shared(), shared().vm());
    assert_eq!(home.get(&format!("/v1/vms/{}", vm.id()))["persistence"], sticky(5));
    vm.set(&["--idle-timeout", "1"]);
    home.wait_for_state(vm.id(), "suspended");
    vm.go_through(&["kill"]);
    assert_eq!(home.state(vm.id()), "stopped");
}

#[test]
fn an_ephemeral_vm_is_deleted_when_it_idles_or_a_user_suspends_it_but_not_by_a_shutdown() {
    let home = Home::fresh();
    let asked = home.boot(&["--persistence", "ephemeral"]);
    let count = asked.start_counter();
    let [idle, until_stop] = asked.forks();
    let on_stop = json!({"persistence": {"type": "ephemeral", "deleteEvent": "OnStop"}});
    home.call("PATCH", &format!("/v1/vms/{}", until_stop.id()), on_stop);
    home.ramet(&["shutdown"]).ok();
    assert_eq!([&asked, &idle, &until_stop].map(|vm| vm.count()), [count.plus(1); 3]);

    assert_eq!(home.apply(asked.id(), "suspend")["deleted"], true);
    assert_eq!(home.apply(until_stop.id(), "suspend")["deleted"], false);
    assert_eq!([home.state(asked.id()), home.state(until_stop.id())], [GONE, "suspended"]);
    until_stop.go_through(&["stop"]);
    assert_eq!(home.state(until_stop.id()), GONE);
    idle.set(&["--idle-timeout", "1"]);
    home.wait_for_state(idle.id(), GONE);
    wait_until("its files are gone", || home.stored_files().is_empty());
    home.assert_no_orphans();
    assert_eq!(home.events_of(idle.id()).last().unwrap(), "deleted");
}

/// The daemon looks at its budget when it starts.
fn restart_with_budget(home: &Home, bytes: u64) {
    home.configure(&format!("storageBudget = \"{}K\"", bytes >> 10));
    host::kill(home.daemon_pid());
    home.status();
}

#[test]
fn eviction_takes_the_lowest_priority_and_then_the_oldest_and_no_more_than_it_must() {
    let home = Home::fresh().without_seal_checks();
    let at_rest = |persistence: Value| {
        let vm = home.make_small(json!({ "persistence": persistence }));
        home.sh(&vm, "dd if=/dev/urandom of=/root/own bs=1M count=2 conv=fsync status=none");
        home.apply(&vm, "suspend");
        vm
    };
    let persistent = at_rest(json!({"type": "persistent"}));
    let [high, used_again, old, low] = [9, 5, 5, 1].map(|priority| at_rest(sticky(priority)));
    home.sh(&used_again, "true");
    home.apply(&used_again, "suspend");
    let snapshot = |persistence| {
        id_of(&home.call(
            "POST",
            &format!("/v1/vms/{persistent}/snapshot"),
            json!({ "persistence": persistence }),
        ))
    };
    let (kept_snapshot, sticky_snapshot) = (snapshot(json!({"type": "persistent"})), snapshot(sticky(7)));
    let running = home.make_small(json!({"persistence": sticky(0)}));
    home.ramet(&["snapshot", "delete", "base"]).ok();

    restart_with_budget(&home, home.status().data_bytes - MIB);
    home.wait_for_state(&low, "EVICTED");
    // This one's own data was enough, so the next look finds nothing to do.
    home.apply(&persistent, "start");
    home.apply(&persistent, "kill");
    assert_eq!([&high, &used_again, &old].map(|vm| home.state(vm)), ["suspended"; 3]);

    restart_with_budget(&home, MIB);
    home.wait_for_state(&high, "EVICTED");
    let evicted = [&low, &old, &used_again, &sticky_snapshot, &high].map(|id| {
        wait_until("it is announced", || home.count_events(id, "evicted") == 1);
        home.events(id).pop().unwrap()["id"].as_u64().unwrap()
    });
    assert!(evicted.is_sorted(), "{evicted:?}");
    assert_eq!([home.state(&persistent), home.state(&running)], ["stopped", "running"]);
    home.ramet(&["snapshot", "verify", &kept_snapshot]).ok();

    // The record outlasts the daemon, and is shown to whoever asks.
    restart_with_budget(&home, 1 << 40);
    let (status, failure) = home.api("GET", &format!("/v1/vms/{old}"), Value::Null);
    assert!(status == 410 && failure["message"].to_string().contains("storage budget"), "{status} {failure}");
    home.ramet(&["vm", "exec", &old, "true"]).fails(125, "evicted");
    home.ramet(&["vm", "start", &high]).fails(1, "evicted");
    home.ramet(&["vm", "create", "--snapshot", &sticky_snapshot]).fails(1, "evicted");
    let folders = home.path().join("vms").read_dir().unwrap().count();
    assert_eq!((home.list().len(), folders), (2, 2));
}

#[test]
fn by_default_a_disk_over_nine_tenths_full_evicts_what_was_used_longest_ago() {
    let disk = SmallDisk::new("300m");
    let home = &disk.home;
    let [template, unused] = [(); 2].map(|()| {
        let vm = home.boot(&[]);
        vm.go_through(&["suspend"]);
        vm
    });
    drop(template.fork());

    disk.fill(28 * MIB);
    // Any change makes the daemon look.
    template.set(&["--label", "kind=template"]);
    home.wait_for_state(unused.id(), "EVICTED");
    assert_eq!(home.state(template.id()), "suspended");
}
