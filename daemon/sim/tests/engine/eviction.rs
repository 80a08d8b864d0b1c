//! Keeping within the storage limit. The database takes about 5 MiB of it.

use ramet_protocol::api::Code;
use ramet_protocol::size::MIB;
use serde_json::{Value, json};

use crate::host::{Host, assert_refused, skip, wait};

/// With room for two of the VMs below.
const LIMIT: &str = "storageBudget = '23M'";

/// A suspended VM whose deletion would free 8 MiB.
async fn add(host: &Host, name: &str, persistence: Value) {
    host.create(name, json!({"persistence": persistence})).await;
    host.engine.suspend(name).await.unwrap();
    fill(host, name);
    wait(1).await;
}

fn fill(host: &Host, name: &str) {
    let folder = host.home.vm_paths(&host.record(name).folder).dir;
    std::fs::write(folder.join("own.layer"), vec![1; 8 * MIB as usize]).unwrap();
}

fn sticky(priority: u8) -> Value {
    json!({"type": "sticky", "priority": priority})
}

#[tokio::test(start_paused = true)]
async fn the_lowest_priority_goes_once_its_grace_period_is_over_and_is_remembered() {
    let host = Host::start(LIMIT).await;
    for (name, priority) in [("low", 1), ("high", 9), ("middle", 5)] {
        add(&host, name, sticky(priority)).await;
    }
    wait(110).await;
    assert_eq!(host.names().len(), 3);
    wait(30).await;
    assert_eq!(host.names(), ["high", "middle"]);
    assert_refused(host.exec("low", "true").await, Code::Evicted, "storage budget");
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_vm_goes_first_and_then_the_one_that_was_used_longest_ago() {
    let host = Host::start(LIMIT).await;
    for name in ["used-again", "oldest", "newest"] {
        add(&host, name, sticky(0)).await;
    }
    add(&host, "ephemeral", json!({"type": "ephemeral", "deleteEvent": "OnStop"})).await;
    host.start_vm("used-again").await.unwrap();
    host.engine.suspend("used-again").await.unwrap();
    fill(&host, "used-again");
    skip(200).await;
    wait(61).await;
    assert_eq!(host.names(), ["used-again", "newest"]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_running_nor_a_persistent_vm_goes() {
    let host = Host::start(LIMIT).await;
    host.create("running", json!({"persistence": sticky(0)})).await;
    fill(&host, "running");
    add(&host, "persistent", json!({"type": "persistent"})).await;
    add(&host, "high", sticky(10)).await;
    wait(200).await;
    assert_eq!(host.names(), ["running", "persistent"]);
}

#[tokio::test(start_paused = true)]
async fn without_a_limit_nothing_of_a_users_goes() {
    let host = Host::start("").await;
    for name in ["a", "b", "c"] {
        add(&host, name, sticky(0)).await;
    }
    skip(365 * 24 * 3600).await;
    wait(61).await;
    assert_eq!(host.names(), ["a", "b", "c"]);
    assert!(host.engine.snapshot_record("base").is_ok());
}
