//! The gateway over TCP, with servers on this machine in place of a guest's.

mod access;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use ramet_base::config::{Config, Suffix};
use ramet_protocol::agent::{self, Failure, FailureCode, Reply};
use ramet_protocol::api::VmState;
use ramet_sim::{AgentStream, Simulator, fixtures};
use ramet_store::VmRecord;
use std::net::Ipv4Addr;

use super::*;
use crate::tests::TestDaemon;

struct Rig {
    daemon: TestDaemon,
    simulator: Arc<Simulator>,
    _gateway: Listening,
    _home: tempfile::TempDir,
}

const KEY: &str = "Authorization: Bearer key\r\n";

type Peer = BufReader<TcpStream>;

impl Rig {
    /// With a running VM named `my-app`.
    async fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let simulator = Arc::new(Simulator::default());
        let daemon = TestDaemon::on(simulator.clone(), home.path(), Config::default());
        let _gateway = start(&daemon.server, &daemon.home).await.unwrap();
        let rig = Self { daemon, simulator, _gateway, _home: home };
        let vm = rig.add_vm("my-app", VmState::Running);
        rig.simulator.set_agent(
            &vm.folder,
            |request| matches!(request, agent::Request::Connect { .. }),
            dial,
        );
        rig.daemon.engine.recover().await.unwrap().await.unwrap();
        rig
    }

    fn add_vm(&self, name: &str, state: VmState) -> VmRecord {
        let vm = VmRecord { state, ..fixtures::vm(name) };
        fixtures::add_vm(&self.simulator, &self.daemon.home, &self.daemon.database, &vm);
        vm
    }

    fn client(&self) -> Peer {
        let port = self.daemon.server.addresses.gateway.get().unwrap().port;
        let client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        BufReader::new(client)
    }

    fn ask(&self, host: &str) -> Peer {
        self.ask_with(host, KEY)
    }

    fn ask_with(&self, host: &str, headers: &str) -> Peer {
        let mut client = self.client();
        send(&mut client, &format!("GET / HTTP/1.1\r\nHost: {host}\r\n{headers}Connection: close\r\n\r\n"));
        client
    }
}

/// The guest's agent, which connects to a [`server`] of the test's.
async fn dial(request: agent::Request, mut daemon: AgentStream) -> io::Result<()> {
    let agent::Request::Connect { port } = request else { panic!("{request:?}") };
    match tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(server) => daemon.join(server).await,
        Err(_) => daemon.reply(Reply::Failed(Failure::new(FailureCode::NotFound, "nothing listens"))).await,
    }
}

fn server() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn send(to: &mut Peer, text: &str) {
    to.get_mut().write_all(text.as_bytes()).unwrap();
}

fn read_until(from: &mut Peer, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        assert_ne!(from.read_line(&mut text).unwrap(), 0, "{text}");
    }
    text
}

/// The server's end of the next request, and its head in lower case.
fn accept(server: &TcpListener) -> (Peer, String) {
    let mut peer = BufReader::new(server.accept().unwrap().0);
    let head = read_until(&mut peer, "\r\n\r\n").to_lowercase();
    (peer, head)
}

#[test]
fn a_host_name_is_a_port_a_vm_and_the_suffix() {
    let suffix: Suffix = ".Preview.Example.".parse().unwrap();
    for host in ["80-my-app.preview.example", "80-MY-app.preview.example.:8080"] {
        assert_eq!(suffix.route(host), Some((80.try_into().unwrap(), "my-app".to_owned())));
    }
    for label in ["", "80", "80-", "0-a", "65536-a", "+80-a", "a-80", "x.80-a", "80-a.x", "80-a/b"] {
        assert_eq!(suffix.route(&format!("{label}.preview.example")), None, "{label}");
    }
    assert_eq!(suffix.route("80-a.localhost"), None);
    assert!("a..b".parse::<Suffix>().is_err() && "a:80".parse::<Suffix>().is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_on_a_connection_goes_where_its_own_host_says() {
    let rig = Rig::new().await;
    let mut client = rig.client();
    for vm in ["my-app".to_owned(), rig.daemon.engine.vm_record("my-app").unwrap().id.to_string()] {
        let (server, port) = server();
        let host = format!("{port}-{vm}.localhost:1");
        send(
            &mut client,
            &format!("GET /a?b HTTP/1.1\r\nHost: {host}\r\n{KEY}Connection: hop\r\nHop: 1\r\n\r\n"),
        );
        let (mut guest, head) = accept(&server);
        assert!(head.starts_with("get /a?b http/1.1\r\n") && !head.contains("hop"), "{head}");
        assert!(head.contains(&format!("\nhost: {host}\r")), "{head}");
        send(&mut guest, &format!("HTTP/1.0 200 OK\r\n\r\n{port}\n"));
        drop(guest);
        assert!(read_until(&mut client, "\r\n0\r\n\r\n").contains(&format!("\n{port}\n")));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bodies_stream_both_ways_and_a_client_that_leaves_ends_the_request() {
    let (rig, (server, port)) = (Rig::new().await, server());
    let mut client = rig.client();
    let chunked = "Transfer-Encoding: chunked\r\n\r\n";
    send(
        &mut client,
        &format!("POST / HTTP/1.1\r\nHost: {port}-my-app.localhost\r\n{KEY}{chunked}3\r\nup\n\r\n"),
    );
    let (mut guest, _) = accept(&server);
    read_until(&mut guest, "up\n");
    send(&mut guest, &format!("HTTP/1.1 200 OK\r\n{chunked}5\r\ndown\n\r\n"));
    read_until(&mut client, "down\n");
    drop(client);
    guest.read_to_end(&mut Vec::new()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_of_no_stated_length_that_is_cut_does_not_look_whole() {
    let (rig, (server, port)) = (Rig::new().await, server());
    for version in ["1.0", "1.1"] {
        let mut client = rig.client();
        send(&mut client, &format!("GET / HTTP/{version}\r\nHost: {port}-my-app.localhost\r\n{KEY}\r\n"));
        let (mut guest, _) = accept(&server);
        send(&mut guest, "HTTP/1.0 200 OK\r\n\r\nhalf\n");
        read_until(&mut client, "half\n");
        reset_on_close(guest.into_inner(), true);
        assert_eq!(io::read_to_string(client).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgraded_connection_carries_bytes_both_ways() {
    let (rig, (server, port)) = (Rig::new().await, server());
    let mut client = rig.client();
    let upgrade = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n";
    send(&mut client, &format!("GET / HTTP/1.1\r\nHost: {port}-my-app.localhost\r\n{KEY}{upgrade}"));
    let (mut guest, head) = accept(&server);
    assert!(head.contains("upgrade: websocket") && head.contains("connection: upgrade"), "{head}");
    send(&mut guest, &format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}first\n"));
    assert!(read_until(&mut client, "\r\n\r\nfirst\n").starts_with("HTTP/1.1 101"));
    send(&mut client, "second\n");
    assert_eq!(read_until(&mut guest, "\n"), "second\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_failure_has_a_page_of_plain_text_that_names_it() {
    let (rig, (server, port)) = (Rig::new().await, server());
    rig.add_vm("halted", VmState::Stopped);
    let not_http = rig.ask(&format!("{port}-my-app.localhost"));
    send(&mut accept(&server).0, "SSH-2.0\r\n");
    drop(server);
    for (client, status, words) in [
        (rig.ask("<script>.localhost"), 404, "PORT-VM.localhost"),
        (rig.ask("80-ghost.localhost"), 404, "there is no VM \"ghost\""),
        (rig.ask("80-halted.localhost"), 503, "ramet vm start halted"),
        (rig.ask(&format!("{port}-my-app.localhost")), 502, "nothing listens"),
        (not_http, 502, "no HTTP answer"),
    ] {
        let page = io::read_to_string(client).unwrap();
        assert!(page.starts_with(&format!("HTTP/1.1 {status} ")) && page.contains(words), "{page}");
        assert!(page.contains("text/plain") && page.contains("nosniff"), "{page}");
    }
}

#[tokio::test]
async fn the_gateway_has_the_same_port_after_a_restart() {
    let home = tempfile::tempdir().unwrap();
    let host = ramet_base::host::Host::default();
    let note = home.path().join("gateway-port");
    let first = host.bind_as_usual(None, &note).await.unwrap().port;
    assert_eq!(host.bind_as_usual(None, &note).await.unwrap().port, first);
}
