//! The daemon's side of calls, with the test in the agent's place.

use ramet_base::clock::unix_millis;
use ramet_base::error::Result;
use ramet_protocol::agent::{Answer, Call, CallId, Reply, Request, Wait};
use ramet_protocol::api::{BudgetKind, Code, EventKind, SignalVm, SignaledVm, Vm, VmState};
use ramet_protocol::limits::{GUEST_EVENT_RATE, MAX_SIGNAL_DATA_BYTES, MAX_SIGNALS, MAX_WAITS};
use ramet_sim::AgentStream;
use ramet_store::samples::refuse_events;
use ramet_store::{Attempt, VmRecord};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::host::{self, Host};

struct Guest {
    host: Host,
    vm: VmRecord,
    stream: AgentStream,
    /// Each connection on which the daemon has asked for calls.
    connections: mpsc::UnboundedReceiver<AgentStream>,
}

impl Guest {
    async fn new() -> Self {
        let host = Host::start("").await;
        let vm = host.add_vm("a", VmState::Running);
        let (sender, mut connections) = mpsc::unbounded_channel();
        host.simulator.set_agent(
            &vm.folder,
            |request| matches!(request, Request::Calls { .. }),
            move |_, stream| {
                std::future::ready(sender.send(stream).map_err(|_| std::io::ErrorKind::BrokenPipe.into()))
            },
        );
        host.start_vm("a").await.unwrap();
        let stream = connections.recv().await.unwrap();
        let mut guest = Self { host, vm, stream, connections };
        guest.say(Reply::Waits { ids: Vec::new() }).await;
        guest
    }

    /// Gives the VM a new process, of which the daemon has nothing in memory.
    async fn resume(&mut self, waits: &[CallId]) {
        self.host.engine.suspend("a").await.unwrap();
        self.host.start_vm("a").await.unwrap();
        self.stream = self.connections.recv().await.unwrap();
        self.say(Reply::Waits { ids: waits.into() }).await;
    }

    async fn say(&mut self, reply: Reply) {
        self.stream.reply(reply).await.unwrap();
    }

    async fn answer_to(&mut self, call: CallId) -> Answer {
        match self.stream.request().await.unwrap() {
            Request::Answer { id, answer } if id == call => answer,
            other => panic!("{other:?} is no answer to {call}"),
        }
    }

    async fn call(&mut self, id: CallId, call: Call) -> Answer {
        self.say(Reply::Call { id, call }).await;
        self.answer_to(id).await
    }

    /// The signal that is there for this wait.
    async fn poll(&mut self, id: CallId) -> Option<String> {
        match self.call(id, wait(Some(0))).await {
            Answer::Signal { data } => Some(data),
            Answer::TimedOut => None,
            other => panic!("{other:?}"),
        }
    }

    async fn begin_wait(&mut self, id: CallId) {
        self.say(Reply::Call { id, call: wait(None) }).await;
        self.call(0, Call::Ping).await;
    }

    async fn signal(&self, name: &str, data: &str, attempt: Option<Attempt>) -> Result<SignaledVm> {
        let signal = SignalVm { name: name.into(), data: Some(data.into()) };
        self.host.engine.signal("a", signal, attempt.unwrap_or_else(host::attempt)).await
    }

    fn events(&self, kind: EventKind) -> Vec<Option<String>> {
        let events = self.host.database.events(None, 0, 1000, true).unwrap().events;
        events.into_iter().filter(|event| event.kind == kind).map(|event| event.message).collect()
    }

    async fn described(&self) -> Vm {
        self.host.engine.inspect_vm("a").await.unwrap()
    }
}

fn wait(until: Option<u64>) -> Call {
    Call::Wait(Wait { name: "x".into(), until })
}

fn report(number: u64) -> Call {
    Call::Progress { percent: None, message: Some(number.to_string()) }
}

#[tokio::test(start_paused = true)]
async fn each_signal_goes_to_one_wait_in_order_and_a_request_that_is_tried_again_adds_none() {
    let mut guest = Guest::new().await;
    guest.begin_wait(u64::MAX).await;
    guest.resume(&[u64::MAX]).await;
    guest.begin_wait(u64::MAX).await;
    guest.begin_wait(2).await;
    assert_eq!(
        (guest.described().await.waiting_for, guest.events(EventKind::Waiting).len()),
        (vec!["x".into()], 2)
    );
    let attempt = Attempt::fresh().ok();
    for (name, data, attempt) in
        [("y", "", None), ("x", "1", attempt.clone()), ("x", "1", attempt), ("x", "2", None)]
    {
        guest.signal(name, data, attempt).await.unwrap();
    }
    assert_eq!(guest.answer_to(u64::MAX).await, Answer::Signal { data: "1".into() });
    assert_eq!(guest.answer_to(2).await, Answer::Signal { data: "2".into() });
    assert_eq!((guest.poll(3).await, guest.described().await.waiting_for), (None, vec![]));
    assert_eq!(guest.events(EventKind::Signaled), [None, None, None]);
}

#[tokio::test(start_paused = true)]
async fn a_signal_is_kept_until_the_guest_confirms_it_and_given_again_after_a_recovery() {
    let mut guest = Guest::new().await;
    assert!(!guest.signal("x", "yes", None).await.unwrap().awaited);
    let yes = Some("yes".to_owned());
    assert_eq!(guest.poll(1).await, yes);
    // The answer was lost.
    guest.resume(&[1]).await;
    assert_eq!((guest.poll(2).await, guest.poll(1).await), (None, yes.clone()));
    // Its caller had gone.
    guest.call(9, Call::EndWait { wait: 1, took: false }).await;
    assert_eq!(guest.poll(3).await, yes);
    // The guest rebooted.
    guest.resume(&[]).await;
    assert_eq!(guest.poll(4).await, yes);
    guest.call(9, Call::EndWait { wait: 4, took: true }).await;
    host::wait(1).await;
    for (checkpoint, expected) in [(unix_millis(), None), (0, yes)] {
        guest.host.database.untake_signals(&guest.vm.id, checkpoint).unwrap();
        guest.resume(&[]).await;
        assert_eq!(guest.poll(5).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_report_that_comes_twice_is_one_event_and_of_a_flood_the_last_is_one() {
    let mut guest = Guest::new().await;
    for id in [1, 2, 1, 2] {
        assert_eq!(guest.call(id, report(id)).await, Answer::Done);
    }
    assert_eq!(guest.events(EventKind::Progress), [Some("1".into()), Some("2".into())]);
    let last = u64::from(GUEST_EVENT_RATE.burst) * 3;
    for id in 3..=last {
        guest.call(id, report(id)).await;
    }
    assert_eq!(guest.described().await.progress.unwrap().message, Some(last.to_string()));
    while guest.events(EventKind::Progress).last() != Some(&Some(last.to_string())) {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    assert!(guest.events(EventKind::Progress).len() < last as usize);
}

#[tokio::test(start_paused = true)]
async fn what_is_over_a_limit_is_refused_and_a_deleted_vm_leaves_nothing() {
    let mut guest = Guest::new().await;
    let large = "x".repeat(MAX_SIGNAL_DATA_BYTES + 1);
    for (name, data) in [("", ""), ("a b", ""), ("-a", ""), (&large[..65], ""), ("y", &large)] {
        assert_eq!(guest.signal(name, data, None).await.unwrap_err().code, Code::BadRequest);
    }
    for index in 0..MAX_SIGNALS {
        guest.host.database.add_signal(&guest.vm.id, "y", "", &index.to_string()).unwrap();
    }
    assert!(guest.signal("y", "", None).await.unwrap_err().message.contains("256 signals"));
    for id in 1..=MAX_WAITS {
        guest.begin_wait(id as u64).await;
    }
    for call in [wait(Some(u64::MAX)), Call::Progress { percent: Some(101), message: None }, Call::Unknown] {
        assert!(matches!(guest.call(999, call).await, Answer::Failed(_)));
    }

    guest.call(1000, report(1)).await;
    guest.host.database.delete_vm(&guest.vm, None).unwrap();
    guest.call(1001, report(2)).await;
    let database = &guest.host.database;
    let vm = &guest.vm.id;
    assert_eq!((database.progress(vm).unwrap(), database.answer(vm, 1000).unwrap()), (None, None));
    assert_eq!((database.wait_count(vm).unwrap(), database.lend_signal(vm, 1, "y").unwrap()), (0, None));

    guest.stream.0.write_all(&[0, 0, 0, 1, 0]).await.unwrap();
    assert_eq!(guest.stream.0.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn no_secret_in_a_call_or_a_signals_name_is_shown_or_recorded() {
    let mut guest = Guest::new().await;
    guest.host.engine.set_secret("KEY", "hunter2").await.unwrap();
    guest.vm.settings.secrets.push("KEY".into());
    guest.host.database.save_vm(&guest.vm).unwrap();
    let at_the_cut = "x".repeat(ramet_protocol::limits::MAX_EVENT_MESSAGE_CHARS - 5) + "hunter2";
    guest.call(1, Call::Progress { percent: None, message: Some(at_the_cut) }).await;
    guest.call(2, Call::Spend { amount: "1".parse().unwrap(), note: Some("key hunter2".into()) }).await;
    guest
        .say(Reply::Call { id: 3, call: Call::Wait(Wait { name: "for-hunter2".into(), until: None }) })
        .await;
    guest.call(4, Call::Ping).await;
    let described = guest.described().await;
    assert_eq!(described.waiting_for, ["for-***"]);
    assert!(guest.signal("for-hunter2", "data", None).await.unwrap().awaited);
    assert_eq!(guest.answer_to(3).await, Answer::Signal { data: "data".into() });

    let events = guest.host.database.events(None, 0, 1000, true).unwrap().events;
    let all = serde_json::json!([described, events]).to_string();
    assert_eq!((all.matches("***").count(), all.contains("hunt")), (6, false), "{all}");
}

#[tokio::test(start_paused = true)]
async fn a_call_is_stored_with_its_event_and_its_answer_or_not_at_all() {
    let mut guest = Guest::new().await;
    let database = guest.host.database.clone();
    let vm = guest.vm.id.clone();
    let spend = || Call::Spend { amount: "2".parse().unwrap(), note: None };
    refuse_events(&database, true);
    for (id, call) in [(1, spend()), (2, report(2)), (3, wait(None))] {
        assert!(matches!(guest.call(id, call).await, Answer::Failed(_)));
        assert_eq!(database.answer(&vm, id).unwrap(), None);
    }
    assert_eq!((guest.described().await.progress, guest.described().await.waiting_for), (None, vec![]));

    let limits = serde_json::from_str(r#"{"cost": "5"}"#).unwrap();
    refuse_events(&database, false);
    guest.host.engine.change_budget("a", limits).await.unwrap();
    refuse_events(&database, true);
    let stored = || database.ledger(&vm).unwrap().unwrap().used(BudgetKind::Cost);
    assert!(matches!(guest.call(4, spend()).await, Answer::Failed(_)));
    assert_eq!((stored(), database.answer(&vm, 4).unwrap()), (0, None));
    refuse_events(&database, false);
    assert_eq!(guest.call(4, spend()).await, Answer::Done);
    assert_eq!((stored(), guest.events(EventKind::Spent).len()), (2_000_000_000, 1));
}
