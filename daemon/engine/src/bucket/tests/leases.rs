use futures_util::future::join_all;
use ramet_protocol::api::{EventKind, PullVm, PushVm, SignalVm, Vm};

use ramet_store::Attempt;

use super::*;
use crate::bucket::{replicate, vms};

impl Host {
    pub(super) async fn hand_over(&self, id: &VmId) -> Result<()> {
        self.engine.push_vm(id.as_str(), PushVm::default()).await.map(drop)
    }

    async fn take(&self, id: &VmId, force: bool) -> Result<Vm> {
        self.engine.pull_vm(id.as_str(), PullVm { force }).await
    }

    /// What every start of a process asks first.
    pub(super) async fn may_start(&self, id: &VmId) -> Result<()> {
        self.core.buckets.claim_lease(&self.vm(id), false).await
    }

    fn fingerprint(&self, id: &VmId) -> String {
        fingerprint(&self.core.home.vm_paths(&self.vm(id).folder).dir)
    }

    async fn delete(&self, id: &VmId) {
        self.engine.delete_vm(id.as_str(), false).await.unwrap();
        self.replicate().await;
    }

    async fn replicate(&self) {
        while replicate::step(&self.core).await.unwrap() {}
    }
}

fn hosts<const N: usize>(more: &str) -> [Host; N] {
    let objects = Arc::new(InMemory::new());
    std::array::from_fn(|at| Host::on(&objects, KEY, &format!("hostName = \"host-{at}\"\n{more}")))
}

#[tokio::test(flavor = "multi_thread")]
async fn of_daemons_that_race_for_a_vm_one_wins() {
    for _ in 0..5 {
        let [first, others @ ..] = hosts::<4>("");
        let id = first.add_vm();
        first.hand_over(&id).await.unwrap();
        let ends = join_all(others.iter().map(|host| host.take(&id, false))).await;
        assert_eq!(ends.iter().filter(|end| end.is_ok()).count(), 1);
        for (host, end) in others.iter().zip(ends) {
            if end.is_ok() {
                assert_eq!(host.fingerprint(&id), first.fingerprint(&id));
                assert_eq!(host.vm(&id).settings, first.vm(&id).settings);
                host.may_start(&id).await.unwrap();
            } else {
                assert_refused(end, Code::WrongState, "holds its lease");
                host.assert_nothing_stored();
            }
        }
        assert_refused(first.may_start(&id).await, Code::WrongState, "has moved to host-");
    }
}

#[tokio::test]
async fn a_start_takes_back_a_lease_that_nobody_wanted() {
    let [first, second] = hosts("");
    let id = first.add_vm();
    first.hand_over(&id).await.unwrap();
    first.may_start(&id).await.unwrap();
    assert_refused(second.take(&id, false).await, Code::WrongState, "host-0");
}

#[tokio::test]
async fn force_takes_a_held_lease_and_its_holder_finds_out() {
    let [first, second] = hosts("");
    let id = first.add_vm();
    first.hand_over(&id).await.unwrap();
    first.may_start(&id).await.unwrap();
    assert!(second.take(&id, true).await.unwrap().notices[0].contains("by force from host-0"));
    assert_refused(first.may_start(&id).await, Code::WrongState, "has moved to host-1");
    assert_refused(first.hand_over(&id).await, Code::WrongState, "has moved to host-1");
}

#[tokio::test]
async fn replication_hands_over_what_was_suspended_and_withdraws_what_was_deleted() {
    let [first, second] = hosts("replicate = true");
    let id = first.add_vm();
    first.core.buckets.queue.hand_over(&id).await;
    first.replicate().await;
    second.take(&id, false).await.unwrap();

    second.delete(&id).await;
    assert_refused(first.may_start(&id).await, Code::WrongState, "deleted there");
}

#[tokio::test]
async fn a_budget_and_its_use_go_with_a_vm_and_come_back() {
    let [first, second] = hosts("");
    let id = first.add_vm();
    let set = async |host: &Host, limits: &str| {
        host.engine.change_budget(id.as_str(), limits.parse().unwrap()).await.unwrap()
    };
    let fork = |host: &Host, count| host.core.budgets.reserve_forks(&host.vm(&id), count);
    set(&first, "forks=3").await;
    fork(&first, 2).unwrap().unwrap().keep();
    first.hand_over(&id).await.unwrap();
    second.take(&id, false).await.unwrap();
    assert_refused(fork(&second, 2), Code::BudgetExceeded, "of 3 has 1 left");

    set(&second, "forks=9").await;
    fork(&second, 3).unwrap().unwrap().keep();
    second.hand_over(&id).await.unwrap();
    first.take(&id, false).await.unwrap();
    assert_refused(fork(&first, 5), Code::BudgetExceeded, "of 9 has 4 left");
}

#[tokio::test]
async fn signals_go_with_a_vm_and_its_guest_can_tell_that_it_has_moved() {
    let [first, second] = hosts("");
    let id = first.add_vm();
    first.core.database.add_signal(&id, "approval", "yes", "request").unwrap();
    first.hand_over(&id).await.unwrap();
    second.take(&id, false).await.unwrap();
    assert_eq!(second.core.database.untaken_signals(&id).unwrap(), [("approval".into(), "yes".into())]);
    assert_ne!(second.vm(&id).folder, first.vm(&id).folder);
    let signal = SignalVm { name: "late".into(), data: None };
    let sent = first.engine.signal(id.as_str(), signal, Attempt::fresh().unwrap()).await;
    assert_refused(sent, Code::WrongState, "has moved to host-1");
}

#[tokio::test]
async fn a_delete_leaves_a_vm_in_the_bucket_only_if_it_was_pushed() {
    for is_pushed in [false, true] {
        let [host] = hosts("replicate = true");
        let id = host.add_vm();
        host.core.buckets.queue.hand_over(&id).await;
        host.replicate().await;
        if is_pushed {
            host.hand_over(&id).await.unwrap();
        }
        host.delete(&id).await;
        let left = host.core.buckets.own_bucket().await.unwrap().lease(&id).await.unwrap();
        assert_eq!(left.map(|(lease, _)| lease.saved.is_some()), is_pushed.then_some(true));
    }
}

#[tokio::test]
async fn no_move_is_left_without_its_event() {
    let [first, second] = hosts("");
    let id = first.add_vm();
    let moves = |host: &Host| {
        let events = host.core.database.events(Some(id.as_str()), 0, 100, true).unwrap().events;
        events.iter().filter(|event| event.kind == EventKind::Moved).count()
    };
    samples::refuse_events(&first.core.database, true);
    let options = vms::SaveOptions { hand_over: true, is_push: true, ..vms::SaveOptions::default() };
    assert!(vms::save(&first.core, &id, options).await.is_err());
    samples::refuse_events(&first.core.database, false);
    for _restart in 0..2 {
        replicate::resume(&first.core).unwrap();
        first.replicate().await;
        assert_eq!(moves(&first), 1);
    }
    // It was pushed, so it stays in the bucket.
    first.delete(&id).await;

    samples::refuse_events(&second.core.database, true);
    assert!(second.take(&id, false).await.is_err());
    assert!(second.may_start(&id).await.is_err());
    samples::refuse_events(&second.core.database, false);
    second.take(&id, false).await.unwrap();
    second.may_start(&id).await.unwrap();
    assert_eq!(moves(&second), 1);
}
