use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use ramet_protocol::agent::client::Client;
use ramet_protocol::agent::{Endpoint, Exec, FailureCode, Input, Reply, Request, WindowSize, frame};

use crate::{Agent, eventually, refusal};

const TERMINAL: Option<WindowSize> = Some(WindowSize { rows: 24, cols: 80 });

impl Agent {
    /// Returns once the script has printed something.
    fn session(&self, script: &str, tty: Option<WindowSize>) -> Client {
        let mut client = self.connect();
        client.start(&Request::Session(Exec { stdin: true, tty, ..self.shell(script) })).unwrap();
        client.receive().unwrap();
        client
    }

    fn has_no_commands(&self) -> bool {
        self.connect().request(&Request::ListCommands).unwrap() == Reply::Commands { commands: Vec::new() }
    }
}

fn at(host: &str, port: u16) -> Endpoint {
    Endpoint { host: host.into(), port, user: None }
}

#[test]
fn a_sessions_terminal_is_hung_up_when_the_host_leaves_even_with_input_unread() {
    let agent = Agent::start();
    let client = agent.session(
        "stty raw -echo; trap 'touch hung; exit' HUP; echo up; while :; do sleep 0.1; done",
        TERMINAL,
    );
    for _ in 0..3 {
        client.stream().write_all(&frame::data(&[b'x'; 40_000])).unwrap();
    }
    drop(client);
    eventually(|| Path::new(&agent.path("hung")).exists() && agent.has_no_commands());
}

#[test]
fn a_session_without_a_terminal_gets_all_its_input_and_is_then_forgotten() {
    let agent = Agent::start();
    let client = agent.session("echo up; until [ -e go ]; do sleep 0.05; done; wc -c >count", None);
    client.stream().write_all(&frame::data(&[0; 100_000])).unwrap();
    drop(client);
    fs::write(agent.path("go"), "").unwrap();
    eventually(|| agent.has_no_commands());
    assert_eq!(fs::read_to_string(agent.path("count")).unwrap(), "100000\n");
}

#[test]
fn a_dial_reaches_a_server_by_name_and_says_why_it_cannot() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dial = Request::Dial(at("localhost", listener.local_addr().unwrap().port()));
    let mut client = agent.connect();
    assert_eq!(client.request(&dial).unwrap(), Reply::Ready);
    listener.accept().unwrap().0.write_all(b"hello").unwrap();
    assert_eq!(client.receive().unwrap().payload, b"hello");
    let error = agent.connect().request(&Request::Dial(at("a\0b", 1))).unwrap_err().to_string();
    assert!(error.contains("cannot find the host"), "{error}");
}

#[test]
fn a_listener_hands_over_the_connections_that_are_taken_and_ends_with_its_stream() {
    let agent = Agent::start();
    let mut byte = [0];
    let mut listener = agent.connect();
    let Ok(Reply::Listening { port }) = listener.request(&Request::Listen(at("localhost", 0))) else {
        panic!()
    };
    let listen_again = || agent.connect().request(&Request::Listen(at("localhost", port)));
    assert!(listen_again().unwrap_err().to_string().contains("in use"));

    let [mut ignored, mut taken] = [(); 2].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());
    let Ok(Reply::Knock { id: first, .. }) = listener.receive().unwrap().message() else { panic!() };
    listener.send(&Input::End).unwrap();
    assert_eq!(ignored.read(&mut byte).unwrap(), 0);
    assert_eq!(refusal(agent.connect().request(&Request::Take { id: first })), FailureCode::NotFound);

    let Ok(Reply::Knock { id, from }) = listener.receive().unwrap().message() else { panic!() };
    assert_eq!(from, taken.local_addr().unwrap());
    let mut tunnel = agent.connect();
    assert_eq!(tunnel.request(&Request::Take { id }).unwrap(), Reply::Ready);
    drop(listener);
    eventually(|| listen_again().is_ok());
    taken.write_all(b"still here").unwrap();
    assert_eq!(tunnel.receive().unwrap().payload, b"still here");
}
