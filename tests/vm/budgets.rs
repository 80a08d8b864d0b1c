//! Budgets, against guests that would go on for ever.

use std::io::{self, Read};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use ramet_protocol::api::BudgetKind::{self, Commands, Cost, Cpu, Forks, Network, Time};
use ramet_protocol::api::{Budget, VmState};
use ramet_protocol::net::{HOST_ADDRESS, HOST_NAME};
use ramet_protocol::vmm::State;
use ramet_tests::web::{ask, connect};
use ramet_tests::{Home, MIB, SmallDisk, Vm, host, shared, wait_until};
use serde_json::json;

/// For each running VM, as docs/guides/budgets.md says.
const NETWORK_OVERSHOOT: u64 = 256 << 10;

#[track_caller]
fn budget(vm: &Vm, changes: &[&str]) -> Budget {
    serde_json::from_str(&vm.attempt("budget", &[changes, &["--json"]].concat()).ok()).unwrap()
}

fn used(vm: &Vm, kind: BudgetKind) -> u64 {
    budget(vm, &[]).used.get(kind).unwrap()
}

fn start_job(vm: &Vm, script: &str) {
    vm.sh(&format!("({script}) >/dev/null 2>&1 </dev/null &"));
}

#[track_caller]
fn are_stopped_by(kind: BudgetKind, vms: &[&Vm]) {
    for vm in vms {
        vm.wait_for(VmState::Suspended);
        let vm = vm.inspect();
        let message = vm.last_exit.unwrap().message.unwrap();
        assert!(message.starts_with(&format!("its {kind} budget of")), "{message}");
        assert_eq!(vm.budget.unwrap().reached, Some(kind));
    }
}

#[track_caller]
fn resume_at(changes: &[&str], vms: &[&Vm]) {
    assert_eq!(budget(vms[0], changes).reached, None);
    vms.iter().for_each(|vm| vm.wait_for(VmState::Running));
}

/// Takes all that it is sent, on the host's loopback. Returns its port and its count.
fn sink() -> (u16, Arc<AtomicU64>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let total = Arc::new(AtomicU64::new(0));
    let port = listener.local_addr().unwrap().port();
    let counted = total.clone();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let counted = counted.clone();
            let mut block = vec![0; 1 << 16];
            thread::spawn(move || {
                while let Ok(count @ 1..) = client.read(&mut block) {
                    counted.fetch_add(count as u64, Relaxed);
                }
            });
        }
    });
    (port, total)
}

fn from_base<'a>(options: &[&str]) -> Vm<'a> {
    shared().base_taken();
    shared().create(&[&["--snapshot", "base"], options].concat())
}

#[test]
#[ignore = "slow"]
fn each_budget_stops_a_runaway_guest_and_its_fork_until_it_is_raised() {
    let home = Home::configured("[rates]\nnetworkGib = 1").without_seal_checks();
    let (port, received) = sink();
    let rule = format!("{HOST_NAME}:{port}");
    let limits = "forks=1,grace=0";
    let parent =
        home.boot(&["--budget", limits, "--persistence", "ephemeral", "--publish", "80", "--allow", &rule]);
    let count = parent.start_counter();
    let snapshot = parent.snapshot();
    parent.sh("ramet-guest keep-awake 1h");

    parent.attempt("fork", &["--count", "2"]).fails(1, "has 1 left, not 2");
    let child = parent.fork();
    let both = [&parent, &child];
    child.attempt("fork", &[]).fails(1, "forks budget of 1 is used up");
    are_stopped_by(Forks, &both);
    let advice = format!("`ramet vm budget {} forks=LIMIT`", parent.id());
    for (verb, args) in [("start", &[][..]), ("fork", &[]), ("rollback", &[snapshot.as_str()])] {
        parent.attempt(verb, args).fails(1, &advice);
    }
    let route = format!("/v1/vms/{}/exec-await", parent.id());
    home.refuses("POST", &route, json!({"command": "true"}), "BUDGET_EXCEEDED");
    parent.set(&["--wake-at", "+0"]);
    parent.attempt("signal", &["go"]).ok();
    assert_eq!(connect(parent.host_port(80)).read(&mut [0]).unwrap_or(0), 0);
    parent.snapshot();
    assert_eq!((home.count_events(parent.id(), "started"), home.list().len()), (0, 2));
    let commands = used(&parent, Commands);
    assert_eq!(commands, 3);
    resume_at(&["forks=none", "commands=6", "grace=1h"], &both);

    let jobs: Vec<_> = (0..6).map(|index| both[index % 2].begin("exec", &["echo ran"])).collect();
    let ran = jobs.into_iter().map(|job| job.finish().text()).filter(|text| text.trim() == "ran");
    assert_eq!(ran.count(), 3);
    child.attempt("exec", &["true"]).fails(125, "commands budget of 6 is used up");
    budget(&child, &["grace=0"]);
    are_stopped_by(Commands, &both);
    resume_at(&["commands=none", "grace=1h"], &both);

    let limit = used(&parent, Network) + 6 * MIB;
    budget(&parent, &[&format!("network={limit}")]);
    let upload = format!("ramet-guest load upload 1T {HOST_ADDRESS}:{port}");
    both.iter().for_each(|vm| start_job(vm, &upload));
    for vm in both {
        assert!(vm.sh("ramet-guest budget --wait").contains("network budget"));
        assert!(vm.sh("cat /run/ramet/notices/budget").contains("network budget"));
        assert!(vm.attempt("logs", &[]).ok().contains("network budget"));
    }
    budget(&parent, &["grace=0"]);
    are_stopped_by(Network, &both);
    let charged = used(&parent, Network);
    let received = received.load(Relaxed);
    assert!((limit..=limit + 2 * NETWORK_OVERSHOOT).contains(&charged), "{charged} of {limit}");
    assert!((4 * MIB..=charged).contains(&received), "{received} of {charged}");
    assert_eq!(used(&parent, Cost), charged * 1_000_000_000 / (1 << 30));
    resume_at(&["network=none", "cost=1"], &both);

    parent.attempt("exec", &["ramet-guest spend -1"]).fails(1, "not an amount");
    parent
        .sh("ramet-guest spend 0.5 a model; ramet-guest budget --json | grep -q '\"reportedCost\":\"0.50\"'");
    parent.sh("! test -e /run/ramet/notices/budget");
    let spender = child.begin_sh(
        "while ramet-guest spend 0.125 && ! test -e /run/ramet/notices/budget; do :; done; sleep 999",
    );
    spender.finish().fails(125, "cost budget of 1.00");
    are_stopped_by(Cost, &both);
    resume_at(&["cost=none"], &both);

    both.iter().for_each(|vm| start_job(vm, "while :; do :; done"));
    budget(&parent, &[&format!("cpu={}ms", used(&parent, Cpu) + 1500)]);
    are_stopped_by(Cpu, &both);
    // Its user now wants it to sleep.
    child.go_through(&["kill"]);
    resume_at(&["cpu=none"], &[&parent]);
    assert_eq!((parent.count(), child.inspect().state), (count.plus(1), VmState::Stopped));

    let before = budget(&parent, &[]);
    drop(child);
    parent.attempt("rollback", &[&snapshot]).ok();
    let after = budget(&parent, &[]);
    assert!(BudgetKind::ALL.iter().all(|kind| after.used.get(*kind) >= before.used.get(*kind)), "{after:?}");
    let child = parent.fork();
    budget(&parent, &[&format!("time={}ms", used(&parent, Time) + 2000), "grace=1s"]);
    are_stopped_by(Time, &[&parent, &child]);
    assert_eq!(home.count_events(parent.id(), "budgetReached"), 6);
}

#[test]
fn a_published_port_stops_at_a_budget_that_an_earlier_fork_shares() {
    let parent = from_base(&["--publish", "80"]);
    parent.sh("mkdir /run/web; truncate -s 1G /run/web/index.html; httpd -h /run/web");
    let child = parent.fork();
    budget(&parent, &["network=2M", "grace=1s"]);
    let mut received = Vec::new();
    let _ = io::copy(&mut ask(connect(child.host_port(80)), "localhost"), &mut received);
    assert!((MIB..2 * MIB + NETWORK_OVERSHOOT).contains(&(received.len() as u64)), "{}", received.len());
    are_stopped_by(Network, &[&parent, &child]);
}

#[test]
#[ignore = "kills a daemon, and reboots a guest"]
fn what_a_guest_uses_while_no_daemon_runs_is_charged_and_its_network_stops_by_itself() {
    let home = Home::fresh().without_seal_checks();
    let (port, received) = sink();
    let vm = home.boot(&["--budget", "network=8M,grace=1h", "--allow", &format!("{HOST_NAME}:{port}")]);
    let upload = format!("ramet-guest load upload 1T {HOST_ADDRESS}:{port}");
    start_job(&vm, &format!("sleep 10; {upload} & ramet-guest spend 2 & while :; do :; done"));
    let before = budget(&vm, &[]).used;
    let socket = vm.socket();
    host::kill(home.daemon_pid());
    wait_until("the guest has used its share", || {
        let status = socket.status();
        status.counters["net.sentBytes"] + status.counters["net.receivedBytes"]
            >= status.network_allowance.unwrap()
    });
    thread::sleep(std::time::Duration::from_secs(5));
    let sent = received.load(Relaxed);
    assert!((MIB..8 * MIB).contains(&sent), "{sent}");
    let after = budget(&vm, &[]).used;
    for (kind, least) in [(Time, 5000), (Cpu, 500), (Network, sent)] {
        assert!(after.get(kind) >= before.get(kind).map(|before| before + least), "{kind}: {after:?}");
    }
    wait_until("its spending is counted", || used(&vm, Cost) == 2_000_000_000);

    // A reboot starts the counters again, and not the budget.
    vm.sh("ramet-guest budget --wait");
    vm.attempt("exec", &["reboot -f"]);
    wait_until("it has rebooted", || socket.status().counters["boots"] == 2);
    start_job(&vm, &upload);
    vm.sh("ramet-guest budget --wait; sleep 2");
    assert!(received.load(Relaxed) <= 8 * MIB + NETWORK_OVERSHOOT && used(&vm, Network) >= 8 * MIB);
    budget(&vm, &["network=10M"]);
    wait_until("it sends again", || received.load(Relaxed) > 9 * MIB);
}

#[test]
#[ignore = "starts a VM five times"]
fn a_crash_or_a_recreate_refunds_nothing_and_a_recovery_waits_for_the_raise() {
    let vm = from_base(&["--budget", "cost=1,grace=1h", "--recreate", "--recover"]);
    let count = vm.start_counter();
    vm.sh("ramet-guest checkpoint");
    vm.sh("ramet-guest spend 1");
    host::kill(vm.inspect().pid.unwrap());
    vm.wait_for(VmState::Stopped);
    vm.attempt("exec", &["true"]).fails(125, "cost budget");
    wait_until("the recovery is held back", || vm.inspect().wake_at.is_none());
    resume_at(&["cost=2"], &[&vm]);
    assert_eq!(vm.count(), count.plus(1));

    vm.go_through(&["delete", "start"]);
    assert_eq!(used(&vm, Cost), 1_000_000_000);
    assert_eq!(shared().create(&["--snapshot", &vm.snapshot()]).inspect().budget, None);
    budget(&vm, &["cost=1"]);
    vm.go_through(&["delete"]);
    vm.attempt("start", &[]).fails(1, "cost budget");
    vm.attempt("delete", &["--forget"]).ok();
}

#[test]
#[ignore = "boots a guest on a disk of its own"]
fn a_vm_that_a_full_disk_keeps_from_suspending_is_paused() {
    let disk = SmallDisk::new("300m");
    let vm = disk.home.boot(&["--persistence", "persistent", "--budget", "grace=0"]);
    let count = vm.start_counter();
    let socket = vm.socket();
    disk.fill(0);
    budget(&vm, &["time=1ms"]);
    wait_until("it is paused", || socket.status().state == State::Paused);
    let time = used(&vm, Time);
    vm.attempt("exec", &["true"]).fails(125, "time budget");
    vm.attempt("start", &[]).fails(1, "time budget");
    assert_eq!(used(&vm, Time), time);
    disk.make_room();
    resume_at(&["time=1h"], &[&vm]);
    assert_eq!(vm.count(), count.plus(1));
}

#[test]
fn every_interface_counts_its_command_and_joining_a_terminal_is_free() {
    let vm = from_base(&["--budget", "commands=4,grace=1h"]);
    let route = |rest: &str| format!("/v1/vms/{}/{rest}", vm.id());
    shared().call("POST", &route("exec-await"), json!({"command": "true"}));
    shared().call("POST", &route("commands"), json!({"command": "true"}));
    vm.attempt("exec", &["--user", "no-such-user", "true"]).exits(125);
    vm.attempt("ssh", &["true"]).ok();
    for _ in 0..2 {
        vm.begin("terminal", &[]).feed(b"true\n".into()).finish().fails(0, "goes on");
    }
    let Budget { used, reached, .. } = budget(&vm, &[]);
    assert_eq!((used.commands, reached), (Some(4), None));
    assert!(vm.attempt("ssh", &["true"]).stderr.contains("commands budget"));
}

#[test]
#[ignore = "reboots a guest"]
fn what_a_guest_sends_just_before_it_reboots_is_charged() {
    let (port, received) = sink();
    let vm = from_base(&["--budget", "network=1G", "--allow", &format!("{HOST_NAME}:{port}")]);
    let socket = vm.socket();
    start_job(
        &vm,
        &format!("ramet-guest load upload 1T {HOST_ADDRESS}:{port} & sleep 3; echo b >/proc/sysrq-trigger"),
    );
    wait_until("it has rebooted", || socket.status().counters.get("boots") == Some(&1));
    vm.sh("true");
    assert!((MIB..=used(&vm, Network)).contains(&received.load(Relaxed)), "{received:?}");
}
