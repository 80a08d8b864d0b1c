//! Ending an engine in good order.

use ramet_protocol::api::Code;
use ramet_protocol::api::VmState::{Running, Suspended};
use serde_json::json;

use crate::host::{Host, Restarts, assert_refused, wait};

#[test]
fn a_shutdown_suspends_every_vm_and_the_next_engine_resumes_those_that_must_stay_awake() {
    let names = ["sleeps", "ephemeral", "asks", "never"];
    let mut daemons = Restarts::new("");
    daemons.run(async |site| {
        let host = site.start_engine().await;
        host.create("sleeps", json!({"idleTimeoutSeconds": 60})).await;
        host.create("ephemeral", json!({"idleTimeoutSeconds": 60, "persistence": {"type": "ephemeral"}}))
            .await;
        host.create("asks", json!({"idleTimeoutSeconds": 60})).await.keep_awake(true);
        host.create("never", json!({"idleTimeoutSeconds": null})).await.remember("work");
        assert_eq!(host.engine.shut_down().await.unwrap().len(), 4);
        assert_refused(host.start_vm("sleeps").await, Code::ShuttingDown, "");
        wait(5).await;
        assert!(host.engine.has_shut_down() && host.simulator.processes().is_empty());
        assert_eq!(host.exit_message("sleeps"), "the daemon shut down");
    });
    daemons.run(async |site| {
        let host = site.start_engine().await;
        wait(2).await;
        assert_eq!(names.map(|vm| host.state(vm)), [Suspended, Suspended, Running, Running]);
        assert_eq!(host.process("never").remembered(), "work");
    });
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_cannot_be_suspended_goes_on_running_and_so_does_the_engine() {
    let host = Host::start("").await;
    host.create("a", json!({})).await.fail("/suspend");
    assert_refused(host.engine.shut_down().await, Code::NoSpace, "cannot suspend a");
    assert!(!host.engine.has_shut_down());
    assert_eq!(host.exec("a", "true").await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_kill_lets_a_shutdown_past_a_stalled_vmm() {
    let host = Host::start("").await;
    host.create("stalled", json!({})).await.set_stalled(true);
    host.create("healthy", json!({})).await;
    let kill = async {
        wait(10).await;
        host.engine.kill("stalled").await.unwrap();
    };
    let (suspended, ()) = tokio::join!(host.engine.shut_down(), kill);
    assert_eq!(suspended.unwrap(), [host.record("healthy").id]);
}
