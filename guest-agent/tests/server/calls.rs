//! Calls, with the test in the daemon's place.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::{fs, io};

use ramet_guest::call_client::CallClient;
use ramet_guest::generation::Status;
use ramet_protocol::agent::client::Client;
use ramet_protocol::agent::{Answer, Call, CallId, Instance, Notices, Origin, Reply, Request, Wait, frame};
use ramet_protocol::limits::{MAX_CALLERS, MAX_QUEUED_CALLS, MAX_SIGNAL_DATA_BYTES};

use crate::{Agent, eventually};

struct Daemon {
    client: Client,
    waits: Vec<CallId>,
}

impl Agent {
    fn greet_as(&self, vm: &str, instance: &str, parent: Option<&str>) -> Client {
        let mut client = self.connect();
        let instance =
            Instance { has_booted: false, id: instance.into(), forked_from: parent.map(Into::into) };
        client.greet(vm, "name", None, instance).unwrap();
        client
    }

    fn attend(&self, vm: &str, instance: &str, parent: Option<&str>) -> Daemon {
        let mut client = self.greet_as(vm, instance, parent);
        match client.request(&Request::Calls { notices: Notices::new() }).unwrap() {
            Reply::Waits { ids } => Daemon { client, waits: ids },
            other => panic!("{other:?}"),
        }
    }

    fn call_with<T: Send + 'static>(&self, ask: fn(CallClient) -> io::Result<T>) -> JoinHandle<T> {
        let caller = CallClient::within(&self.1);
        thread::spawn(move || ask(caller).unwrap())
    }

    fn send(&self, bytes: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(self.1.path().join("calls.sock")).unwrap();
        let _ = stream.write_all(bytes);
        stream
    }
}

impl Daemon {
    fn hear(&mut self) -> (CallId, Call) {
        match self.client.receive().unwrap().message().unwrap() {
            Reply::Call { id, call } => (id, call),
            other => panic!("{other:?}"),
        }
    }

    fn answer(&mut self, id: CallId, answer: Answer) {
        self.client.send(&Request::Answer { id, answer }).unwrap();
    }
}

#[test]
fn the_generation_changes_with_a_fork_or_a_restore_and_not_with_a_resume() {
    let agent = Agent::start();
    let mut last = String::new();
    for (vm, instance, parent, origin) in [
        ("a", "a", None, Some(Origin::Booted)),
        ("a", "a", None, None),
        ("b", "b", Some("a"), Some(Origin::Forked)),
        ("b", "b", Some("a"), None),
        ("b", "b.1", None, Some(Origin::Restored)),
        ("c", "c", None, Some(Origin::Restored)),
        // A fork of `a` takes over the state of `c`.
        ("d", "d.1", Some("a"), Some(Origin::Restored)),
    ] {
        agent.greet_as(vm, instance, parent);
        let status = Status::read(agent.1.path()).unwrap();
        assert_eq!(Some(status.origin).filter(|_| status.generation != last), origin, "{instance}");
        last = status.generation;
        assert_eq!(fs::read_to_string(agent.1.path().join("generation")).unwrap(), format!("{last}\n"));
    }
}

#[test]
fn a_call_is_sent_again_after_a_resume_and_holds_up_no_other() {
    let agent = Agent::start();
    let checkpoint = agent.call_with(|caller| caller.checkpoint(Some("x")));
    let first = agent.attend("a", "a", None).hear();
    let mut daemon = agent.attend("a", "a", None);
    assert_eq!(daemon.hear(), first);
    let progress = agent.call_with(|caller| caller.progress(&["5%"]));
    let (id, call) = daemon.hear();
    assert_eq!(call, Call::Progress { percent: Some(5), message: None });
    daemon.answer(id, Answer::Done);
    progress.join().unwrap();
    daemon.answer(first.0, Answer::Checkpointed { id: "snap".into() });
    assert_eq!(checkpoint.join().unwrap(), "snap");
}

#[test]
fn a_fork_repeats_no_call_of_its_parent_and_waits_anew() {
    let agent = Agent::start();
    let mut parent = agent.attend("a", "a", None);
    let checkpoint = agent.call_with(|caller| caller.checkpoint(None));
    parent.hear();
    let wait = agent.call_with(|caller| caller.wait("x", None));
    let (old, call) = parent.hear();

    let mut fork = agent.attend("b", "b", Some("a"));
    assert_eq!(checkpoint.join().unwrap(), "forked");
    let (new, again) = fork.hear();
    assert!(again == call && new != old && fork.waits == [new]);
    let data = "\0".repeat(MAX_SIGNAL_DATA_BYTES);
    fork.answer(new, Answer::Signal { data: data.clone() });
    assert!(wait.join().unwrap() == Some(data));
    assert_eq!(fork.hear().1, Call::EndWait { wait: new, took: true });
    // Until the daemon confirms that, it must not give the signal to another.
    assert_eq!(agent.attend("b", "b", Some("a")).waits, [new]);
}

#[test]
fn a_wait_sets_an_alarm_and_gives_its_signal_back_if_its_caller_has_gone() {
    let agent = Agent::start();
    let mut daemon = agent.attend("a", "a", None);
    let alarm = || match agent.connect().request(&Request::WakeRequests).unwrap() {
        Reply::WakeRequests(requests) => requests.wake_at,
        other => panic!("{other:?}"),
    };
    let caller =
        agent.send(&frame::message(&Call::Wait(Wait { name: "x".into(), until: Some(7001) })).unwrap());
    let (wait, _) = daemon.hear();
    assert_eq!(alarm(), Some(8));
    drop(caller);
    assert_eq!((daemon.hear().1, alarm()), (Call::EndWait { wait, took: false }, None));
}

#[test]
fn with_no_daemon_the_newest_reports_are_kept_in_order_and_nobody_waits_for_long() {
    let agent = Agent::start();
    agent.greet_as("a", "a", None);
    let caller = CallClient::within(&agent.1);
    let report = |number: usize| Call::Progress { percent: None, message: Some(number.to_string()) };
    for number in 0..MAX_QUEUED_CALLS + 9 {
        assert_eq!(caller.call(&report(number), None).unwrap(), Answer::NoDaemon);
    }
    assert_eq!(caller.status().unwrap().origin, Origin::Booted);
    let mut daemon = agent.attend("a", "a", None);
    (9..MAX_QUEUED_CALLS + 9).for_each(|number| assert_eq!(daemon.hear().1, report(number)));
}

#[test]
fn a_copy_that_is_greeted_late_never_shows_the_originals_generation() {
    let agent = Agent::start();
    drop(agent.attend("a", "a", None));
    let status = agent.call_with(|caller| caller.status());
    // This returns once those who can do without a daemon have stopped waiting.
    assert_eq!(CallClient::within(&agent.1).call(&Call::Budget, None).unwrap(), Answer::NoDaemon);
    let mut daemon = agent.attend("b", "b", Some("a"));
    let (ping, _) = daemon.hear();
    daemon.answer(ping, Answer::Done);
    assert_eq!(status.join().unwrap().origin, Origin::Forked);
}

#[test]
fn bad_callers_and_too_many_are_turned_away() {
    let agent = Agent::start();
    let _daemon = agent.attend("a", "a", None);
    let forged = frame::message(&Call::EndWait { wait: 1, took: false }).unwrap();
    for bytes in
        [&b"GET / HTTP/1.1\r\n"[..], &frame::data(b"x"), &frame::data(&[0; 50_000])[..40_000], &forged]
    {
        assert_eq!(agent.send(bytes).read(&mut [0]).unwrap_or(0), 0);
    }
    let _silent: Vec<_> = (0..MAX_CALLERS).map(|_| agent.send(b"")).collect();
    let error = CallClient::within(&agent.1).checkpoint(None).unwrap_err();
    assert!(error.to_string().contains("256 programs"), "{error}");
    assert_eq!(agent.run("echo fine").stdout, b"fine\n");
}

#[test]
fn a_notice_is_a_file_until_the_daemon_drops_it() {
    let agent = Agent::start();
    let file = agent.1.path().join("notices/budget");
    let notices = Notices::from([("budget".into(), "spent".into())]);
    agent.attend("a", "a", None).client.send(&Request::Notices { notices }).unwrap();
    eventually(|| fs::read(&file).is_ok_and(|text| text == b"spent\n"));
    agent.attend("a", "a", None);
    assert!(!file.exists());
}
