//! The agent's server on a Unix socket, running commands on this machine.

mod calls;
mod commands;
mod entrypoint;
mod files;
mod late_output;
mod long_scripts;
mod owners;
mod sessions;
mod tunnels;

use std::net::IpAddr;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use ramet_guest::process::Spawner;
use ramet_guest::server::{Machine, Server};
use ramet_guest::wake_requests::{RequestDirectory, WakeRequest, after};
use ramet_protocol::agent::client::{Client, Error, Output};
use ramet_protocol::agent::{Exec, FailureCode, Hello, Reply, Request, WakeRequests};
use tempfile::TempDir;

const OWN_ADDRESS: &str = "127.0.0.2";

/// Leaves this machine's clock, name and disk alone.
struct Unchanged(String, PathBuf);

impl Machine for Unchanged {
    fn greet(&mut self, hello: &Hello) -> io::Result<()> {
        self.0.clone_from(&hello.vm_id);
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

    fn directory(&self) -> &Path {
        &self.1
    }

    fn grow_disk(_: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The directory of its socket and the test's files, and its own.
struct Agent(TempDir, TempDir);

impl Agent {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let own = tempfile::tempdir().unwrap();
        let machine = Unchanged(String::new(), own.path().into());
        let listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let spawner = Spawner::default().with_session_leader(env!("CARGO_BIN_EXE_ramet-guest"));
        thread::spawn(|| Server::new(listener.into(), machine, spawner).run());
        Self(directory, own)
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
fn the_host_learns_the_wake_requests_that_still_hold() {
    let agent = Agent::start();
    let expect = |keep_awake, wake_at| {
        let expected = Reply::WakeRequests(WakeRequests { keep_awake, wake_at });
        // A child that another test is starting may hold a copy of the lock for a moment.
        eventually(|| agent.connect().request(&Request::WakeRequests).unwrap() == expected);
    };
    expect(false, None);
    let requests = RequestDirectory::within(&agent.1);
    requests.create().unwrap();
    let held = requests.hold_awake().unwrap();
    expect(true, None);
    drop(held);
    expect(false, None);

    let later = after("1h").unwrap();
    requests.set(WakeRequest::AwakeUntil, later).unwrap();
    requests.set(WakeRequest::WakeAt, later + 9).unwrap();
    expect(true, Some(later + 9));
    for (name, target) in
        [("wake-at.4001", later.to_string()), ("wake-at.4002", "5".into()), ("wake-at.x", "x".into())]
    {
        std::os::unix::fs::symlink(target, agent.1.path().join("wishes").join(name)).unwrap();
    }
    requests.set(WakeRequest::AwakeUntil, after("0").unwrap()).unwrap();
    expect(false, Some(later));
}

#[test]
fn the_ready_signal_ends_a_wait_and_may_be_given_twice() {
    let directory = tempfile::tempdir().unwrap();
    let requests = RequestDirectory::within(&directory);
    requests.create().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| requests.await_signal().unwrap());
        thread::sleep(Duration::from_millis(50));
        requests.set(WakeRequest::WakeAt, 0).unwrap();
        thread::sleep(Duration::from_millis(50));
        assert!(!waiter.is_finished());
        requests.signal_ready().and_then(|()| requests.signal_ready()).unwrap();
    });
}
