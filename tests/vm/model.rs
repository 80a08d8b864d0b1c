//! Random verbs, several at once on each of several VMs, against a model of the state machine.
//!
//! The daemon may take verbs that come at once in any order. So after each burst there must be an
//! order in which the model gives every reply, ends in the listed state, and has the guest's mark.

use std::collections::BTreeSet;
use std::thread;

use ramet_tests::{Home, Mark, Random, id_of, ids_of};
use serde_json::{Value, json};

const BURST: usize = 3;
/// Of the snapshot that VMs are made from and rolled back to.
const FIRST_MARK: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Running,
    Suspended,
    Stopped,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Start,
    StartFromDisk,
    Suspend,
    Stop,
    Kill,
    Exec,
    Snapshot,
    Fork,
    Rollback,
    Delete,
}

/// Those that lead to a boot are drawn less often, because they take long.
const VERBS: &[(Verb, usize)] = &[
    (Verb::Start, 3),
    (Verb::StartFromDisk, 1),
    (Verb::Suspend, 5),
    (Verb::Stop, 1),
    (Verb::Kill, 1),
    (Verb::Exec, 3),
    (Verb::Snapshot, 2),
    (Verb::Fork, 2),
    (Verb::Rollback, 3),
    (Verb::Delete, 1),
];

#[derive(Clone, Debug, PartialEq, Eq)]
enum Outcome {
    Done,
    Snapshot {
        has_memory: bool,
    },
    Child(Mark),
    WrongState,
    NotFound,
    /// A command holds up no verb, so a later one can take its VM away.
    Interrupted,
    /// It was slow, and failed so that a kill or a delete could go ahead.
    Overtaken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Model {
    state: State,
    mark: Mark,
}

impl Model {
    fn first() -> Self {
        Self { state: State::Running, mark: Mark::both(FIRST_MARK) }
    }

    fn after(self, verb: Verb) -> (Self, Outcome) {
        let to = |state, mark| (Self { state, mark }, Outcome::Done);
        match (verb, self.state) {
            (Verb::Delete, _) => to(State::Deleted, Mark::default()),
            (_, State::Deleted) => (self, Outcome::NotFound),
            (Verb::Suspend | Verb::Exec, State::Stopped) => (self, Outcome::WrongState),
            (Verb::StartFromDisk, State::Suspended) => to(State::Running, self.mark.booted()),
            (Verb::Start | Verb::StartFromDisk | Verb::Exec, _) => to(State::Running, self.mark),
            (Verb::Suspend, _) => to(State::Suspended, self.mark),
            (Verb::Stop | Verb::Kill, _) => to(State::Stopped, self.mark.booted()),
            (Verb::Snapshot, state) => (self, Outcome::Snapshot { has_memory: state != State::Stopped }),
            (Verb::Fork, _) => (self, Outcome::Child(self.mark)),
            (Verb::Rollback, _) => (Self::first(), Outcome::Done),
        }
    }

    /// Where each order of the verbs that gives their outcomes ends.
    fn ends(self, burst: &[(Verb, Outcome)]) -> BTreeSet<Self> {
        let mut ends = BTreeSet::from_iter(burst.is_empty().then_some(self));
        for (index, (verb, outcome)) in burst.iter().enumerate() {
            let (next, expected) = self.after(*verb);
            let rest = [&burst[..index], &burst[index + 1..]].concat();
            let interrupts = |(verb, _): &(Verb, _)| {
                matches!(verb, Verb::Suspend | Verb::Stop | Verb::Kill | Verb::Rollback | Verb::Delete)
            };
            let was_cut = (outcome, &expected) == (&Outcome::Interrupted, &Outcome::Done);
            if *outcome == expected || was_cut && rest.iter().any(interrupts) {
                ends.extend(next.ends(&rest));
            }
            let overtakes = |(verb, _): &(Verb, _)| matches!(verb, Verb::Kill | Verb::Delete);
            if *outcome == Outcome::Overtaken && rest.iter().any(overtakes) {
                ends.extend(self.ends(&rest));
            }
        }
        ends
    }
}

fn perform(home: &Home, vm: &str, snapshot: &str, verb: Verb) -> Outcome {
    let (method, route, body) = match verb {
        Verb::Start => ("POST", "/start", json!({})),
        Verb::StartFromDisk => ("POST", "/start", json!({"discardMemory": true})),
        Verb::Suspend => ("POST", "/suspend", json!({})),
        Verb::Stop => ("POST", "/stop", json!({})),
        Verb::Kill => ("POST", "/kill", json!({})),
        Verb::Exec => ("POST", "/exec-await", json!({"command": ["true"]})),
        Verb::Snapshot => ("POST", "/snapshot", json!({})),
        Verb::Fork => ("POST", "/fork", json!({})),
        Verb::Rollback => ("POST", "/rollback", json!({ "snapshotId": snapshot })),
        Verb::Delete => ("DELETE", "", Value::Null),
    };
    let (status, reply) = home.api(method, &format!("/v1/vms/{vm}{route}"), body);
    match (status, verb, reply["code"].as_str()) {
        (200, Verb::Snapshot, _) => {
            home.call("DELETE", &format!("/v1/vms/snapshots/{}", id_of(&reply)), Value::Null);
            Outcome::Snapshot { has_memory: reply["hasMemory"] == true }
        }
        (200, Verb::Fork, _) => {
            let child = &ids_of(&reply["forks"])[0];
            let mark = home.swap_mark(child, u32::MAX);
            home.delete(child);
            Outcome::Child(mark)
        }
        // A guest that shuts down ends its commands first.
        (200, Verb::Exec, _) if reply["exitCode"] != 0 => Outcome::Interrupted,
        (200, ..) => Outcome::Done,
        (409, Verb::Exec, Some("VM_GONE")) => Outcome::Interrupted,
        (409, _, Some("VM_GONE")) => Outcome::Overtaken,
        (409, _, Some("WRONG_STATE")) => Outcome::WrongState,
        (404, _, Some("VM_NOT_FOUND")) => Outcome::NotFound,
        _ => panic!("{verb:?} of {vm} gave {status}: {reply}"),
    }
}

fn listed_state(home: &Home, vm: &str) -> State {
    match home.state(vm).as_str() {
        "running" => State::Running,
        "suspended" => State::Suspended,
        "stopped" => State::Stopped,
        "VM_NOT_FOUND" => State::Deleted,
        other => panic!("{vm} is {other}"),
    }
}

/// Works on one VM, and on a new one each time that is deleted.
fn follow(home: &Home, snapshot: &str, bursts: u32, mut random: Random) {
    let verbs: Vec<Verb> = VERBS.iter().flat_map(|(verb, weight)| [*verb].repeat(*weight)).collect();
    let create = || (home.make(json!({ "snapshotId": snapshot })), BTreeSet::from([Model::first()]));
    let (mut vm, mut models) = create();
    for number in (FIRST_MARK + 1..).take(bursts as usize) {
        let burst = thread::scope(|scope| {
            let vm = &vm;
            let calls = [(); BURST].map(|()| *random.pick(&verbs));
            let calls = calls.map(|verb| scope.spawn(move || (verb, perform(home, vm, snapshot, verb))));
            calls.map(|call| call.join().unwrap())
        });
        let state = listed_state(home, &vm);
        let mark = (state == State::Running).then(|| home.swap_mark(&vm, number));
        let story = format!("{vm}: {models:?}, then {burst:?}, then {state:?} with {mark:?}");
        eprintln!("{story}");
        let fits = |end: &Model| end.state == state && mark.is_none_or(|mark| mark == end.mark);
        models = models.iter().flat_map(|model| model.ends(&burst)).filter(fits).collect();
        assert!(!models.is_empty(), "no order explains {story}");
        match state {
            State::Running => models = [Model { state, mark: Mark::both(number) }].into(),
            State::Deleted => (vm, models) = create(),
            State::Suspended | State::Stopped => {}
        }
    }
    home.delete(&vm);
}

fn compare(vms: usize, bursts: u32, seed: u64) {
    let home = Home::fresh().without_seal_checks();
    let mut random = Random::seeded(seed);
    let first = home.boot(&[]);
    home.swap_mark(first.id(), FIRST_MARK);
    let snapshot = first.snapshot();
    drop(first);
    thread::scope(|scope| {
        for _ in 0..vms {
            let random = random.split();
            scope.spawn(|| follow(&home, &snapshot, bursts, random));
        }
    });
    home.ramet(&["snapshot", "delete", &snapshot]).ok();
    home.assert_no_orphans();
    home.assert_nothing_stored();
}

#[test]
fn a_few_concurrent_random_verbs_agree_with_the_model() {
    compare(2, 3, 5);
}

#[test]
#[ignore = "slow"]
fn many_concurrent_random_verbs_agree_with_the_model() {
    compare(3, 15, 6);
}

#[test]
fn the_model_accepts_only_what_some_order_explains() {
    let states = |burst: &[_]| Vec::from_iter(Model::first().ends(burst).iter().map(|end| end.state));
    let suspend = (Verb::Suspend, Outcome::Done);
    let kill = (Verb::Kill, Outcome::Done);
    assert_eq!(states(&[(Verb::Start, Outcome::Done), suspend.clone()]), [State::Running, State::Suspended]);
    assert_eq!(states(&[kill.clone(), suspend.clone()]), [State::Stopped]);
    assert_eq!(states(&[(Verb::Suspend, Outcome::WrongState), suspend]), []);
    assert_eq!(states(&[(Verb::Exec, Outcome::Interrupted), (Verb::Start, Outcome::Done)]), []);
    assert_eq!(states(&[(Verb::Fork, Outcome::Overtaken), kill.clone()]), [State::Stopped]);
    assert_eq!(states(&[(Verb::Fork, Outcome::Overtaken), (Verb::Stop, Outcome::Done)]), []);
    assert_eq!(states(&[(Verb::Fork, Outcome::Child(Mark::default())), kill]), []);
}
