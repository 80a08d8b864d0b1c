//! Keeping the running VMs within the host's memory. Each VM has 64 MiB.

use std::time::Duration;

use ramet_protocol::api::VmState::{Running, Suspended};
use ramet_protocol::api::{Code, EventKind};
use ramet_protocol::size::MIB;
use serde_json::json;
use tokio::time::sleep;

use crate::host::{Host, assert_refused, wait};

const SHORT: &str = "the host was short of memory";

/// It has 64 MiB above its reserve.
async fn small_host() -> Host {
    let host = Host::start("memoryReserve = '64M'").await;
    host.simulator.set_host_memory(128 * MIB, 0);
    host
}

#[tokio::test(start_paused = true)]
async fn the_vm_that_has_been_idle_longest_gives_way_and_comes_back_when_there_is_room() {
    let host = Host::start("memoryBudget = '128M'").await;
    for name in ["recent", "idlest"] {
        host.create(name, json!({"idleTimeoutSeconds": 3600})).await.remember(name);
    }
    wait(25).await;
    host.exec("recent", "true").await.unwrap();
    wait(5).await;
    host.create("new", json!({})).await;
    wait(10).await;
    assert_eq!(["recent", "idlest", "new"].map(|vm| host.state(vm)), [Running, Suspended, Running]);
    assert_eq!(host.exit_message("idlest"), SHORT);

    host.engine.delete_vm("new", false).await.unwrap();
    wait(2).await;
    assert_eq!(host.process("idlest").remembered(), "idlest");
}

#[tokio::test(start_paused = true)]
async fn a_start_is_refused_if_each_vm_is_busy_or_must_stay_awake() {
    let host = Host::start("memoryBudget = '192M'").await;
    host.create("busy", json!({"idleTimeoutSeconds": 3600})).await.set_cpu_percent(100);
    host.create("asks", json!({"idleTimeoutSeconds": 3600})).await.keep_awake(true);
    host.create("never", json!({"idleTimeoutSeconds": null})).await;
    wait(30).await;
    assert_refused(host.try_create("new", json!({})).await, Code::NoMemory, "no VM is idle");
    assert_eq!(host.names(), ["busy", "asks", "never"]);
    assert_eq!(host.simulator.processes().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_fork_that_could_never_fit_suspends_nothing_and_makes_nothing() {
    let host = Host::start("memoryBudget = '192M'").await;
    host.create("parent", json!({})).await;
    host.create("idle", json!({"idleTimeoutSeconds": 3600})).await;
    wait(30).await;
    assert_refused(host.fork("parent", 4).await, Code::NoMemory, "ask for less");
    assert_eq!((host.names().len(), host.state("idle")), (2, Running));
}

#[tokio::test(start_paused = true)]
async fn starts_at_once_never_pass_the_memory_budget() {
    let host = Host::start("memoryBudget = '128M'").await;
    let creates = ["a", "b", "c", "d", "e"].map(|name| host.try_create(name, json!({})));
    let created = futures_util::future::join_all(creates).await.into_iter().flatten().count();
    assert_eq!((created, host.simulator.processes().len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_start_pages_a_vm_out_before_it_suspends_any() {
    let host = small_host().await;
    let large = host.create("large", json!({"idleTimeoutSeconds": 3600})).await;
    large.set_resident_bytes(50 * MIB);
    wait(30).await;
    assert_eq!(large.count("/page-out"), 0);
    host.create("new", json!({})).await;
    assert_eq!((large.count("/page-out"), large.has_ended()), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_start_is_refused_while_other_programs_hold_the_memory() {
    let host = small_host().await;
    host.simulator.set_host_memory(128 * MIB, 49 * MIB);
    assert_refused(host.try_create("a", json!({})).await, Code::NoMemory, "79 MiB of memory available");
    host.simulator.set_host_memory(128 * MIB, 48 * MIB);
    host.create("a", json!({})).await;
}

#[tokio::test(start_paused = true)]
async fn under_pressure_only_the_largest_vm_is_paged_out_and_it_goes_on_running() {
    let host = small_host().await;
    let small = host.create("small", json!({"idleTimeoutSeconds": 3600})).await;
    let large = host.create("large", json!({"idleTimeoutSeconds": 3600})).await;
    small.set_resident_bytes(30 * MIB);
    large.set_resident_bytes(40 * MIB);
    wait(5).await;
    assert_eq!([&small, &large].map(|process| process.count("/page-out")), [0, 1]);
    assert!(!small.has_ended() && !large.has_ended() && !large.status().frozen);
}

#[tokio::test(start_paused = true)]
async fn an_idle_vm_is_suspended_if_none_is_worth_paging_out() {
    let host = small_host().await;
    host.create("never", json!({})).await.set_resident_bytes(10 * MIB);
    let spec = json!({"idleTimeoutSeconds": 3600, "persistence": {"type": "ephemeral"}});
    host.create("idle", spec).await.set_resident_bytes(10 * MIB);
    host.simulator.set_host_memory(128 * MIB, 50 * MIB);
    wait(5).await;
    assert_eq!(["never", "idle"].map(|vm| host.state(vm)), [Running, Suspended]);
    assert_eq!(host.exit_message("idle"), SHORT);
}

#[tokio::test(start_paused = true)]
async fn past_half_of_the_reserve_a_growing_vm_is_frozen_until_the_largest_is_suspended() {
    let host = small_host().await;
    let large = host.create("large", json!({})).await;
    let growing = host.create("growing", json!({})).await;
    large.fail("/page-out");
    growing.fail("/page-out");
    large.set_resident_bytes(50 * MIB);
    let mut frozen = Vec::new();
    for mebibytes in [20, 30, 47, 49] {
        growing.set_resident_bytes(mebibytes * MIB);
        sleep(Duration::from_millis(400)).await;
        frozen.push(growing.status().frozen);
    }
    assert_eq!((frozen, large.count("/freeze")), (vec![false, false, false, true], 0));

    wait(5).await;
    assert_eq!(host.events("large", EventKind::Suspended), [Some(SHORT.into())]);
    assert!(!growing.has_ended() && !growing.status().frozen);
}
