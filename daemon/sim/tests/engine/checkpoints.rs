//! When checkpoints are taken, and which are kept.

use ramet_protocol::agent::{Answer, Call};
use ramet_protocol::api::CheckpointReason::{self, Asked, Exec, Guest, Start, Suspend, Timer};
use ramet_protocol::api::{Checkpoint, EventKind, RollbackVm, VmState};
use ramet_store::Wanted;
use serde_json::json;

use crate::host::{Host, wait};

/// Oldest first.
fn checkpoints(host: &Host) -> Vec<Checkpoint> {
    let list = host.engine.list_checkpoints("a", &Wanted::default()).unwrap();
    list.snapshots.into_iter().filter_map(|snapshot| snapshot.checkpoint).collect()
}

fn reasons(host: &Host) -> Vec<CheckpointReason> {
    checkpoints(host).iter().map(|checkpoint| checkpoint.reason).collect()
}

#[tokio::test(start_paused = true)]
async fn the_interval_counts_from_the_last_checkpoint_and_only_while_the_vm_runs() {
    let host = Host::start("").await;
    host.create("a", json!({"checkpoints": {"everySeconds": 30}})).await;
    wait(50).await;
    host.checkpoint("a", None).await;
    wait(29).await;
    assert_eq!(reasons(&host), [Start, Timer, Asked]);
    wait(2).await;
    host.engine.suspend("a").await.unwrap();
    wait(100).await;
    assert_eq!(reasons(&host), [Start, Timer, Asked, Timer, Suspend]);
}

#[tokio::test(start_paused = true)]
async fn a_timer_pushes_out_its_own_checkpoints_with_their_folders_and_none_with_a_label() {
    let host = Host::start("").await;
    let process = host.create("a", json!({"checkpoints": {"everySeconds": 10, "keep": 2}})).await;
    host.checkpoint("a", Some("draft")).await;
    let answer = process.call(Call::Checkpoint { label: Some("own".into()) }).await;
    assert!(matches!(answer, Answer::Checkpointed { .. }), "{answer:?}");
    wait(65).await;
    assert_eq!(reasons(&host), [Asked, Guest, Timer, Timer]);
    // The snapshot `base` has one too.
    assert_eq!(std::fs::read_dir(host.home.path().join("snapshots")).unwrap().count(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_is_too_old_goes_only_when_the_next_is_taken() {
    let host = Host::start("").await;
    host.create("a", json!({"checkpoints": {"maxAgeSeconds": 60}})).await;
    let labels = || checkpoints(&host).into_iter().filter_map(|taken| taken.label).collect::<Vec<_>>();
    host.checkpoint("a", Some("old")).await;
    wait(100).await;
    assert_eq!(labels(), ["old"]);
    host.checkpoint("a", Some("new")).await;
    assert_eq!(labels(), ["new"]);
}

#[tokio::test(start_paused = true)]
async fn a_commands_checkpoint_is_there_before_its_client_has_the_exit() {
    let host = Host::start("").await;
    host.create("a", json!({"checkpoints": {"afterExec": true}})).await;
    wait(1).await;
    host.exec("a", "sleep 1").await.unwrap();
    assert_eq!(reasons(&host), [Start, Exec]);
}

#[tokio::test(start_paused = true)]
async fn a_timed_checkpoint_that_fails_is_an_event_and_the_vm_runs_on() {
    let host = Host::start("").await;
    host.create("a", json!({"checkpoints": {"everySeconds": 30}})).await.fail("/snapshot");
    wait(65).await;
    assert_eq!(host.events("a", EventKind::CheckpointFailed).len(), 2);
    assert_eq!((host.state("a"), reasons(&host)), (VmState::Running, vec![Start]));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_keeps_the_state_that_it_replaces() {
    let host = Host::start("").await;
    let roll_back = async |snapshot_id: String| {
        host.engine.roll_back("a", RollbackVm { snapshot_id }).await.unwrap();
        host.process("a").remembered()
    };
    let process = host.create("a", json!({})).await;
    process.remember("earlier");
    let earlier = host.checkpoint("a", None).await;
    process.remember("later");
    assert_eq!(roll_back(earlier.id.to_string()).await, "earlier");
    let undo = host.engine.list_checkpoints("a", &Wanted::default()).unwrap().snapshots.pop().unwrap();
    assert_eq!(roll_back(undo.id.to_string()).await, "later");
}

#[tokio::test(start_paused = true)]
async fn a_delete_of_a_guarded_commands_checkpoint_blocks_neither_it_nor_a_rollback_to_it() {
    let host = Host::start("").await;
    host.create("a", json!({})).await;
    let rules = ramet_engine::GuardRules::of(true, 0, None).unwrap().unwrap();
    let step = host.engine.begin_guarded(&host.record("a").id, rules).await.unwrap();
    let id = host.engine.list_checkpoints("a", &Wanted::default()).unwrap().snapshots.pop().unwrap().id;

    let delete = host.engine.delete_snapshot(id.as_str(), false);
    let roll_back = async {
        wait(1).await;
        host.engine.roll_back("a", RollbackVm { snapshot_id: id.to_string() }).await
    };
    let fail = async {
        wait(2).await;
        step.end(ramet_protocol::agent::Exited { exit_code: 1, timed_out: false }).await
    };
    let all = async { tokio::join!(delete, Box::pin(roll_back), Box::pin(fail)) };
    let (deleted, rolled_back, undone) = tokio::time::timeout(std::time::Duration::from_secs(60), all)
        .await
        .expect("they wait for each other");
    assert_eq!(rolled_back.unwrap().snapshot_id, Some(id.clone()));
    assert_eq!(undone.unwrap(), Some(id.clone()));
    assert_eq!(deleted.unwrap(), id);
}
