//! Coming back after a crash of a VM, of the daemon or of the host.

use std::slice::from_ref;

use ramet_protocol::api::VmState::{Running, Stopped, Suspended};
use ramet_protocol::api::{Code, EventKind, ExitReason, SnapshotId};
use ramet_protocol::limits::MAX_RECOVERIES_PER_HOUR;
use ramet_protocol::vmm::Exit;
use ramet_sim::fixtures;
use ramet_snapshot::Stack;
use ramet_store::{SnapshotRecord, Wanted};
use ramet_transfer::sample;
use serde_json::{Value, json};

use crate::host::{Host, Restarts, assert_refused, skip, wait};

fn recovering() -> Value {
    json!({"checkpoints": {"recover": true}})
}

#[tokio::test(start_paused = true)]
async fn a_crash_goes_back_to_the_last_checkpoint_and_keeps_the_disk() {
    let host = Host::start("").await;
    let process = host.create("a", recovering()).await;
    for text in ["first", "last"] {
        process.remember(text);
        host.checkpoint("a", None).await;
    }
    process.remember("lost");
    process.exit(Exit::Panicked);
    wait(2).await;
    assert_eq!(host.process("a").remembered(), "last");
    assert_eq!([EventKind::Crashed, EventKind::Recovered].map(|kind| host.events("a", kind).len()), [1, 1]);

    let labels = vec![("ramet/crashed".into(), host.record("a").id.to_string())];
    let kept = host.engine.list_snapshots(false, &Wanted { labels, ..Wanted::default() }).unwrap();
    assert_eq!(kept.snapshots.iter().map(|disk| disk.has_memory).collect::<Vec<_>>(), [false]);
}

#[tokio::test(start_paused = true)]
async fn without_recover_a_crashed_vm_stays_stopped_and_says_why() {
    let host = Host::start("").await;
    host.create("a", json!({})).await.exit(Exit::Panicked);
    wait(60).await;
    assert_eq!(host.record("a").last_exit.unwrap().reason, ExitReason::Crashed);
    assert_refused(host.exec("a", "true").await, Code::WrongState, "its kernel panicked");
}

#[tokio::test(start_paused = true)]
async fn a_kill_and_a_power_off_are_no_crashes() {
    let host = Host::start("").await;
    host.create("killed", recovering()).await;
    host.engine.kill("killed").await.unwrap();
    host.create("off", recovering()).await.exit(Exit::PoweredOff);
    wait(60).await;
    assert_eq!(["killed", "off"].map(|vm| host.state(vm)), [Stopped; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_vm_recovers_only_so_often_in_an_hour() {
    let host = Host::start("").await;
    let crash = async || {
        host.process("a").vanish();
        wait(2).await;
        host.state("a")
    };
    host.create("a", recovering()).await;
    for _ in 0..MAX_RECOVERIES_PER_HOUR {
        assert_eq!(crash().await, Running);
    }
    assert_eq!(crash().await, Stopped);
    assert!(host.exit_message("a").contains("10 times in the last hour"));

    skip(3600).await;
    wait(2).await;
    assert_eq!(host.state("a"), Stopped);
    host.start_vm("a").await.unwrap();
    assert_eq!(crash().await, Running);
}

#[tokio::test(start_paused = true)]
async fn a_vm_whose_checkpoint_is_damaged_boots_from_its_disk() {
    let host = Host::start("").await;
    let process = host.create("a", recovering()).await;
    let last = host.checkpoint("a", None).await;
    std::fs::write(host.home.snapshot(&last.id).join("manifest"), "damaged").unwrap();
    process.vanish();
    wait(2).await;
    assert_eq!(host.events("a", EventKind::Started), [Some("it booted".into())]);
    assert_eq!(host.state("a"), Running);
}

#[test]
fn the_next_engine_adopts_a_running_vm_and_applies_its_policies() {
    let mut daemons = Restarts::new("");
    let pid = daemons
        .run(async |site| site.start_engine().await.create("a", json!({"idleTimeoutSeconds": 60})).await.pid);
    daemons.run(async |site| {
        wait(1000).await;
        let host = site.start_engine().await;
        assert_eq!(host.exec("a", "exit 7").await.unwrap(), 7);
        assert_eq!(host.engine.inspect_vm("a").await.unwrap().pid, Some(pid));
        wait(81).await;
        assert_eq!(host.state("a"), Suspended);
    });
}

#[test]
fn the_next_engine_records_how_a_process_ended_while_none_ran() {
    let mut daemons = Restarts::new("");
    daemons.run(async |site| {
        let host = site.start_engine().await;
        for name in ["off", "panicked"] {
            host.create(name, json!({})).await;
        }
    });
    daemons.run(async |site| {
        site.process("off").exit(Exit::PoweredOff);
        site.process("panicked").exit(Exit::Panicked);
        let host = site.start_engine().await;
        wait(5).await;
        let end = |vm| (host.state(vm), host.record(vm).last_exit.unwrap().reason);
        assert_eq!(
            ["off", "panicked"].map(end),
            [(Stopped, ExitReason::Stopped), (Stopped, ExitReason::Crashed)]
        );
    });
}

#[test]
fn after_the_host_went_down_each_vm_comes_back_by_its_own_rules() {
    let mut daemons = Restarts::new("");
    daemons.run(async |site| {
        let host = site.start_engine().await;
        host.create("sleeps", json!({"idleTimeoutSeconds": 60})).await;
        host.create("never", json!({"idleTimeoutSeconds": null})).await;
        host.create("recovers", recovering()).await.remember("work");
        host.checkpoint("recovers", None).await;
    });
    daemons.run(async |site| {
        for process in site.simulator.processes() {
            process.vanish();
        }
        let host = site.start_engine().await;
        wait(2).await;
        assert_eq!(["sleeps", "never", "recovers"].map(|vm| host.state(vm)), [Stopped, Running, Running]);
        assert_eq!(host.process("recovers").remembered(), "work");
        host.exec("sleeps", "true").await.unwrap();
        assert_eq!(host.process("sleeps").count("/boot"), 1);
    });
}

#[test]
fn what_was_half_made_is_cleared_and_a_vm_with_a_whole_folder_is_finished() {
    Restarts::new("").run(async |site| {
        let [whole, half] = ["whole", "half"].map(fixtures::vm);
        let dir = |folder: &str| site.home.vm_paths(folder).dir;
        site.database.add_batch(from_ref(&whole)).unwrap();
        site.database.add_batch(from_ref(&half)).unwrap();
        sample::store(&dir(&whole.folder), Stack::zeros(sample::PAGES));
        std::fs::create_dir(dir(&half.folder)).unwrap();
        let snapshot = SnapshotRecord::new(SnapshotId::from_random([1; 6]), &whole);
        site.database.begin_snapshot(&snapshot).unwrap();
        std::fs::create_dir(site.home.snapshot(&snapshot.id)).unwrap();

        let host = site.start_engine().await;
        assert_eq!(host.names(), ["whole"]);
        assert_eq!(host.events("whole", EventKind::Created).len(), 1);
        assert!(!dir(&half.folder).exists() && !site.home.snapshot(&snapshot.id).exists());
        assert!(site.database.partial_snapshots().unwrap().is_empty());
    });
}
