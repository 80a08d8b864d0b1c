//! Published ports, with an agent that stands in for a guest's and connects on this machine.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::slice::from_ref;
use std::thread;

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{Failure, FailureCode, Reply, Request, VERSION};
use ramet_protocol::api::{ForkVm, VmState};
use ramet_protocol::unix;
use ramet_protocol::vmm::vsock_path;

use super::*;
use crate::database::{VmRecord, tests as records};
use crate::home::Home;
use crate::listen::Access;
use crate::verbs::network::{publish, unpublish};
use crate::verbs::{delete, fork};
use crate::vmm::Vmm;

pub fn daemon(home: &tempfile::TempDir) -> Arc<Daemon> {
    let access = Access { url: "http://127.0.0.1:1".into(), api_key: "key".into() };
    Daemon::open(Home::at(home.path()).unwrap(), access, false, Default::default()).unwrap()
}

pub fn add_vm(daemon: &Daemon, name: &str, state: VmState) -> VmRecord {
    let vm = VmRecord { state, ..records::vm(name) };
    daemon.database.add_vms(from_ref(&vm)).and_then(|()| daemon.database.finish_vms(from_ref(&vm))).unwrap();
    vm
}

/// This process stands for its VMM, so no verb may end it.
pub async fn add_running_vm(daemon: &Arc<Daemon>, name: &str, version: u32) -> VmRecord {
    add_vm_in_process(daemon, name, version, std::process::id()).await
}

async fn add_vm_in_process(daemon: &Arc<Daemon>, name: &str, version: u32, pid: u32) -> VmRecord {
    let vm = add_vm(daemon, name, VmState::Running);
    let place = daemon.home.place(&vm.folder);
    let vsock = unix::bind(&vsock_path(&place.socket)).unwrap();
    thread::spawn(move || {
        vsock.incoming().for_each(|host| drop(thread::spawn(move || agent(host?, version))))
    });
    let vmm = Vmm::watch(pid, place, 1).unwrap();
    vmm.greet(crate::vmm::Identity::of(daemon, &vm)).await.unwrap();
    locked(&daemon.processes).insert(vm.id.clone(), vmm);
    vm
}

fn agent(mut host: UnixStream, version: u32) -> io::Result<()> {
    host.read_exact(&mut [0; "CONNECT 1024\n".len()])?;
    host.write_all(b"OK 1\n")?;
    let Request::Connect { port } = Frame::read(&mut host)?.message()? else {
        host.write_all(&frame::message(&Reply::Hello(ramet_protocol::agent::Greeted {
            version,
            has_owners: false,
        }))?)?;
        while let Request::ListOwners { .. } = Frame::read(&mut host)?.message()? {
            host.write_all(&frame::message(&Reply::Owners { owners: Vec::new() })?)?;
        }
        return Ok(());
    };
    let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else {
        let failure = Failure::new(FailureCode::NotFound, "nothing listens");
        return host.write_all(&frame::message(&Reply::Failed(failure))?);
    };
    host.write_all(&frame::message(&Reply::Ready)?)?;
    let inward = || loop {
        match Frame::read(&mut &host)?.payload {
            payload if payload.is_empty() => return server.shutdown(Shutdown::Write),
            payload => (&server).write_all(&payload)?,
        }
    };
    let outward = || loop {
        let mut buffer = [0; 4096];
        match (&server).read(&mut buffer)? {
            0 => return (&host).write_all(&frame::data_header(0)),
            count => (&host).write_all(&frame::data(&buffer[..count]))?,
        }
    };
    thread::scope(|scope| {
        scope.spawn(inward);
        outward().or_else(|_| host.shutdown(Shutdown::Both))
    })
}

pub fn server() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

pub fn connect(port: u16) -> TcpStream {
    let client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    client
}

/// From the range that no outgoing connection of another test takes.
fn taken_port() -> (Vec<TcpListener>, u16) {
    let (port, listeners) = bind::bind(None, None).unwrap();
    (listeners, port.get())
}

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

async fn try_publish(daemon: &Arc<Daemon>, vm: &str, wish: impl ToString) -> Result<Port> {
    publish(daemon.clone(), vm.to_owned(), wish.to_string().parse().unwrap()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_half_close_gets_through_on_each_loopback_address_and_is_counted() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (server, port)) = (daemon(&home), server());
    let vm = add_running_vm(&daemon, "web", VERSION).await;
    let host_port = try_publish(&daemon, "web", port).await.unwrap().host_port;
    let mut clients = vec![connect(host_port)];
    if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() {
        clients.push(TcpStream::connect((Ipv6Addr::LOCALHOST, host_port)).unwrap());
    }
    thread::spawn(move || {
        for mut guest in server.incoming().flatten() {
            thread::spawn(move || {
                let count = io::copy(&mut guest, &mut io::sink()).unwrap();
                write!(guest, "{count}").unwrap();
            });
        }
    });
    for mut client in &clients {
        client.write_all(&vec![7; 3_000_000]).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(io::read_to_string(client).unwrap(), "3000000");
    }
    let (traffic, count) = (daemon.describe(vm).traffic, clients.len() as u64);
    assert_eq!((traffic.received_bytes, traffic.sent_bytes), (3_000_000 * count, 7 * count));
    assert!(traffic.last_traffic_unix_millis.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_to_a_vm_that_is_not_running_is_reset() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add_vm(&daemon, "web", VmState::Stopped);
    let host_port = try_publish(&daemon, "web", 80).await.unwrap().host_port;
    let read = TcpStream::connect((Ipv4Addr::LOCALHOST, host_port)).and_then(io::read_to_string);
    assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_that_the_server_or_an_unpublish_cuts_is_reset() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (server, port)) = (daemon(&home), server());
    add_running_vm(&daemon, "web", VERSION).await;
    let host_port = try_publish(&daemon, "web", port).await.unwrap().host_port;
    let [(aborted, aborting), (unpublished, _server)] = [(); 2].map(|()| {
        let (mut client, mut guest) = (connect(host_port), server.accept().unwrap().0);
        guest.write_all(b"half").and_then(|()| client.read_exact(&mut [0; 4])).unwrap();
        (client, guest)
    });
    reset_on_close(aborting, true);
    assert_eq!(io::read_to_string(aborted).unwrap_err().kind(), ErrorKind::ConnectionReset);
    unpublish(daemon.clone(), "web".into(), port).await.unwrap();
    assert_eq!(io::read_to_string(unpublished).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_whose_client_does_not_read_ends_with_its_vm() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (server, port)) = (daemon(&home), server());
    let mut vmm = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    add_vm_in_process(&daemon, "web", VERSION, vmm.id()).await;
    let tunnel = Tunnel::open(&daemon, "web", port.try_into().unwrap()).await.unwrap();
    let (_client, far) = tokio::io::duplex(1);
    let (carried, mut guest) = (tokio::spawn(tunnel.carry(far)), server.accept().unwrap().0);
    guest.write_all(b"unread").unwrap();
    // This closes its input, so it ends. The daemon may reap it first.
    let _ = vmm.wait();
    assert!(tokio::time::timeout(Duration::from_secs(60), carried).await.unwrap().unwrap().is_err());
}

#[tokio::test]
async fn a_port_in_use_is_named_with_the_vm_that_has_it() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (_other_program, taken)) = (daemon(&home), taken_port());
    add_vm(&daemon, "a", VmState::Stopped);
    add_vm(&daemon, "b", VmState::Stopped);
    let error = try_publish(&daemon, "a", format!("{taken}:80")).await.unwrap_err();
    assert_eq!(error.message, format!("cannot publish port 80 of a: host port {taken} is in use"));
    assert_eq!((error.code, daemon.vm("a").unwrap().ports), (Code::PortInUse, vec![]));

    let own = try_publish(&daemon, "a", 80).await.unwrap().host_port;
    assert_eq!(try_publish(&daemon, "a", 80).await.unwrap().host_port, own);
    let error = try_publish(&daemon, "b", format!("{own}:80")).await.unwrap_err();
    assert!(error.message.ends_with(&format!("host port {own} is in use by the VM a")), "{error}");
}

#[tokio::test]
async fn a_port_is_free_once_it_is_unpublished_or_its_vm_is_deleted() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add_vm(&daemon, "a", VmState::Stopped);
    let first = try_publish(&daemon, "a", 80).await.unwrap().host_port;
    let second = try_publish(&daemon, "a", 81).await.unwrap().host_port;
    assert_eq!(unpublish(daemon.clone(), "a".into(), first).await.unwrap_err().code, Code::NotFound);
    assert_eq!(unpublish(daemon.clone(), "a".into(), 80).await.unwrap().ports.len(), 1);
    assert_eq!((is_free(first), is_free(second)), (true, false));
    delete::vm(daemon.clone(), "a".into(), false).await.unwrap();
    assert!(is_free(second));
}

#[tokio::test]
async fn a_fork_that_fails_keeps_no_port() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add_vm(&daemon, "has-no-folder", VmState::Stopped);
    try_publish(&daemon, "has-no-folder", 80).await.unwrap();
    fork::fork(
        daemon.clone(),
        "has-no-folder".into(),
        ForkVm { count: Some(3), from: None },
        crate::attempt::Attempt::fresh().unwrap(),
    )
    .await
    .unwrap_err();
    assert_eq!((locked(&daemon.ports.held).len(), daemon.database.vms_with_ports().unwrap().len()), (1, 1));
}

#[tokio::test]
async fn a_port_that_was_taken_while_no_daemon_ran_is_reported_and_got_back() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (other_program, taken)) = (daemon(&home), taken_port());
    let mut vm = add_vm(&daemon, "a", VmState::Stopped);
    vm.ports =
        vec![Published { port: NonZeroU16::MIN, host_port: taken.try_into().unwrap(), host_address: None }];
    daemon.database.finish_vms(from_ref(&vm)).unwrap();

    restore(&daemon).await.unwrap();
    let error = || daemon.describe(vm.clone()).ports.remove(0).error;
    assert!(error().unwrap().starts_with(&format!("host port {taken} is in use")));
    drop(other_program);
    let back = async {
        while error().is_some() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), back).await.unwrap();
    assert!(!is_free(taken));
}

#[tokio::test]
async fn a_port_of_a_guest_with_an_old_agent_says_so() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add_running_vm(&daemon, "old", 1).await;
    assert!(try_publish(&daemon, "old", 80).await.unwrap().error.unwrap().contains("too old"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_outer_process_takes_and_frees_ports_for_an_emulated_daemon() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (_other_program, taken)) = (daemon(&home), taken_port());
    let socket = outer::socket(&daemon.home);
    thread::spawn(move || {
        let call = || unix::connect(&socket).inspect_err(|_| thread::sleep(Duration::from_millis(5))).ok();
        let daemon = std::iter::repeat_with(call).flatten().next().unwrap();
        outer::answer(&daemon, |listener, to| TcpStream::connect(to).map(|_| listener))
    });
    let outer = outer::Outer::meet(&daemon.home).await.unwrap();
    daemon.ports.host.outer.get_or_init(|| outer);
    add_vm(&daemon, "a", VmState::Stopped);

    let error = try_publish(&daemon, "a", format!("{taken}:80")).await.unwrap_err();
    assert!(error.code == Code::PortInUse && error.message.contains(&taken.to_string()), "{error}");
    let host_port = try_publish(&daemon, "a", 80).await.unwrap().host_port;
    assert!(!is_free(host_port));
    unpublish(daemon.clone(), "a".into(), 80).await.unwrap();
    assert!(is_free(host_port));
}

#[tokio::test]
async fn a_half_closed_connection_is_freed_even_if_the_other_side_never_closes() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let limit = Duration::from_secs(ramet_protocol::limits::HALF_CLOSED_PORT_SECONDS + 1);
    for is_server_first in [false, true] {
        let home = tempfile::tempdir().unwrap();
        let (daemon, (server, port)) = (daemon(&home), server());
        add_running_vm(&daemon, "web", VERSION).await;
        let tunnel = Tunnel::open(&daemon, "web", port.try_into().unwrap()).await.unwrap();
        let (mut client, far) = tokio::io::duplex(64);
        let (carried, mut guest) = (tokio::spawn(tunnel.carry(far)), server.accept().unwrap().0);
        guest.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        if is_server_first {
            guest.shutdown(Shutdown::Write).unwrap();
            assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        }
        client.write_all(b"data").await.unwrap();
        if !is_server_first {
            client.shutdown().await.unwrap();
        }
        tokio::time::pause();
        let ended = tokio::time::timeout(limit, carried).await;
        tokio::time::resume();
        assert_eq!(ended.unwrap().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        let mut got = [0; 4];
        guest.read_exact(&mut got).unwrap();
        assert_eq!(&got, b"data");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_through_a_port_awaits_its_answer_until_the_guest_has_given_it() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, (server, port)) = (daemon(&home), server());
    let vm = add_running_vm(&daemon, "web", VERSION).await;
    let meter = daemon.process(&vm.id).unwrap().meter.clone();
    let mut client = connect(try_publish(&daemon, "web", port).await.unwrap().host_port);
    let mut guest = server.accept().unwrap().0;
    assert!(!meter.awaits_answer());
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").and_then(|()| guest.read_exact(&mut [0; 18])).unwrap();
    assert!(meter.awaits_answer());
    guest.write_all(b"HTTP/1.1 204\r\n\r\n").and_then(|()| client.read_exact(&mut [0; 16])).unwrap();
    assert!(!meter.awaits_answer());
}
