//! Guests that fill their host's memory, or want more than it has.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ramet_tests::{Home, MIB, id_of};
use serde_json::json;

use super::own_host::on_own_host;

/// What a guest's kernel and agent need beside its load.
const OVERHEAD_MIB: u64 = 80;

fn number_in(file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap()
}

/// What the host could not reclaim at once, in MiB.
fn held_mib() -> u64 {
    let kinds = ["AnonPages:", "Shmem:", "Dirty:", "Writeback:", "PageTables:", "SUnreclaim:"];
    kinds.iter().map(|kind| number_in("/proc/meminfo", kind)).sum::<u64>() >> 10
}

/// How much more the host holds, at the most, while `work` runs.
fn extra_mib(work: impl FnOnce()) -> u64 {
    let before = held_mib();
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let peak = scope.spawn(|| {
            let mut peak = 0;
            while !is_done.load(Relaxed) {
                peak = held_mib().max(peak);
                thread::sleep(Duration::from_millis(20));
            }
            peak
        });
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Relaxed);
        worked.unwrap();
        peak.join().unwrap().saturating_sub(before)
    })
}

/// From one snapshot, as most VMs are, and each with room for a load of this size.
fn guests(home: &Home, count: u64, load_mib: u64) -> Vec<String> {
    let memory = (load_mib + load_mib / 16 + OVERHEAD_MIB) * MIB;
    let first = home.make(json!({"memory": memory, "disk": "64M"}));
    let snapshot = id_of(&home.apply(&first, "snapshot"));
    home.delete(&first);
    (0..count).map(|_| home.make(json!({ "snapshotId": snapshot }))).collect()
}

fn fill_and_sum(home: &Home, vm: &str, load_mib: u64) -> String {
    // No two guests hold the same, and each changes some of it after the host may have taken it away.
    let changed = 4096 * (1 + vm.bytes().map(u64::from).sum::<u64>());
    home.sh(vm, &format!("ramet-guest load fill {load_mib}M; ramet-guest load scatter {changed}"));
    sum(home, vm, load_mib)
}

fn sum(home: &Home, vm: &str, load_mib: u64) -> String {
    home.sh(vm, &format!("ramet-guest load sum {load_mib}M"))
}

fn restart_and_check(home: &Home, vms: &[String], sums: &[String], load_mib: u64) {
    home.ramet(&["shutdown"]).ok();
    let after: Vec<_> = vms.iter().map(|vm| sum(home, vm, load_mib)).collect();
    assert_eq!(after, sums);
    assert_eq!(number_in("/proc/vmstat", "oom_kill"), 0);
    assert!(vms.iter().all(|vm| home.count_events(vm, "crashed") == 0));
}

/// They all grow at once, and each keeps the command that its client waits for.
fn outgrow_the_host(count: u64, percent: u64) {
    let home = Home::fresh().without_seal_checks();
    let load_mib = (number_in("/proc/meminfo", "MemTotal:") >> 10) * percent / 100 / count;
    let vms = guests(&home, count, load_mib);
    // With no command under way, one could pass for idle between two steps.
    vms.iter().for_each(|vm| {
        drop(home.call("PATCH", &format!("/v1/vms/{vm}"), json!({"idleTimeoutSeconds": null})))
    });
    let sums: Vec<_> = thread::scope(|scope| {
        let loads: Vec<_> = vms.iter().map(|vm| scope.spawn(|| fill_and_sum(&home, vm, load_mib))).collect();
        loads.into_iter().map(|load| load.join().unwrap()).collect()
    });
    restart_and_check(&home, &vms, &sums, load_mib);
}

fn save_after_changing(load_mib: u64) {
    let home = Home::fresh().without_seal_checks();
    let vm = guests(&home, 1, load_mib).remove(0);
    let mut expected = fill_and_sum(&home, &vm, load_mib);
    for verb in ["suspend", "snapshot"] {
        let extra = extra_mib(|| drop(home.apply(&vm, verb)));
        eprintln!("a {verb} after a change of {load_mib} MiB took {extra} MiB more");
        assert!(extra < 64);
        assert_eq!(sum(&home, &vm, load_mib), expected);
        home.sh(&vm, &format!("ramet-guest load dirty {load_mib}M"));
        expected = sum(&home, &vm, load_mib);
    }
}

#[test]
fn a_save_takes_little_memory() {
    on_own_host("512M", || save_after_changing(128));
}

#[test]
#[ignore = "slow"]
fn guests_that_outgrow_a_small_host_are_not_killed() {
    on_own_host("512M", || outgrow_the_host(3, 120));
}

#[test]
#[ignore = "slow"]
fn a_save_of_a_changed_gibibyte_takes_under_64_mib() {
    on_own_host("3G", || save_after_changing(1024));
}

#[test]
#[ignore = "slow"]
fn guests_that_want_three_times_the_hosts_memory_are_not_killed() {
    on_own_host("1G", || outgrow_the_host(8, 300));
}

#[test]
#[ignore = "slow"]
fn guests_that_hold_85_percent_of_the_hosts_memory_all_come_back_from_a_shutdown() {
    on_own_host("2G", || {
        // With the usual reserve, some would be paged out before the shutdown.
        let home = Home::configured("memoryReserve = \"64M\"").without_seal_checks();
        let total_mib = number_in("/proc/meminfo", "MemTotal:") >> 10;
        // Each holds at least this much beside its load.
        let own_mib = 12;
        let load_mib = total_mib * 85 / 100 / 8 - own_mib;
        let vms = guests(&home, 8, load_mib);
        let sums: Vec<_> = vms.iter().map(|vm| fill_and_sum(&home, vm, load_mib)).collect();
        let held_mib =
            (number_in("/proc/meminfo", "AnonPages:") + number_in("/proc/meminfo", "Shmem:")) >> 10;
        eprintln!("the guests hold {held_mib} of {total_mib} MiB");
        assert!(held_mib * 100 >= total_mib * 85);
        restart_and_check(&home, &vms, &sums, load_mib);
    });
}
