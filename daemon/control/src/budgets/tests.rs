use std::slice::from_ref;
use std::time::Duration;

use ramet_protocol::amount::{Money, Span};
use ramet_protocol::api::BudgetKind::{Commands, Cost, Cpu, Forks, Network, Time};
use ramet_protocol::api::{Code, EventKind, VmState};
use ramet_protocol::size::GIB;
use tokio::time::advance;

use super::account::Save;
use super::book::{Reading, Use};
use super::*;
use crate::config::Config;
use crate::database::tests::vm;
use crate::home::Home;
use crate::life::admission::admit;
use crate::listen::Access;

fn open(home: &tempfile::TempDir) -> Arc<Daemon> {
    let access = Access { url: "http://127.0.0.1:1".into(), api_key: "key".into() };
    Daemon::open(Home::at(home.path()).unwrap(), access, false, Config::default()).unwrap()
}

fn fresh() -> (tempfile::TempDir, Arc<Daemon>) {
    let home = tempfile::tempdir().unwrap();
    let daemon = open(&home);
    (home, daemon)
}

fn add(daemon: &Daemon, name: &str, parent: Option<&VmRecord>) -> VmRecord {
    let vm = VmRecord { state: VmState::Stopped, parent_id: parent.map(|vm| vm.id.clone()), ..vm(name) };
    daemon.database.add_vms(from_ref(&vm)).unwrap();
    daemon.database.finish_vms(from_ref(&vm)).unwrap();
    vm
}

async fn set(daemon: &Arc<Daemon>, vm: &VmRecord, words: &str) -> Budget {
    change(daemon.clone(), vm.id.to_string(), words.parse().unwrap()).await.unwrap()
}

fn used(daemon: &Daemon, vm: &VmRecord, kind: BudgetKind) -> u64 {
    daemon.describe_budget(&vm.id).unwrap().used.get(kind).unwrap()
}

fn open_tab(daemon: &Arc<Daemon>, vm: &VmRecord, pid: u32) -> Tab {
    Tab::open(daemon.account(&vm.id).unwrap().unwrap(), vm, pid, 0, false)
}

fn reading(runner: u32, cpu_millis: u64, network_bytes: u64) -> Option<Reading> {
    Some(Reading { runner, cpu_millis, network_bytes, earlier_bytes: 0 })
}

fn book(words: &str) -> Book {
    let mut book = Book::default();
    book.change(&words.parse().unwrap());
    book
}

#[tokio::test]
async fn what_a_guest_moved_after_its_last_reading_is_charged_once_at_its_reboot_or_its_end() {
    let (_home, daemon) = fresh();
    let vm = add(&daemon, "vm", None);
    give(&daemon, &vm.id, &"network=1G".parse().unwrap()).unwrap();
    let tab = open_tab(&daemon, &vm, 1);
    tab.charge(reading(10, 0, 1000), 0);
    let after_reboot = Reading { runner: 11, cpu_millis: 0, network_bytes: 20, earlier_bytes: 5000 };
    [after_reboot; 2].into_iter().for_each(|reading| tab.charge(Some(reading), 0));
    assert_eq!(used(&daemon, &vm, Network), 5020);
    tab.take_in_last(Some(5300));
    assert_eq!(used(&daemon, &vm, Network), 5300);
}

#[test]
fn cost_is_the_same_in_any_number_of_steps_and_never_overflows() {
    let toml = "[rates]\nvcpuHour = 0.1\nmemoryGibHour = '0.000000007'\ncpuHour = 1\nnetworkGib = 0.09";
    let (rates, mut book) = (Config::parse(toml).unwrap().rates, Book::default());
    let step = Use { cpus: 3, memory_bytes: 2 * GIB, running_millis: 36, cpu_millis: 18, network_bytes: 0 };
    (0..100_000).for_each(|_| book.charge(step, &rates));
    (0..1 << 15).for_each(|_| book.charge(Use { network_bytes: 1 << 15, ..Use::default() }, &rates));
    assert_eq!(Money(book.used(Cost)).to_string(), "0.890000014");

    let (most, rate) = (u64::MAX, Money(u64::MAX));
    let all =
        Use { cpus: 32, memory_bytes: most, running_millis: most, cpu_millis: most, network_bytes: most };
    book.charge(all, &Rates { vcpu_hour: rate, memory_gib_hour: rate, cpu_hour: rate, network_gib: rate });
    book.spend(rate);
    assert_eq!([Time, Cpu, Network, Cost].map(|kind| book.used(kind)), [most; 4]);
}

#[test]
fn a_wrong_rate_is_refused_by_name() {
    for (toml, words) in
        [("rates.cpuHour = -1", "rates.cpuHour: \"-1\""), ("rates.gpu = 1", "unknown key `gpu`")]
    {
        let message = Config::parse(toml).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_priced_network_stops_where_the_money_does() {
    let rates = Rates { network_gib: "2".parse().unwrap(), ..Rates::default() };
    let mut book = book("cost=1");
    assert_eq!((book.network_left(&Rates::default()), book.network_left(&rates)), (None, Some(GIB / 2)));
    book.charge(Use { network_bytes: GIB / 2, ..Use::default() }, &rates);
    book.settle(0);
    assert_eq!((book.network_left(&rates), book.reached().unwrap().kind), (Some(0), Cost));
}

#[test]
fn the_grace_period_starts_once_and_ends_only_when_every_limit_is_raised() {
    let mut book = book("time=10s,cpu=1s,grace=5s");
    let mut after = |now, words: &str, running_millis, cpu_millis| {
        book.change(&words.parse().unwrap());
        book.charge(Use { running_millis, cpu_millis, ..Use::default() }, &Rates::default());
        book.settle(now);
        book.reached().map(|reached| (reached.kind, reached.deadline))
    };
    assert_eq!(after(1000, "forks=none", 9999, 999), None);
    assert_eq!(after(2000, "forks=none", 1, 0), Some((Time, 7000)));
    assert_eq!(after(3000, "time=1h", 0, 1), Some((Cpu, 7000)));
    assert_eq!(after(4000, "cpu=none", 0, 0), None);
    assert_eq!(after(9000, "time=1s", 0, 0), Some((Time, 14_000)));
}

#[tokio::test(start_paused = true)]
async fn forks_share_their_use_and_a_reboot_or_a_late_reading_refunds_none() {
    let (_home, daemon) = fresh();
    let parent = add(&daemon, "parent", None);
    give(&daemon, &parent.id, &"time=1m".parse().unwrap()).unwrap();
    let child = add(&daemon, "child", Some(&parent));
    let tabs = [open_tab(&daemon, &parent, 1), open_tab(&daemon, &child, 2)];
    advance(Duration::from_secs(20)).await;
    tabs[0].charge(reading(10, 500, 1000), 7);
    tabs[0].charge(reading(10, 400, 900), 5);
    tabs[0].charge(reading(11, 100, 200), 7);
    tabs[1].charge(reading(20, 50, 0), 0);
    assert_eq!([Time, Cpu, Network].map(|kind| used(&daemon, &parent, kind)), [40_000, 650, 1207]);

    tabs[1].close(0);
    daemon.database.delete_vm(&child, None).unwrap();
    advance(Duration::from_millis(19_999)).await;
    tabs.iter().for_each(|tab| tab.charge(None, 0));
    assert!(admit(&daemon, from_ref(&parent)).await.is_ok());
    advance(Duration::from_millis(1)).await;
    tabs[0].charge(None, 0);
    let refusal = admit(&daemon, from_ref(&parent)).await.err().unwrap();
    assert_eq!(
        (refusal.code, refusal.message.as_str()),
        (
            Code::BudgetExceeded,
            "its time budget of 1m is used up; raise it with `ramet vm budget parent time=LIMIT`"
        )
    );

    tabs[0].set_paused(true);
    advance(Duration::from_secs(100)).await;
    tabs[0].charge(None, 0);
    assert_eq!(used(&daemon, &parent, Time), 60_000);
}

#[tokio::test(start_paused = true)]
async fn the_next_daemon_charges_once_what_a_process_used_while_none_ran() {
    let (home, daemon) = fresh();
    let vm = add(&daemon, "a", None);
    give(&daemon, &vm.id, &"cpu=1h".parse().unwrap()).unwrap();
    let tab = open_tab(&daemon, &vm, 1);
    tab.charge(reading(10, 500, 1000), 0);
    tab.account
        .write(Save::Now, |state| state.book.marks.get_mut(&vm.folder).unwrap().unix_millis -= 3_600_000);
    // This is never stored.
    tab.charge(reading(10, 600, 1500), 0);
    drop((tab, daemon));

    let daemon = open(&home);
    let tab = open_tab(&daemon, &vm, 1);
    tab.charge(reading(10, 9000, 4000), 0);
    assert_eq!([Cpu, Network].map(|kind| used(&daemon, &vm, kind)), [9000, 4000]);
    assert_eq!(tab.account.read(|book| book.used(Time)) / 3_600_000, 1);
}

#[tokio::test]
async fn a_process_that_is_older_than_its_budget_is_charged_from_then_on() {
    let (_home, daemon) = fresh();
    let vm = add(&daemon, "a", None);
    set(&daemon, &vm, "cpu=1s").await;
    let tab = Tab::open(daemon.account(&vm.id).unwrap().unwrap(), &vm, 1, 300, true);
    tab.charge(reading(10, 5000, 1000), 300);
    tab.charge(reading(10, 5010, 1020), 303);
    assert_eq!([Cpu, Network].map(|kind| used(&daemon, &vm, kind)), [10, 23]);
    assert!(tab::cpu_millis(std::process::id()).is_some());
}

#[tokio::test]
async fn requests_at_once_never_pass_a_count_and_only_one_beyond_it_uses_the_budget_up() {
    let (_home, daemon) = fresh();
    let vm = add(&daemon, "a", None);
    set(&daemon, &vm, "commands=25,forks=3").await;
    let (tab, reached) = (open_tab(&daemon, &vm, 1), || daemon.describe_budget(&vm.id).unwrap().reached);
    let taken: Vec<Reservation> = std::thread::scope(|scope| {
        let take = || (0..10).filter_map(|_| tab.reserve_command().ok()).collect::<Vec<_>>();
        [(); 8].map(|()| scope.spawn(take)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!((taken.len(), reached()), (25, None), "any of them may still fail");
    taken.into_iter().skip(1).for_each(Reservation::keep);
    tab.reserve_command().unwrap().keep();
    assert_eq!((used(&daemon, &vm, Commands), reached()), (25, None));

    let fork = |count| reserve_forks(&daemon, &vm, count).map(Option::unwrap);
    assert!(fork(4).err().unwrap().message.contains("has 3 left, not 4"));
    drop(fork(3).unwrap());
    fork(3).unwrap().keep();
    assert_eq!((used(&daemon, &vm, Forks), reached()), (3, None));
    assert!(fork(1).is_err() && tab.reserve_command().is_err());
    assert_eq!(set(&daemon, &vm, "commands=26").await.reached, Some(Forks));
    assert_eq!(set(&daemon, &vm, "forks=4").await.reached, None);
    let events = daemon.database.events(Some(vm.id.as_str()), 0, 100, true).unwrap().events;
    assert_eq!(events.iter().filter(|event| event.kind == EventKind::BudgetReached).count(), 1);
}

#[tokio::test]
async fn a_later_budget_covers_earlier_forks_that_have_none_and_not_the_parent() {
    let (_home, daemon) = fresh();
    let root = add(&daemon, "root", None);
    let [given, sibling] = ["given", "sibling"].map(|name| add(&daemon, name, Some(&root)));
    let [child, apart] = ["child", "apart"].map(|name| add(&daemon, name, Some(&given)));
    let (grandchild, under_apart) =
        (add(&daemon, "grandchild", Some(&child)), add(&daemon, "b", Some(&apart)));
    assert_eq!(set(&daemon, &root, "none").await, Budget::default());
    set(&daemon, &apart, "time=1h").await;
    set(&daemon, &given, "time=2h").await;
    let id = |vm: &VmRecord| daemon.describe_budget(&vm.id).and_then(|budget| budget.id);
    assert_eq!([&root, &sibling].map(id), [None, None]);
    assert_eq!([&given, &child, &grandchild].map(id), [(); 3].map(|()| Some(given.id.clone())));
    assert_eq!(id(&under_apart), Some(apart.id));
    set(&daemon, &grandchild, "time=3h").await;
    assert_eq!(daemon.describe_budget(&given.id).unwrap().limits.time_seconds, Some(Span(10_800_000)));
}

#[tokio::test]
async fn a_budget_lasts_while_any_of_its_vms_exists_or_can_be_recreated() {
    let (_home, daemon) = fresh();
    let (database, parent) = (&daemon.database, add(&daemon, "parent", None));
    set(&daemon, &parent, "forks=9").await;
    let child = VmRecord { recipe: Some("{}".into()), ..add(&daemon, "child", Some(&parent)) };
    let failed = VmRecord { parent_id: Some(parent.id.clone()), ..vm("failed") };
    database.add_vms(from_ref(&failed)).unwrap();
    database.abandon_vms(from_ref(&failed)).unwrap();
    [&parent, &child].iter().for_each(|vm| database.delete_vm(vm, None).unwrap());
    // A rebuild that fails.
    database.add_vms(from_ref(&child)).unwrap();
    database.abandon_vms(from_ref(&child)).unwrap();
    assert_eq!(
        [&parent, &failed, &child].map(|vm| daemon.describe_budget(&vm.id).is_some()),
        [false, false, true]
    );
    database.forget_recipe(child.id.as_str()).unwrap();
    assert_eq!(database.book(&parent.id).unwrap(), None);
}

#[tokio::test]
async fn a_vm_that_its_budget_holds_is_not_evicted_until_the_raise() {
    let (_home, daemon) = fresh();
    let vm = add(&daemon, "a", None);
    assert_eq!(set(&daemon, &vm, "cost=0").await.reached, Some(Cost));
    daemon.database.set_held(&vm.id, true).unwrap();
    set(&daemon, &vm, "time=1h").await;
    assert!(crate::database::tests::order_of_eviction(&daemon.database).is_empty());
    set(&daemon, &vm, "cost=1").await;
    assert_eq!(crate::database::tests::order_of_eviction(&daemon.database), [vm.id.as_str()]);
}
