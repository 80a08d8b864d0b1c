//! The agent's server on a Unix socket, running commands on this machine.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use ramet_guest::process::Spawner;
use ramet_guest::server::{Machine, Server};
use ramet_protocol::agent::client::{Client, Error, Output};
use ramet_protocol::agent::frame::{self, Kind};
use ramet_protocol::agent::{Exec, FailureCode, Hello, Input, Reply, Request, VERSION, WindowSize};
use ramet_protocol::limits::{MAX_ENDED_COMMANDS, MAX_KEPT_OUTPUT_BYTES};
use tempfile::TempDir;

const OWN_ADDRESS: &str = "127.0.0.2";

/// Leaves this machine's clock and name alone.
#[derive(Default)]
struct Unchanged(String);

impl Machine for Unchanged {
    fn greet(&mut self, hello: Hello) -> io::Result<()> {
        self.0 = hello.vm_id;
        Ok(())
    }

    fn vm_id(&self) -> &str {
        &self.0
    }

    fn address(&self) -> Option<IpAddr> {
        OWN_ADDRESS.parse().ok()
    }

    fn power_off(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Agent(TempDir);

impl Agent {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        listener.set_nonblocking(true).unwrap();
        thread::spawn(|| Server::new(listener.into(), Unchanged::default(), Spawner::default()).run());
        Self(directory)
    }

    fn connect(&self) -> Client {
        let stream = UnixStream::connect(self.path("socket")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Client::new(stream)
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    fn shell(&self, script: &str) -> Exec {
        Exec { workdir: Some(self.path("")), ..Exec::shell(script) }
    }

    fn run(&self, script: &str) -> Output {
        self.connect().exec(self.shell(script)).unwrap()
    }

    fn begin(&self, exec: Exec) -> (Client, String) {
        let mut client = self.connect();
        let id = client.start(&Request::Exec(exec)).unwrap().id;
        (client, id)
    }
}

fn refusal<T: std::fmt::Debug>(result: Result<T, Error>) -> FailureCode {
    match result {
        Err(Error::Refused(failure)) => failure.code,
        other => panic!("not refused: {other:?}"),
    }
}

fn eventually(condition: impl Fn() -> bool) {
    assert!((0..6000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        condition()
    }));
}

#[test]
fn one_connection_serves_a_hello_and_then_commands() {
    let agent = Agent::start();
    let mut client = agent.connect();
    assert_eq!(client.hello("vm1", "name").unwrap(), VERSION);
    let mut exec = agent.shell("echo $RAMET_VM_ID $A; ls >&2; exit 3");
    exec.env.insert("A".into(), "$b".into());
    let output = client.exec(exec).unwrap();
    assert_eq!(
        (output.exit.exit_code, &*output.stdout, &*output.stderr),
        (3, &b"vm1 $b\n"[..], &b"socket\n"[..])
    );
    assert_eq!(client.exec(Exec::argv(["printf", "%s", "a 'b'"])).unwrap().stdout, b"a 'b'");
}

#[test]
fn a_program_that_cannot_run_ends_as_in_a_shell() {
    let agent = Agent::start();
    let status = |program| agent.connect().exec(Exec::argv([program])).unwrap().exit.exit_code;
    assert_eq!((status("no-such-program"), status("/")), (127, 126));
}

#[test]
fn an_impossible_command_is_refused() {
    let agent = Agent::start();
    for exec in [
        Exec::argv([""; 0]),
        Exec::shell("a\0b"),
        Exec { workdir: Some("/no/such".into()), ..Exec::default() },
        Exec { user: Some("no-such-user".into()), ..Exec::default() },
        Exec { env: [("A=B".into(), String::new())].into(), ..Exec::default() },
    ] {
        assert_eq!(refusal(agent.connect().exec(exec)), FailureCode::BadRequest);
    }
    assert_eq!(refusal(agent.connect().request(&Request::Attach { id: "x".into() })), FailureCode::NotFound);
}

#[test]
fn a_background_process_does_not_hold_the_command_and_may_go_on_writing() {
    let agent = Agent::start();
    let output = agent.run("mkfifo go; (read x <go; head -c 1000000 /dev/zero && touch alive) & echo hi");
    assert_eq!(output.stdout, b"hi\n");
    fs::write(agent.path("go"), "\n").unwrap();
    eventually(|| Path::new(&agent.path("alive")).exists());
}

#[test]
fn a_closed_pipe_ends_its_writer_quietly() {
    assert_eq!(Agent::start().run("yes | head -n 1").stderr, b"");
}

#[test]
fn binary_input_comes_back_the_same() {
    let agent = Agent::start();
    let sent: Vec<u8> =
        (0..5_000_000u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let (mut client, _) = agent.begin(Exec { stdin: true, ..Exec::argv(["cat"]) });
    let input = [frame::data(&sent), frame::message(&Input::End).unwrap()].concat();
    let mut writer = client.stream().try_clone().unwrap();
    thread::spawn(move || writer.write_all(&input));
    assert!(client.finish().unwrap().stdout == sent);
}

#[test]
fn a_slow_reader_holds_back_only_its_own_command() {
    let agent = Agent::start();
    let (mut slow, _) = agent.begin(agent.shell("head -c 8000000 /dev/zero; touch done"));
    assert_eq!(agent.run("sleep 0.3; ls").stdout, b"socket\n");
    assert_eq!(slow.finish().unwrap().stdout.len(), 8_000_000);
}

#[test]
fn a_timeout_kills_the_children_too() {
    let agent = Agent::start();
    let exec = Exec { timeout_ms: Some(2000), ..agent.shell("sleep 300 & printf $!; wait") };
    let output = agent.connect().exec(exec).unwrap();
    assert_eq!((output.exit.exit_code, output.exit.timed_out), (124, true));
    let command_line =
        format!("/proc/{}/cmdline", str::from_utf8(&output.stdout).unwrap().parse::<u32>().unwrap());
    eventually(|| fs::read(&command_line).unwrap_or_default().is_empty());
}

#[test]
fn a_signal_passes_input_that_the_command_does_not_read() {
    let agent = Agent::start();
    let (mut client, id) = agent.begin(Exec { stdin: true, ..Exec::argv(["sleep", "300"]) });
    let mut writer = client.stream().try_clone().unwrap();
    thread::spawn(move || writer.write_all(&frame::data(&vec![0; 4 << 20])));
    assert_eq!(agent.connect().request(&Request::Signal { id, signal: libc::SIGTERM }).unwrap(), Reply::Done);
    assert_eq!(client.finish().unwrap().exit.exit_code, 143);
}

#[test]
fn a_command_outlives_its_connection_and_its_newest_output_is_kept() {
    let agent = Agent::start();
    let script = "head -c 3000000 /dev/zero; touch written; read line; echo $line";
    let (_, id) = agent.begin(Exec { stdin: true, ..agent.shell(script) });
    eventually(|| Path::new(&agent.path("written")).exists());
    let mut client = agent.connect();
    let dropped = client.start(&Request::Attach { id }).unwrap().dropped_bytes as usize;
    client.stream().write_all(&frame::data(b"end\n")).unwrap();
    let output = client.finish().unwrap().stdout;
    assert!(output.ends_with(b"\0end\n") && dropped > MAX_KEPT_OUTPUT_BYTES);
    assert_eq!(dropped + output.len(), 3_000_004);
}

#[test]
fn only_the_latest_ended_commands_are_remembered() {
    let agent = Agent::start();
    let mut client = agent.connect();
    (0..=MAX_ENDED_COMMANDS).for_each(|number| drop(client.exec(Exec::shell(format!("exit {number}")))));
    let Ok(Reply::Commands { commands }) = client.request(&Request::ListCommands) else { panic!() };
    assert_eq!((commands.len(), commands[0].exit_code), (MAX_ENDED_COMMANDS, Some(1)));
}

#[test]
fn a_terminal_has_the_size_it_is_given_and_ends_its_input() {
    let agent = Agent::start();
    let tty = Some(WindowSize { rows: 1, cols: 2 });
    let (mut client, _) = agent.begin(Exec { tty, ..Exec::shell("cat >/dev/null; stty size </dev/tty") });
    client.send(&Input::Resize(WindowSize { rows: 30, cols: 100 })).unwrap();
    client.send(&Input::End).unwrap();
    assert_eq!(client.finish().unwrap().stdout, b"30 100\r\n");
}

#[test]
fn an_unknown_request_is_refused_and_garbage_closes_only_its_connection() {
    let agent = Agent::start();
    let mut client = agent.connect();
    client.send(&std::collections::BTreeMap::from([("type", "novel")])).unwrap();
    let reply = client.receive().unwrap().message().unwrap();
    assert!(matches!(reply, Reply::Failed(failure) if failure.code == FailureCode::Unsupported));
    client.stream().write_all(&[255; 9]).unwrap();
    assert!(client.receive().is_err());
    assert_eq!(agent.run("true").exit.exit_code, 0);
}

#[test]
fn a_file_is_replaced_only_by_a_whole_one() {
    let agent = Agent::start();
    let path = agent.path("new/-a 'b' %20 é");
    let write = |content: &[u8]| {
        let mut client = agent.connect();
        assert_eq!(client.request(&Request::WriteFile { path: path.clone() }).unwrap(), Reply::Ready);
        client.stream().write_all(&frame::data(content)).unwrap();
        client
    };
    let mut whole = write(b"old");
    whole.send(&Input::End).unwrap();
    assert_eq!(whole.receive().unwrap().message::<Reply>().unwrap(), Reply::Done);
    let mut cut = write(b"half");
    cut.stream().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(matches!(cut.receive().unwrap().message().unwrap(), Reply::Failed(_)));

    let mut reader = agent.connect();
    assert_eq!(reader.request(&Request::ReadFile { path }).unwrap(), Reply::Ready);
    let frame = reader.receive().unwrap();
    assert_eq!((frame.kind, &*frame.payload), (Kind::Data, &b"old"[..]));
    assert_eq!(fs::read_dir(agent.path("new")).unwrap().count(), 1);
}

impl Agent {
    /// Asks for a connection, and does not wait for the reply.
    fn call(&self, port: u16) -> UnixStream {
        let mut client = self.connect();
        client.send(&Request::Connect { port }).unwrap();
        client.stream().try_clone().unwrap()
    }

    /// The host's and the server's end of a new connection.
    fn tunnel(&self, listener: &TcpListener) -> (UnixStream, TcpStream) {
        let host = ready(self.call(listener.local_addr().unwrap().port()));
        let server = listener.accept().unwrap().0;
        server.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        (host, server)
    }
}

fn ready(mut host: UnixStream) -> UnixStream {
    assert_eq!(frame::Frame::read(&mut host).unwrap().message::<Reply>().unwrap(), Reply::Ready);
    host
}

fn read_all(mut from: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Up to the frame that ends them.
fn read_frames(mut host: &UnixStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        match frame::Frame::read(&mut host)?.payload {
            payload if payload.is_empty() => return Ok(bytes),
            payload => bytes.extend(payload),
        }
    }
}

#[test]
fn a_server_on_the_loopback_or_the_guests_own_address_is_reached() {
    let agent = Agent::start();
    for address in ["127.0.0.1", OWN_ADDRESS] {
        let (host, mut server) = agent.tunnel(&TcpListener::bind((address, 0)).unwrap());
        server.write_all(address.as_bytes()).unwrap();
        drop(server);
        assert_eq!(read_frames(&host).unwrap(), address.as_bytes());
    }
}

#[test]
fn a_port_with_no_server_is_refused_at_once() {
    let elsewhere = TcpListener::bind("127.0.0.3:0").unwrap();
    let port = elsewhere.local_addr().unwrap().port();
    assert_eq!(refusal(Agent::start().connect().request(&Request::Connect { port })), FailureCode::NotFound);
}

#[test]
fn each_direction_of_a_connection_ends_by_itself_with_all_its_data() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let data: Vec<u8> = (0..20_000_000u32).map(|index| (index % 251) as u8).collect();
    let (host, server) = agent.tunnel(&listener);
    thread::scope(|scope| {
        scope.spawn(|| {
            (&host).write_all(&[&frame::data(&data)[..], &frame::data_header(0)].concat()).unwrap()
        });
        assert!(read_all(&server) == data);
        scope.spawn(|| (&server).write_all(&data).and_then(|()| server.shutdown(Shutdown::Write)).unwrap());
        assert!(read_frames(&host).unwrap() == data);
    });
}

#[test]
fn a_host_that_does_not_read_holds_up_its_server_alone() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_slow, mut server) = agent.tunnel(&listener);
    server.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    assert!((0..256).any(|_| server.write_all(&[0; 1 << 20]).is_err()));
    let (host, mut server) = agent.tunnel(&listener);
    server.write_all(b"other").and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_frames(&host).unwrap(), b"other");
}

#[test]
fn a_server_learns_that_the_host_has_gone() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (mut host, server) = agent.tunnel(&listener);
    host.write_all(&frame::data_header(0)).unwrap();
    assert_eq!(read_all(&server), b"");
    drop(host);
    eventually(|| (&server).write_all(b"anyone?").is_err());
}

#[test]
fn a_stream_that_ends_before_its_last_frame_resets_the_server() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (mut host, server) = agent.tunnel(&listener);
    host.write_all(&frame::data(b"half")).unwrap();
    drop(host);
    assert_eq!(io::read_to_string(server).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_server_that_aborts_gets_its_data_through_and_no_last_frame() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    for upload in [0, 20_000_000] {
        let (host, mut server) = agent.tunnel(&listener);
        host.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
        // With an upload held up, it is a write that meets the reset.
        assert_eq!((&host).write_all(&frame::data(&vec![0; upload])).is_err(), upload > 0);
        server.write_all(b"half").unwrap();
        rustix::net::sockopt::set_socket_linger(server, Some(Duration::ZERO)).unwrap();
        assert_eq!(frame::Frame::read(&mut &host).unwrap().payload, b"half");
        assert_ne!(read_frames(&host).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}

#[test]
fn two_hundred_connections_get_through_a_backlog_of_one() {
    let (agent, listener) = (Agent::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    rustix::net::listen(&listener, 1).unwrap();
    let hosts: Vec<_> = (0..200).map(|_| agent.call(listener.local_addr().unwrap().port())).collect();
    thread::spawn(move || listener.incoming().for_each(|server| drop(server.unwrap().write_all(b"served"))));
    assert!(hosts.into_iter().all(|host| read_frames(&ready(host)).unwrap() == b"served"));
}
