//! What happens to VMs as they use up a budget.

use ramet_protocol::agent::{Answer, BUDGET_NOTICE, Call};
use ramet_protocol::api::VmState::{Running, Suspended};
use ramet_protocol::api::{Budget, BudgetKind, Code, EventKind};
use ramet_protocol::size::MIB;
use ramet_protocol::vmm::{Exit, State};
use serde_json::json;

use crate::host::{Host, Restarts, assert_refused, wait};

async fn budget(host: &Host, vm: &str) -> Budget {
    host.engine.inspect_vm(vm).await.unwrap().budget.unwrap()
}

async fn used_seconds(host: &Host, vm: &str, kind: BudgetKind) -> u64 {
    (budget(host, vm).await.used.get(kind).unwrap() + 500) / 1000
}

async fn set(host: &Host, vm: &str, limits: &str) {
    host.engine.change_budget(vm, limits.parse().unwrap()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn at_its_time_limit_a_vm_is_warned_then_suspended_and_a_raise_resumes_it() {
    let host = Host::start("").await;
    let spec = json!({"budget": {"time": 60, "grace": 10}, "persistence": {"type": "ephemeral"}});
    let process = host.create("a", spec).await;
    process.remember("work");
    process.keep_awake(true);
    wait(59).await;
    assert!(process.notices().is_empty());

    wait(9).await;
    assert!(process.notices().contains_key(BUDGET_NOTICE));
    assert_eq!(host.exec("a", "true").await.unwrap(), 0);
    assert_refused(host.fork("a", 1).await, Code::BudgetExceeded, "time budget of 1m");

    wait(4).await;
    assert_eq!((host.state("a"), host.events("a", EventKind::BudgetReached).len()), (Suspended, 1));
    assert!(host.exit_message("a").contains("time budget"));
    assert_refused(host.start_vm("a").await, Code::BudgetExceeded, "ramet vm budget a time=LIMIT");
    assert_refused(host.exec("a", "true").await, Code::BudgetExceeded, "used up");
    wait(100).await;
    assert!((70..=71).contains(&used_seconds(&host, "a", BudgetKind::Time).await));

    set(&host, "a", "time=1h").await;
    wait(1).await;
    assert_eq!(host.process("a").remembered(), "work");
    assert!(host.process("a").notices().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_raise_in_the_grace_period_calls_the_suspend_off() {
    let host = Host::start("").await;
    let process = host.create("a", json!({"budget": {"time": 10}})).await;
    wait(30).await;
    assert!(process.notices().contains_key(BUDGET_NOTICE));
    set(&host, "a", "time=none").await;
    wait(60).await;
    assert!(!process.has_ended() && process.notices().is_empty());
}

#[tokio::test(start_paused = true)]
async fn forks_use_one_budget_together_and_a_raise_leaves_the_one_that_its_user_suspended() {
    let host = Host::start("").await;
    host.create("a", json!({"budget": {"time": 60, "grace": 0}})).await;
    let forks = host.fork("a", 2).await.unwrap();
    let states = || ["a", &forks[0], &forks[1]].map(|vm| host.state(vm));
    wait(19).await;
    assert_eq!(states(), [Running; 3]);
    wait(3).await;
    assert_eq!(states(), [Suspended; 3]);
    host.engine.suspend(&forks[1]).await.unwrap();
    set(&host, &forks[0], "time=1h").await;
    wait(2).await;
    assert_eq!(states(), [Running, Running, Suspended]);
}

#[tokio::test(start_paused = true)]
async fn only_the_cpu_time_that_is_taken_counts() {
    let host = Host::start("").await;
    let process = host.create("a", json!({"budget": {"cpu": 10, "grace": 0}})).await;
    wait(30).await;
    process.set_cpu_percent(50);
    wait(18).await;
    assert_eq!((host.state("a"), used_seconds(&host, "a", BudgetKind::Cpu).await), (Running, 9));
    wait(4).await;
    assert_eq!(host.state("a"), Suspended);
}

#[tokio::test(start_paused = true)]
async fn the_last_command_runs_to_its_end_and_the_next_starts_the_grace_period() {
    let host = Host::start("").await;
    host.create("a", json!({"budget": {"commands": 2, "grace": 5}})).await;
    host.exec("a", "true").await.unwrap();
    assert_eq!(host.exec("a", "sleep 60").await.unwrap(), 0);
    assert_eq!(budget(&host, "a").await.reached, None);
    assert_refused(host.exec("a", "true").await, Code::BudgetExceeded, "commands budget of 2");
    wait(7).await;
    assert_eq!(host.state("a"), Suspended);
}

#[tokio::test(start_paused = true)]
async fn too_many_forks_are_refused_whole_and_a_deleted_one_refunds_nothing() {
    let host = Host::start("").await;
    host.create("a", json!({"budget": {"forks": 3}})).await;
    assert_refused(host.fork("a", 5).await, Code::BudgetExceeded, "has 3 left, not 5");
    assert_eq!((host.names().len(), budget(&host, "a").await.reached), (1, None));
    let forks = host.fork("a", 3).await.unwrap();
    host.engine.delete_vm(&forks[0], false).await.unwrap();
    assert_refused(host.fork(&forks[1], 1).await, Code::BudgetExceeded, "used up");
    assert_eq!(budget(&host, "a").await.reached, Some(BudgetKind::Forks));
}

#[tokio::test(start_paused = true)]
async fn the_network_stops_at_its_limit() {
    let host = Host::start("").await;
    let process = host.create("a", json!({"budget": {"network": "4M"}})).await;
    let mut sent = 0;
    for _ in 0..20 {
        wait(1).await;
        sent += process.send(100 * MIB);
    }
    assert!((4 * MIB..=4 * MIB + (256 << 10)).contains(&sent), "{sent}");
    assert_eq!(budget(&host, "a").await.reached, Some(BudgetKind::Network));
}

#[tokio::test(start_paused = true)]
async fn what_a_guest_spends_adds_to_the_cost_of_its_time() {
    let host = Host::start("[rates]\nvcpuHour = 360").await;
    let process = host.create("a", json!({"budget": {"cost": 5, "grace": 0}})).await;
    assert_eq!(process.call(Call::Spend { amount: "3".parse().unwrap(), note: None }).await, Answer::Done);
    wait(19).await;
    assert_eq!(host.state("a"), Running);
    wait(3).await;
    assert_eq!((host.state("a"), budget(&host, "a").await.reached), (Suspended, Some(BudgetKind::Cost)));
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_cannot_be_suspended_is_paused_and_uses_no_time() {
    let host = Host::start("").await;
    let process = host.create("a", json!({"budget": {"time": 10, "grace": 0}})).await;
    process.fail("/suspend");
    wait(100).await;
    assert_eq!((host.state("a"), process.status().state), (Running, State::Paused));
    assert!(used_seconds(&host, "a", BudgetKind::Time).await <= 13);
    assert_refused(host.exec("a", "true").await, Code::BudgetExceeded, "used up");
    set(&host, "a", "time=1h").await;
    wait(1).await;
    assert_eq!(host.exec("a", "true").await.unwrap(), 0);
}

#[test]
fn the_next_engine_charges_what_was_used_while_none_ran_and_enforces_it() {
    let mut daemons = Restarts::new("");
    daemons.run(async |site| {
        let host = site.start_engine().await;
        host.create("a", json!({"budget": {"time": 600, "grace": 10}})).await.set_cpu_percent(50);
        host.create("ends", json!({"budget": {"time": 600}})).await;
        wait(20).await;
    });
    daemons.run(async |site| {
        wait(80).await;
        site.process("ends").exit(Exit::PoweredOff);
        wait(900).await;
        let host = site.start_engine().await;
        assert_eq!(used_seconds(&host, "a", BudgetKind::Time).await, 1000);
        assert_eq!(used_seconds(&host, "a", BudgetKind::Cpu).await, 500);
        assert_eq!(used_seconds(&host, "ends", BudgetKind::Time).await, 100);
        wait(12).await;
        assert_eq!(host.state("a"), Suspended);
    });
    daemons.run(async |site| {
        let host = site.start_engine().await;
        assert_refused(host.start_vm("a").await, Code::BudgetExceeded, "used up");
        set(&host, "a", "time=1h").await;
        assert_eq!(host.state("a"), Running);
    });
}
