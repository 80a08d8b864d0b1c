//! Sleeping and waking. With a timeout of a minute, the engine checks for activity every 10 seconds.

use futures_util::future::join_all;
use ramet_base::clock::unix_seconds;
use ramet_protocol::agent::{Answer, Call, Wait};
use ramet_protocol::api::VmState::{Running, Stopped, Suspended};
use ramet_protocol::api::{Code, EventKind, SignalVm};
use ramet_protocol::net::counter;
use ramet_sim::Process;
use serde_json::json;

use crate::host::{Host, Restarts, assert_refused, attempt, skip, wait};

const DAY: u64 = 24 * 3600;

async fn host_with_vm() -> (Host, Process) {
    let host = Host::start("").await;
    let process = host.create("a", json!({"idleTimeoutSeconds": 60})).await;
    (host, process)
}

/// For a VM whose last activity has just ended.
async fn assert_sleeps_after_its_timeout(host: &Host) {
    wait(45).await;
    assert_eq!(host.state("a"), Running);
    wait(36).await;
    assert_eq!((host.state("a"), host.exit_message("a").as_str()), (Suspended, "it was idle"));
}

#[tokio::test(start_paused = true)]
async fn a_vm_sleeps_after_its_timeout_and_one_without_a_timeout_never_does() {
    let (host, process) = host_with_vm().await;
    host.create("never", json!({"idleTimeoutSeconds": null})).await;
    wait(14).await;
    assert_sleeps_after_its_timeout(&host).await;
    assert!(process.has_ended());
    skip(30 * DAY).await;
    wait(30).await;
    assert_eq!(host.state("never"), Running);
}

#[tokio::test(start_paused = true)]
async fn a_vm_from_an_image_boots_and_gets_the_hosts_timeout() {
    let host = Host::start("idleTimeoutSeconds = 60\nstartAhead = false").await;
    let process = host.create("a", json!({"image": "default"})).await;
    assert_eq!(process.count("/boot"), 1);
    assert_sleeps_after_its_timeout(&host).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_timeout_takes_effect_in_a_running_vm() {
    let host = Host::start("").await;
    host.create("a", json!({"idleTimeoutSeconds": null})).await;
    wait(100).await;
    host.change("a", json!({"idleTimeoutSeconds": 60})).await;
    assert_sleeps_after_its_timeout(&host).await;
}

#[tokio::test(start_paused = true)]
async fn traffic_keeps_a_vm_awake_unless_it_is_below_the_threshold() {
    let (host, process) = host_with_vm().await;
    let heartbeats =
        host.create("b", json!({"idleTimeoutSeconds": 60, "activityThresholdBytes": 1000})).await;
    for _ in 0..40 {
        wait(5).await;
        process.send(100);
        heartbeats.send(100);
    }
    assert_eq!(host.state("b"), Suspended);
    assert_sleeps_after_its_timeout(&host).await;
}

#[tokio::test(start_paused = true)]
async fn over_a_tenth_of_a_cpu_keeps_a_vm_awake() {
    let (host, process) = host_with_vm().await;
    process.set_cpu_percent(11);
    wait(200).await;
    process.set_cpu_percent(9);
    assert_sleeps_after_its_timeout(&host).await;
}

#[tokio::test(start_paused = true)]
async fn an_attached_command_keeps_a_vm_awake() {
    let (host, _) = host_with_vm().await;
    assert_eq!(host.exec("a", "sleep 200").await.unwrap(), 0);
    assert_sleeps_after_its_timeout(&host).await;
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_request_keeps_a_vm_awake_for_an_hour() {
    let (host, process) = host_with_vm().await;
    process.set_counter(counter::AWAITING, 1);
    wait(30).await;
    skip(3500).await;
    wait(30).await;
    assert_eq!(host.state("a"), Running);
    wait(70).await;
    assert_eq!(host.state("a"), Suspended);
}

#[tokio::test(start_paused = true)]
async fn a_guest_stays_awake_for_as_long_as_it_asks() {
    let (host, process) = host_with_vm().await;
    process.keep_awake(true);
    wait(300).await;
    assert_eq!(host.state("a"), Running);
    process.keep_awake(false);
    wait(71).await;
    assert_eq!(host.state("a"), Suspended);
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_hangs_cannot_put_off_its_sleep() {
    let (host, process) = host_with_vm().await;
    process.set_hung(true);
    wait(90).await;
    assert_eq!(host.state("a"), Suspended);
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_vm_is_deleted_at_its_own_event() {
    let host = Host::start("").await;
    for (name, event) in [("idles", "OnSuspend"), ("stops", "OnStop")] {
        let persistence = json!({"type": "ephemeral", "deleteEvent": event});
        host.create(name, json!({"idleTimeoutSeconds": 60, "persistence": persistence})).await;
    }
    wait(81).await;
    assert_eq!((host.names(), host.state("stops")), (vec!["stops".into()], Suspended));
    assert!(host.engine.stop("stops").await.unwrap().deleted);
    wait(1).await;
    assert!(host.names().is_empty() && host.simulator.processes().is_empty());
    assert_eq!(std::fs::read_dir(host.home.path().join("vms")).unwrap().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn requests_at_once_wake_a_vm_once_and_reading_it_does_not() {
    let (host, process) = host_with_vm().await;
    process.remember("work");
    wait(81).await;
    host.engine.inspect_vm("a").await.unwrap();
    host.engine.console("a").await.unwrap();
    host.change("a", json!({"labels": {"a": "b"}})).await;
    assert_eq!(host.state("a"), Suspended);

    for status in join_all((0..5).map(|_| host.exec("a", "exit 3"))).await {
        assert_eq!(status.unwrap(), 3);
    }
    assert_eq!(host.events("a", EventKind::Started), [Some("it resumed".into())]);
    assert_eq!(host.process("a").remembered(), "work");
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_does_not_wake_on_use_and_boots_without_its_memory() {
    let (host, process) = host_with_vm().await;
    process.remember("work");
    assert!(!host.engine.stop("a").await.unwrap().forced);
    assert_refused(host.exec("a", "true").await, Code::WrongState, "ramet vm start a");
    assert_eq!(host.state("a"), Stopped);
    host.start_vm("a").await.unwrap();
    assert_eq!(host.process("a").remembered(), "");
}

#[tokio::test(start_paused = true)]
async fn alarms_days_ahead_ring_in_order_whoever_set_them() {
    let (host, process) = host_with_vm().await;
    let start = unix_seconds();
    process.wake_at(start + 2 * DAY);
    host.change("a", json!({"wakeAt": "+120h"})).await;
    for days in [2, 5] {
        wait(81).await;
        skip(start + days * DAY - 5 - unix_seconds()).await;
        wait(2).await;
        assert_eq!(host.state("a"), Suspended, "before day {days}");
        wait(7).await;
        assert_eq!(host.state("a"), Running, "on day {days}");
        host.process("a").wake_at(start + 9 * DAY);
    }
}

#[tokio::test(start_paused = true)]
async fn an_alarm_that_passes_while_the_vm_runs_does_nothing() {
    let (host, _) = host_with_vm().await;
    host.change("a", json!({"wakeAt": "+10s"})).await;
    wait(200).await;
    assert_eq!((host.state("a"), host.events("a", EventKind::Started).len()), (Suspended, 0));
}

#[test]
fn an_alarm_that_passes_while_no_daemon_runs_rings_when_the_next_starts() {
    let mut daemons = Restarts::new("");
    daemons.run(async |site| {
        let host = site.start_engine().await;
        host.create("a", json!({})).await;
        host.engine.suspend("a").await.unwrap();
        host.change("a", json!({"wakeAt": "+24h"})).await;
    });
    daemons.run(async |site| {
        wait(2 * DAY).await;
        let host = site.start_engine().await;
        wait(1).await;
        assert_eq!(host.state("a"), Running);
    });
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_waits_for_a_signal_sleeps_early_and_wakes_with_it() {
    let (host, process) = host_with_vm().await;
    let call = process.begin_call(Call::Wait(Wait { name: "go".into(), until: None }));
    wait(20).await;
    assert_eq!((host.state("a"), host.exit_message("a").as_str()), (Suspended, "it waits for a signal"));
    let signal = SignalVm { name: "go".into(), data: Some("yes".into()) };
    host.engine.signal("a", signal, attempt()).await.unwrap();
    wait(2).await;
    assert_eq!(host.process("a").answer(call).await, Answer::Signal { data: "yes".into() });
}
