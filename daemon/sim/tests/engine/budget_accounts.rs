//! The accounts behind budgets, with the test in the place of the task that reads a process's use.

use std::num::NonZeroU16;
use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use ramet_access::Access;
use ramet_budgets::{Budgets, ProcessUsage, Reservation};
use ramet_journal::Journal;
use ramet_machine::meter::Budgeted;
use ramet_machine::{Machines, Vmm};
use ramet_protocol::agent::Request;
use ramet_protocol::amount::Span;
use ramet_protocol::api::BudgetKind::{self, Commands, Cost, Cpu, Forks, Network, Time};
use ramet_protocol::api::{Budget, Code, EventKind, VmState};
use ramet_protocol::net::counter;
use ramet_protocol::vmm::{EARLIER_NETWORK_BYTES, Status};
use ramet_sim::fixtures;
use ramet_store::VmRecord;
use ramet_store::samples::{self, order_of_eviction};
use tokio::io;
use tokio::time::advance;

use crate::host::Site;

struct Accounts {
    site: Site,
    budgets: Arc<Budgets>,
}

impl Accounts {
    fn new() -> Self {
        ramet_base::clock::simulate();
        Self::at(Site::new(""))
    }

    /// Begins with nothing in memory, as a new daemon does.
    fn at(site: Site) -> Self {
        let journal = Arc::new(Journal::new(site.database.clone(), Vec::new()));
        Self { budgets: Budgets::new(site.database.clone(), journal, site.config.rates), site }
    }

    /// Its record says that it is stopped, so no engine adopts its process.
    fn add(&self, name: &str, parent: Option<&VmRecord>) -> VmRecord {
        let Site { simulator, home, database, .. } = &self.site;
        let mut vm = VmRecord { parent_id: parent.map(|vm| vm.id.clone()), ..fixtures::vm(name) };
        fixtures::add_vm(simulator, home, database, &vm);
        vm.state = VmState::Stopped;
        database.save_vm(&vm).unwrap();
        vm
    }

    async fn set(&self, vm: &VmRecord, words: &str) -> Budget {
        let limits = words.parse().unwrap();
        self.budgets.create(&vm.id, &limits, &[]).unwrap();
        self.budgets.change(&vm.id, &limits, None).await.unwrap();
        self.budgets.describe(&vm.id).unwrap()
    }

    /// Only while no usage is open, since an engine has accounts of its own.
    async fn set_by_engine(&self, vm: &VmRecord, words: &str) -> Budget {
        self.site.passive_engine().engine.change_budget(vm.id.as_str(), words.parse().unwrap()).await.unwrap()
    }

    fn used(&self, vm: &VmRecord, kind: BudgetKind) -> u64 {
        self.budgets.describe(&vm.id).unwrap().used.get(kind).unwrap()
    }

    async fn vmm(&self, vm: &VmRecord) -> Arc<Vmm> {
        let Site { simulator, home, database, config, .. } = &self.site;
        let access = Access::new(database.clone());
        let machines = Machines::new(Arc::new(simulator.clone()), access, &Default::default(), config);
        machines.find(home.vm_paths(&vm.folder)).await.unwrap().unwrap()
    }

    async fn open_usage(&self, vm: &VmRecord) -> Arc<ProcessUsage> {
        let vmm = self.vmm(vm).await;
        ProcessUsage::open(self.budgets.account(&vm.id).unwrap().unwrap(), vm, &vmm, false)
    }
}

fn status(runner: u32, network_bytes: u64) -> Status {
    let counters = [(counter::SENT_BYTES.into(), network_bytes)].into();
    Status { runner_pid: Some(runner), counters, ..Status::default() }
}

#[tokio::test]
async fn what_a_guest_moved_after_its_last_reading_is_charged_once_at_its_reboot_or_its_end() {
    let host = Accounts::new();
    let vm = host.add("vm", None);
    host.set(&vm, "network=1G").await;
    let usage = host.open_usage(&vm).await;
    usage.charge(Some((&status(10, 1000), 0)), 0);
    let mut after_reboot = status(11, 20);
    after_reboot.counters.insert(EARLIER_NETWORK_BYTES.into(), 5000);
    for _ in 0..2 {
        usage.charge(Some((&after_reboot, 0)), 0);
    }
    assert_eq!(host.used(&vm, Network), 5020);
    usage.charge_last(Some(5300), 0);
    assert_eq!(host.used(&vm, Network), 5300);
}

#[tokio::test(start_paused = true)]
async fn forks_share_their_use_and_a_reboot_or_a_late_reading_refunds_none() {
    let host = Accounts::new();
    let parent = host.add("parent", None);
    host.set(&parent, "time=1m").await;
    let child = host.add("child", Some(&parent));
    let usages = [host.open_usage(&parent).await, host.open_usage(&child).await];
    advance(Duration::from_secs(20)).await;
    usages[0].charge(Some((&status(10, 1000), 500)), 7);
    usages[0].charge(Some((&status(10, 900), 400)), 5);
    usages[0].charge(Some((&status(11, 200), 100)), 7);
    usages[1].charge(Some((&status(20, 0), 50)), 0);
    assert_eq!([Time, Cpu, Network].map(|kind| host.used(&parent, kind)), [40_000, 650, 1207]);

    usages[1].close(0);
    host.site.database.delete_vm(&child, None).unwrap();
    advance(Duration::from_millis(19_999)).await;
    usages.iter().for_each(|usage| usage.charge(None, 0));
    assert!(host.budgets.check(&parent).is_ok());
    advance(Duration::from_millis(1)).await;
    usages[0].charge(None, 0);
    let refusal = host.budgets.check(&parent).unwrap_err();
    assert_eq!(
        (refusal.code, refusal.message.as_str()),
        (
            Code::BudgetExceeded,
            "its time budget of 1m is used up; raise it with `ramet vm budget parent time=LIMIT`"
        )
    );

    usages[0].set_paused(true);
    advance(Duration::from_secs(100)).await;
    usages[0].charge(None, 0);
    assert_eq!(host.used(&parent, Time), 60_000);
}

#[tokio::test(start_paused = true)]
async fn the_next_daemon_charges_once_what_a_process_used_while_none_ran() {
    let host = Accounts::new();
    let vm = host.add("a", None);
    host.set(&vm, "cpu=1h").await;
    let usage = host.open_usage(&vm).await;
    usage.charge(Some((&status(10, 1000), 500)), 0);
    usage.save_durably().await.unwrap();
    // This is never stored.
    usage.charge(Some((&status(10, 1500), 600)), 0);
    advance(Duration::from_secs(3600)).await;

    let host = Accounts::at(host.site);
    let usage = host.open_usage(&vm).await;
    usage.charge(Some((&status(10, 4000), 9000)), 0);
    assert_eq!([Cpu, Network].map(|kind| host.used(&vm, kind)), [9000, 4000]);
    assert_eq!(host.used(&vm, Time) / 3_600_000, 1);
}

#[tokio::test]
async fn a_process_that_is_older_than_its_budget_is_charged_from_then_on() {
    let host = Accounts::new();
    let vm = host.add("a", None);
    host.set(&vm, "cpu=1s").await;
    let vmm = host.vmm(&vm).await;
    host.site.simulator.set_agent(
        &vm.folder,
        |request| matches!(request, Request::Connect { .. }),
        |_, stream| stream.join(io::join(&[0; 300][..], io::sink())),
    );
    let tunnel = vmm.guest(&vm).connect(NonZeroU16::MIN).await.unwrap();
    tunnel.carry(io::join(io::empty(), io::sink())).await.unwrap();
    let usage = ProcessUsage::open(host.budgets.account(&vm.id).unwrap().unwrap(), &vm, &vmm, true);
    usage.charge(Some((&status(10, 1000), 5000)), 300);
    usage.charge(Some((&status(10, 1020), 5010)), 303);
    assert_eq!([Cpu, Network].map(|kind| host.used(&vm, kind)), [10, 23]);
    assert!(ramet_base::proc::cpu_millis(std::process::id()).is_some());
}

#[tokio::test]
async fn requests_at_once_never_pass_a_count_and_only_one_beyond_it_uses_the_budget_up() {
    let host = Accounts::new();
    let vm = host.add("a", None);
    host.set(&vm, "commands=25,forks=3").await;
    let usage = host.open_usage(&vm).await;
    let reached = || host.budgets.describe(&vm.id).unwrap().reached;
    let taken: Vec<Reservation> = std::thread::scope(|scope| {
        let take = || (0..10).filter_map(|_| usage.reserve_command().ok()).collect::<Vec<_>>();
        [(); 8].map(|()| scope.spawn(take)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!((taken.len(), reached()), (25, None), "any of them may still fail");
    taken.into_iter().skip(1).for_each(Reservation::keep);
    usage.reserve_command().unwrap().keep();
    assert_eq!((host.used(&vm, Commands), reached()), (25, None));

    let fork = |count| host.budgets.reserve_forks(&vm, count).map(Option::unwrap);
    assert!(fork(4).err().unwrap().message.contains("has 3 left, not 4"));
    drop(fork(3).unwrap());
    fork(3).unwrap().keep();
    assert_eq!((host.used(&vm, Forks), reached()), (3, None));
    assert!(fork(1).is_err() && usage.reserve_command().is_err());
    assert_eq!(host.set(&vm, "commands=26").await.reached, Some(Forks));
    assert_eq!(host.set(&vm, "forks=4").await.reached, None);
    let events = host.site.database.events(Some(vm.id.as_str()), 0, 100, true).unwrap().events;
    assert_eq!(events.iter().filter(|event| event.kind == EventKind::BudgetReached).count(), 1);
}

#[tokio::test]
async fn a_later_budget_covers_earlier_forks_that_have_none_and_not_the_parent() {
    let host = Accounts::new();
    let root = host.add("root", None);
    let [given, sibling] = ["given", "sibling"].map(|name| host.add(name, Some(&root)));
    let [child, apart] = ["child", "apart"].map(|name| host.add(name, Some(&given)));
    let grandchild = host.add("grandchild", Some(&child));
    let under_apart = host.add("b", Some(&apart));
    assert_eq!(host.set_by_engine(&root, "none").await, Budget::default());
    host.set_by_engine(&apart, "time=1h").await;
    host.set_by_engine(&given, "time=2h").await;
    let id = |vm: &VmRecord| host.budgets.describe(&vm.id).and_then(|budget| budget.id);
    assert_eq!([&root, &sibling].map(id), [None, None]);
    assert_eq!([&given, &child, &grandchild].map(id), [(); 3].map(|()| Some(given.id.clone())));
    assert_eq!(id(&under_apart), Some(apart.id));
    host.set_by_engine(&grandchild, "time=3h").await;
    assert_eq!(host.budgets.describe(&given.id).unwrap().limits.time_seconds, Some(Span(10_800_000)));
}

#[tokio::test]
async fn a_budget_lasts_while_any_of_its_vms_exists_or_can_be_recreated() {
    let host = Accounts::new();
    let database = &host.site.database;
    let parent = host.add("parent", None);
    host.set_by_engine(&parent, "forks=9").await;
    let child = VmRecord { recipe: Some("{}".into()), ..host.add("child", Some(&parent)) };
    let failed = VmRecord { parent_id: Some(parent.id.clone()), ..samples::vm("failed") };
    database.add_vms(from_ref(&failed)).unwrap();
    database.abandon_vms(from_ref(&failed)).unwrap();
    [&parent, &child].iter().for_each(|vm| database.delete_vm(vm, None).unwrap());
    // A rebuild that fails.
    database.add_vms(from_ref(&child)).unwrap();
    database.abandon_vms(from_ref(&child)).unwrap();
    assert_eq!(
        [&parent, &failed, &child].map(|vm| host.budgets.describe(&vm.id).is_some()),
        [false, false, true]
    );
    database.forget_recipe(child.id.as_str()).unwrap();
    assert_eq!(database.ledger(&parent.id).unwrap(), None);
}

#[tokio::test]
async fn a_vm_that_its_budget_holds_is_not_evicted_until_the_raise() {
    let host = Accounts::new();
    let vm = host.add("a", None);
    assert_eq!(host.set_by_engine(&vm, "cost=0").await.reached, Some(Cost));
    host.site.database.set_held(&vm.id, true).unwrap();
    host.set_by_engine(&vm, "time=1h").await;
    assert!(order_of_eviction(&host.site.database).is_empty());
    host.set_by_engine(&vm, "cost=1").await;
    assert_eq!(order_of_eviction(&host.site.database), [vm.id.as_str()]);
}
