//! Output that is still on its way when a command's shell exits.

use std::fs;

use ramet_protocol::agent::client::Output;
use ramet_protocol::agent::{Exec, Request, WindowSize};
use rustix::process::{getpid, set_child_subreaper};

use crate::Agent;

fn start() -> Agent {
    // A user other than root may be allowed to look only into its own descendants.
    set_child_subreaper(Some(getpid())).unwrap();
    Agent::start()
}

fn text(output: Output) -> (String, String) {
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn all_that_passes_through_a_filter_arrives_on_both_streams() {
    let agent = start();
    for redirection in [
        "exec > >(tee log) 2> >(tee errors >&2)",
        "exec > >(sleep 1; cat) 2> >(cat | (sleep 1; cat) >&2)",
        "exec > >(while read -r line; do sleep 0.3; echo $line; done)",
        "mkfifo pipe; (sleep 1; cat) <pipe & exec >pipe",
        // The job keeps the filter's input open, so the filter never finishes.
        "exec > >(sleep 1; cat); sleep 20 & :",
    ] {
        let output = agent.run(&format!("{redirection}; seq 3; echo warning >&2; exit 7"));
        assert_eq!(output.exit.exit_code, 7);
        assert_eq!(text(output), ("1\n2\n3\n".into(), "warning\n".into()), "{redirection}");
    }
}

#[test]
fn a_filter_outlives_the_shell_on_a_terminal_and_in_a_session() {
    let agent = start();
    let exec = agent.shell("exec > >(sleep 0.5; cat); echo late");
    let tty = Some(WindowSize { rows: 24, cols: 80 });
    for (request, expected) in [
        (Request::Exec(Exec { tty, ..exec.clone() }), "late\r\n"),
        (Request::Session(Exec { stdin: true, ..exec }), "late\n"),
    ] {
        let mut client = agent.connect();
        client.start(&request).unwrap();
        assert_eq!(text(client.finish().unwrap()).0, expected);
    }
}

/// Each job prints after two seconds, which is within the shortest wait, so a wait shows in the output.
#[test]
fn a_background_job_is_not_waited_for_whatever_it_reads() {
    let agent = start();
    for job in [
        "(sleep 2; echo late) &",
        "(sleep 2; echo late) | cat &",
        "(sleep 2; echo late) <&0 &",
        "exec > >(tee log); (sleep 2; echo late) &",
        "yes | sh -c 'sleep 2; echo late' &",
        "true && yes | while read -r _; do sleep 2; echo late; break; done &",
    ] {
        let exec = Exec { stdin: true, ..agent.shell(&format!("{job} echo hi")) };
        assert_eq!(text(agent.connect().exec(exec).unwrap()).0, "hi\n", "{job}");
    }
}

#[test]
fn a_timeout_ends_a_filter_that_never_finishes() {
    let agent = start();
    let exec = Exec { timeout_ms: Some(2000), ..agent.shell("exec > >(cat; sleep 300); echo hi") };
    let output = agent.connect().exec(exec).unwrap();
    assert_eq!((output.exit.timed_out, &*output.stdout), (true, &b"hi\n"[..]));
}

#[test]
fn a_shell_that_runs_a_job_is_hung_up_with_its_terminal() {
    let agent = start();
    let script = "set -m; trap 'echo hung >note; exit' HUP; sh -c 'echo up; exec sleep 300'";
    let tty = Some(WindowSize { rows: 24, cols: 80 });
    let mut client = agent.connect();
    client.start(&Request::Session(Exec { tty, ..agent.shell(script) })).unwrap();
    client.receive().unwrap();
    drop(client);
    crate::eventually(|| fs::read(agent.path("note")).is_ok_and(|note| note == b"hung\n"));
}
