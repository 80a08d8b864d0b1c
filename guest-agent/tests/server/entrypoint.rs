use std::fs;

use ramet_guest::server::stop_entrypoint;
use ramet_protocol::agent::{ENTRYPOINT_ID, Entrypoint, Exec, Request};

use crate::{Agent, eventually};

impl Agent {
    fn greet(&self, exec: Exec) {
        let entrypoint = Entrypoint { exec, stop_signal: Some(libc::SIGUSR1) };
        self.connect().greet("vm", "name", Some(entrypoint), Default::default()).unwrap();
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    fn await_entrypoint(&self) -> (i32, Vec<u8>) {
        let mut client = self.connect();
        client.start(&Request::Attach { id: ENTRYPOINT_ID.into() }).unwrap();
        let output = client.finish().unwrap();
        (output.exit.exit_code, output.stderr)
    }
}

#[test]
fn an_entry_point_is_started_again_until_it_succeeds_and_not_by_later_greetings() {
    let agent = Agent::start();
    let exec = agent.shell("echo run >>log; [ $(wc -l <log) = 3 ]");
    agent.greet(exec.clone());
    eventually(|| agent.await_entrypoint().0 == 0);
    agent.greet(exec);
    assert_eq!((agent.await_entrypoint().0, &*agent.log()), (0, "run\nrun\nrun\n"));
}

#[test]
fn an_entry_point_that_cannot_start_says_why_and_does_not_fail_the_greeting() {
    let agent = Agent::start();
    agent.greet(Exec { user: Some("no-such".into()), ..Exec::default() });
    assert_eq!(agent.await_entrypoint(), (126, b"the guest has no user \"no-such\"\n".into()));
}

#[test]
fn a_shutdown_sends_the_stop_signal_and_waits_for_the_end() {
    let agent = Agent::start();
    agent
        .greet(agent.shell("trap 'sleep 0.2; echo saved >>log; exit 1' USR1; echo up >log; sleep 60 & wait"));
    eventually(|| agent.log() == "up\n");
    stop_entrypoint(agent.1.path());
    assert_eq!((&*agent.log(), agent.await_entrypoint().0), ("up\nsaved\n", 1));
}
