//! Terminals and background commands, which outlast their clients.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::process::ChildStdin;

use ramet_protocol::unix;
use ramet_tests::{Ended, Job, Vm, shared, wait_until};
use serde_json::{Value, json};
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

/// `ramet vm terminal`, and its keyboard.
pub struct TerminalClient(Job, ChildStdin);

impl TerminalClient {
    pub fn of(mut job: Job) -> Self {
        let keys = job.take_input();
        Self(job, keys)
    }

    fn join(vm: &Vm, args: &[&str]) -> Self {
        Self::of(vm.begin("terminal", args))
    }

    /// Types a line, and reads up to one that ends in `answer`.
    pub fn ask(&mut self, line: &str, answer: &str) {
        writeln!(self.1, "{line}").unwrap();
        self.see(answer);
    }

    fn see(&mut self, answer: &str) {
        while !self.0.line().ends_with(answer) {}
    }

    /// Its keyboard stays open meanwhile.
    pub fn end(self) -> Ended {
        self.0.finish()
    }

    fn leave(mut self) {
        self.1.write_all(b"\x1d").unwrap();
        self.0.finish().fails(0, "goes on");
    }
}

fn get(vm: &Vm, route: &str) -> Value {
    shared().get(&format!("/v1/vms/{}/{route}", vm.id()))
}

#[test]
fn a_terminal_is_joined_again_with_its_scrollback_after_a_suspend_and_in_a_fork() {
    let vm = shared().vm();
    let mut first = TerminalClient::join(&vm, &[]);
    first.ask("n=6; echo $TERM $((n * 7))", "xterm-256color 42");
    let mut second = TerminalClient::join(&vm, &["main"]);
    second.see("xterm-256color 42");
    second.ask("echo both $n", "both 6");
    first.see("both 6");
    assert_eq!(get(&vm, "pty/sessions")["sessions"][0]["attachedCount"], 2);
    second.leave();
    vm.begin("terminal", &[]).feed(b"echo piped $n\n".into()).finish().fails(0, "goes on");
    first.see("piped 6");

    vm.go_through(&["suspend"]);
    first.end().fails(125, "was suspended");
    let child = vm.fork();
    for (vm, number) in [(&child, 7), (&vm, 8)] {
        let mut client = TerminalClient::join(vm, &[]);
        client.see("both 6");
        client.ask(&format!("echo was $n; n={number}"), "was 6");
        writeln!(client.1, "exit $n").unwrap();
        client.end().exits(number);
    }
    let logs = get(&vm, "terminals/main/logs");
    assert!(logs["logs"].as_array().unwrap().contains(&json!({"line": "both 6"})), "{logs}");

    // The name is free again, for a new shell.
    let mut client = TerminalClient::join(&vm, &[]);
    client.ask("trap '' HUP; echo new${n}shell", "newshell");
    vm.attempt("terminal", &["--close"]).ok();
    client.end().exits(137);
    let listed = vm.attempt("terminals", &[]).ok();
    assert!(listed.lines().count() == 2 && listed.contains("main  exited 137"), "{listed}");
    vm.attempt("terminal", &["ghost", "--close"]).fails(1, "no terminal \"ghost\"");
    vm.attempt("terminal", &["a/b"]).fails(125, "cannot name a terminal");
}

#[test]
fn what_a_client_types_just_before_it_leaves_reaches_the_terminal() {
    let vm = shared().vm();
    let lines: String = (0..5000).map(|number| format!("line {number}\n")).collect();
    // The end of the input closes the WebSocket in order, and Ctrl-] does not.
    for (name, leave) in [("ended", ""), ("left", "\x1d")] {
        let mut client = TerminalClient::join(&vm, &[name]);
        client.ask(&format!("echo ready $((6 * 7)); head -n 5000 >/{name}; touch /{name}.done"), "ready 42");
        let TerminalClient(job, mut keys) = client;
        let typed = format!("{lines}{leave}");
        std::thread::spawn(move || keys.write_all(typed.as_bytes()));
        job.finish().fails(0, "goes on");
        wait_until("it has all lines", || vm.sh(&format!("ls /{name}*")).contains("done"));
        assert!(vm.sh(&format!("cat /{name}")) == lines.trim_end(), "{name}");
    }
}

#[test]
fn a_command_gets_the_input_of_a_client_that_never_heard_of_its_start() {
    let vm = shared().vm();
    let mut stream = unix::connect(&shared().path().join("ramet.sock")).unwrap();
    let headers = "Host: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                   Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    write!(stream, "GET /v1/vms/{}/exec HTTP/1.1\r\n{headers}\r\n\r\n", vm.id()).unwrap();
    BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty).unwrap();
    stream.shutdown(Shutdown::Read).unwrap();

    // The input and the output are each more than all buffers on the way hold.
    let mut socket = WebSocket::from_raw_socket(stream, Role::Client, None);
    let command = json!({ "command": "tee /copy; touch /done", "stdin": true });
    socket.send(Message::text(command.to_string())).unwrap();
    socket.send(Message::binary(vec![b'x'; 4_000_000])).unwrap();
    socket.send(Message::text(json!({ "type": "end" }).to_string())).unwrap();
    drop(socket);
    wait_until("its input has ended", || vm.sh("ls /").contains("done"));
    assert_eq!(vm.sh("wc -c </copy"), "4000000");
}

#[test]
fn a_detached_command_is_followed_later() {
    let vm = shared().vm();
    let id = vm.attempt("exec", &["--detach", "-i", "echo early; read word; echo $word >&2; exit 3"]).ok();
    let output = || get(&vm, &format!("commands/{id}"));
    wait_until("it has printed", || output()["stdout"] == "early\n");
    assert_eq!(output()["exitCode"], Value::Null);
    vm.go_through(&["suspend"]);
    let ended = vm.begin("exec", &["--attach", &id, "-i"]).feed(b"late\n".into()).finish();
    assert_eq!((ended.exits(3).as_str(), ended.stderr.as_str()), ("early", "late\n"));
    assert_eq!((&output()["exitCode"], &output()["stderr"]), (&json!(3), &json!("late\n")));

    let start = || {
        let route = format!("/v1/vms/{}/commands", vm.id());
        let body = json!({"command": "sleep 900"});
        shared().api_with("POST", &route, &[("Idempotency-Key", vm.id())], body)
    };
    assert_eq!(start(), start());
    assert_eq!(vm.attempt("commands", &[]).ok().matches("sleep 900").count(), 1);

    for word in ["one", "two"] {
        let body = json!({"command": format!("echo {word}"), "terminal": "job"});
        shared().call("POST", &format!("/v1/vms/{}/exec-await", vm.id()), body);
    }
    assert_eq!(get(&vm, "terminals/job/xterm-256color")["output"], "one\ntwo\n");
    assert_eq!(get(&vm, "terminals")["terminals"][0]["status"], "exited");
}
