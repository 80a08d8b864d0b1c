//! A VMM or a guest that does not answer.

use ramet_base::error::Result;
use ramet_protocol::api::VmState::{Running, Stopped};
use ramet_protocol::api::{Code, Snapshot, SnapshotVm};
use serde_json::json;
use tokio::time::Instant;

use crate::host::{Host, assert_refused, attempt, wait};

async fn snapshot(host: &Host, vm: &str) -> Result<Snapshot> {
    host.engine.take_snapshot(vm, SnapshotVm::default(), attempt()).await
}

#[tokio::test(start_paused = true)]
async fn a_verb_gives_up_on_a_stalled_vmm_and_leaves_it_as_it_is() {
    let host = Host::start("vmmTimeoutSeconds = 20").await;
    let process = host.create("a", json!({})).await;
    process.set_stalled(true);
    let began = Instant::now();
    assert_refused(snapshot(&host, "a").await, Code::VmmStalled, "no progress for 20 seconds");
    assert!((20..30).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    assert_eq!((host.state("a"), process.has_ended()), (Running, false));
    process.set_stalled(false);
    snapshot(&host, "a").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_kill_overtakes_a_verb_that_waits_for_a_stalled_vmm() {
    let host = Host::start("").await;
    let process = host.create("a", json!({})).await;
    process.set_stalled(true);
    let began = Instant::now();
    let kill = async {
        wait(2).await;
        host.engine.kill("a").await
    };
    let (taken, killed) = tokio::join!(snapshot(&host, "a"), kill);
    assert_refused(taken, Code::VmGone, "being killed");
    assert_eq!((killed.unwrap().vm.state, process.has_ended()), (Stopped, true));
    assert!(began.elapsed().as_secs() < 10, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn stalled_vmms_that_fill_every_permit_to_save_hold_up_no_other_vm_for_long() {
    let host = Host::start("").await;
    let stalled = ["a", "b", "c", "d"];
    for name in stalled {
        host.create(name, json!({})).await.set_stalled(true);
    }
    host.create("healthy", json!({})).await;
    let healthy = async {
        wait(1).await;
        let began = Instant::now();
        snapshot(&host, "healthy").await.unwrap();
        began.elapsed()
    };
    let (_, took) =
        tokio::join!(futures_util::future::join_all(stalled.map(|vm| snapshot(&host, vm))), healthy);
    assert!(took.as_secs() < 15, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_does_not_shut_down_has_its_power_cut() {
    let host = Host::start("").await;
    host.create("a", json!({})).await.set_hung(true);
    let began = Instant::now();
    let outcome = host.engine.stop("a").await.unwrap();
    assert_eq!((outcome.forced, outcome.vm.state, began.elapsed().as_secs()), (true, Stopped, 30));
}
