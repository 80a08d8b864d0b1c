//! How long a VM is kept: the persistence modes, and eviction.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ramet_tests::{Home, MIB, SmallDisk, host, id_of, shared, wait_until};
use serde_json::{Value, json};

const GONE: &str = "VM_NOT_FOUND";

fn sticky(priority: u8) -> Value {
    json!({"type": "sticky", "priority": priority})
}

#[test]
fn a_vm_is_sticky_unless_it_says_and_then_outlasts_idling_and_stopping() {
    let home = shared();
    let vm = shared().vm();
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
    home.restart_an_hour_later(&format!("storageBudget = {bytes}"));
}

#[test]
#[ignore = "slow"]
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
        let route = format!("/v1/vms/{persistent}/snapshot");
        id_of(&home.call("POST", &route, json!({ "persistence": persistence })))
    };
    // This one frees nothing while the other stays.
    let kept_snapshot = snapshot(json!({"type": "persistent"}));
    let shared_snapshot = snapshot(sticky(0));
    home.sh(&persistent, "dd if=/dev/urandom of=/dev/shm/own bs=1M count=2 status=none");
    let sticky_snapshot = snapshot(sticky(7));
    home.apply(&persistent, "kill");
    let running = home.make_small(json!({"persistence": sticky(0)}));
    home.ramet(&["snapshot", "delete", "base"]).ok();

    // No eviction could meet this.
    restart_with_budget(&home, MIB);
    let log = || std::fs::read_to_string(home.path().join("daemon.log")).unwrap();
    wait_until("the daemon has looked", || log().contains("nothing more can be evicted"));
    assert_eq!(home.list().len(), 6);

    restart_with_budget(&home, home.status().data_bytes - MIB);
    home.wait_for_state(&low, "EVICTED");
    // This one's own data was enough, so the next look finds nothing to do.
    home.call("PATCH", &format!("/v1/vms/{persistent}"), json!({"labels": {"a": "b"}}));
    assert_eq!([&high, &used_again, &old].map(|vm| home.state(vm)), ["suspended"; 3]);

    let own_bytes = |folder: PathBuf| -> u64 {
        let files = host::tree(&folder).into_iter().map(|file| file.metadata().unwrap());
        files.filter(|file| file.nlink() == 1).map(|file| file.blocks() * 512).sum()
    };
    let vms: u64 =
        [&old, &used_again, &high].iter().map(|vm| own_bytes(home.path().join("vms").join(vm))).sum();
    let freeable = vms + own_bytes(home.snapshot_folder(&sticky_snapshot));
    restart_with_budget(&home, home.status().data_bytes - freeable + MIB);
    home.wait_for_state(&high, "EVICTED");
    let evicted = [&low, &old, &used_again, &sticky_snapshot, &high].map(|id| {
        wait_until("it is announced", || home.count_events(id, "evicted") == 1);
        home.events(id).pop().unwrap()["id"].as_u64().unwrap()
    });
    assert!(evicted.is_sorted(), "{evicted:?}");
    assert_eq!([home.state(&persistent), home.state(&running)], ["stopped", "running"]);
    for snapshot in [&kept_snapshot, &shared_snapshot] {
        home.ramet(&["snapshot", "verify", snapshot]).ok();
    }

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
#[ignore = "slow"]
fn with_no_budget_a_disk_that_is_nearly_full_evicts_caches_and_nothing_of_a_users() {
    let disk = SmallDisk::new("400m");
    let home = &disk.home;
    let vm = home.make(json!({"memory": "128M", "disk": "64M", "image": "default", "setup": ["true"]}));
    let snapshot = id_of(&home.apply(&vm, "snapshot"));
    home.apply(&vm, "suspend");
    let snapshots = || home.path().join("snapshots").read_dir().unwrap().count();
    assert!(snapshots() > 1);

    disk.fill(20 * MIB);
    wait_until("the cached layers are gone", || snapshots() == 1);
    home.refuses("POST", "/v1/vms", json!({ "snapshotId": snapshot }), "NO_SPACE");
    home.ramet(&["shutdown"]).ok();
    assert_eq!(home.state(&vm), "suspended");
    home.ramet(&["snapshot", "verify", &snapshot]).ok();
}
