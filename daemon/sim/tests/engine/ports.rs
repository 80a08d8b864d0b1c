//! Published ports, with an agent whose guest's ports are those of this machine's loopback.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::slice::from_ref;
use std::thread;
use std::time::Duration;

use ramet_base::error::Result;
use ramet_base::host::{Bound, outer, reset_on_close};
use ramet_protocol::agent::Request;
use ramet_protocol::api::{Code, Port, VmState};
use ramet_protocol::unix;
use ramet_store::Published;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::host::{Host, Site};

fn new_host() -> Host {
    Site::new("").passive_engine()
}

async fn add_running_vm(host: &Host, name: &str) {
    let vm = host.add_vm(name, VmState::Running);
    host.simulator.set_agent(
        &vm.folder,
        |request| matches!(request, Request::Connect { .. }),
        |request, stream| async move {
            let Request::Connect { port } = request else { unreachable!() };
            stream.join(tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?).await
        },
    );
    host.engine.plain_guest(name, "adopt").await.unwrap();
}

fn server() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn connect(port: u16) -> TcpStream {
    let client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    client
}

/// From the range that no outgoing connection of another test takes.
async fn taken_port() -> (Bound, u16) {
    let bound = ramet_base::host::Host::default().bind(None, None).await.unwrap();
    let port = bound.port.get();
    (bound, port)
}

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

async fn try_publish(host: &Host, vm: &str, request: impl ToString) -> Result<Port> {
    host.engine.publish(vm, request.to_string().parse().unwrap()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_half_close_gets_through_on_each_loopback_address_and_is_counted() {
    let host = new_host();
    let (server, port) = server();
    add_running_vm(&host, "web").await;
    let host_port = try_publish(&host, "web", port).await.unwrap().host_port;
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
    let traffic = host.engine.inspect_vm("web").await.unwrap().traffic;
    let count = clients.len() as u64;
    assert_eq!((traffic.received_bytes, traffic.sent_bytes), (3_000_000 * count, 7 * count));
    assert!(traffic.last_traffic_unix_millis.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_to_a_vm_that_is_not_running_is_reset() {
    let host = new_host();
    host.add_vm("web", VmState::Stopped);
    let host_port = try_publish(&host, "web", 80).await.unwrap().host_port;
    let read = TcpStream::connect((Ipv4Addr::LOCALHOST, host_port)).and_then(io::read_to_string);
    assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_that_the_server_or_an_unpublish_cuts_is_reset() {
    let host = new_host();
    let (server, port) = server();
    add_running_vm(&host, "web").await;
    let host_port = try_publish(&host, "web", port).await.unwrap().host_port;
    let [(aborted, aborting), (unpublished, _server)] = [(); 2].map(|()| {
        let mut client = connect(host_port);
        let mut guest = server.accept().unwrap().0;
        guest.write_all(b"half").and_then(|()| client.read_exact(&mut [0; 4])).unwrap();
        (client, guest)
    });
    reset_on_close(aborting, true);
    assert_eq!(io::read_to_string(aborted).unwrap_err().kind(), ErrorKind::ConnectionReset);
    host.engine.unpublish("web", port).await.unwrap();
    assert_eq!(io::read_to_string(unpublished).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_whose_client_does_not_read_ends_with_its_vm() {
    let host = new_host();
    let (server, port) = server();
    add_running_vm(&host, "web").await;
    let tunnel = host.engine.connect("web", port.try_into().unwrap()).await.unwrap();
    let (_client, far) = tokio::io::duplex(1);
    let carried = tokio::spawn(tunnel.carry(far));
    let mut guest = server.accept().unwrap().0;
    guest.write_all(b"unread").unwrap();
    host.process("web").vanish();
    assert!(tokio::time::timeout(Duration::from_secs(60), carried).await.unwrap().unwrap().is_err());
}

#[tokio::test]
async fn a_port_in_use_is_named_with_the_vm_that_has_it() {
    let host = new_host();
    let (_other_program, taken) = taken_port().await;
    host.add_vm("a", VmState::Stopped);
    host.add_vm("b", VmState::Stopped);
    let error = try_publish(&host, "a", format!("{taken}:80")).await.unwrap_err();
    assert_eq!(error.message, format!("cannot publish port 80 of a: host port {taken} is in use"));
    assert_eq!((error.code, host.database.require_vm("a").unwrap().ports), (Code::PortInUse, vec![]));

    let own = try_publish(&host, "a", 80).await.unwrap().host_port;
    assert_eq!(try_publish(&host, "a", 80).await.unwrap().host_port, own);
    let error = try_publish(&host, "b", format!("{own}:80")).await.unwrap_err();
    assert!(error.message.ends_with(&format!("host port {own} is in use by the VM a")), "{error}");
}

#[tokio::test]
async fn a_port_is_free_once_it_is_unpublished_or_its_vm_is_deleted() {
    let host = new_host();
    host.add_vm("a", VmState::Stopped);
    let first = try_publish(&host, "a", 80).await.unwrap().host_port;
    let second = try_publish(&host, "a", 81).await.unwrap().host_port;
    assert_eq!(host.engine.unpublish("a", first).await.unwrap_err().code, Code::NotFound);
    assert_eq!(host.engine.unpublish("a", 80).await.unwrap().ports.len(), 1);
    assert_eq!((is_free(first), is_free(second)), (true, false));
    host.engine.delete_vm("a", false).await.unwrap();
    assert!(is_free(second));
}

#[tokio::test]
async fn a_port_that_was_taken_while_no_daemon_ran_is_reported_and_got_back() {
    let host = new_host();
    let (other_program, taken) = taken_port().await;
    let mut vm = host.add_vm("a", VmState::Stopped);
    vm.ports =
        vec![Published { port: NonZeroU16::MIN, host_port: taken.try_into().unwrap(), host_address: None }];
    host.database.finish_vms(from_ref(&vm)).unwrap();

    host.engine.recover().await.unwrap();
    let error = || host.engine.ports("a").unwrap().remove(0).error;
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

#[tokio::test(flavor = "multi_thread")]
async fn the_outer_process_takes_and_frees_ports_for_an_emulated_daemon() {
    let site = Site::new("");
    let (_other_program, taken) = taken_port().await;
    let socket = outer::socket(&site.home);
    thread::spawn(move || {
        let call = || unix::connect(&socket).inspect_err(|_| thread::sleep(Duration::from_millis(5))).ok();
        let daemon = std::iter::repeat_with(call).flatten().next().unwrap();
        outer::answer(&daemon, |listener, to| TcpStream::connect(to).map(|_| listener))
    });
    let host = site.passive_engine_on(ramet_base::host::Host::with_outer(&site.home).await.unwrap());
    host.add_vm("a", VmState::Stopped);

    let error = try_publish(&host, "a", format!("{taken}:80")).await.unwrap_err();
    assert!(error.code == Code::PortInUse && error.message.contains(&taken.to_string()), "{error}");
    let host_port = try_publish(&host, "a", 80).await.unwrap().host_port;
    assert!(!is_free(host_port));
    host.engine.unpublish("a", 80).await.unwrap();
    assert!(is_free(host_port));
}

#[tokio::test]
async fn a_half_closed_connection_is_freed_even_if_the_other_side_never_closes() {
    let limit = Duration::from_secs(ramet_protocol::limits::HALF_CLOSED_PORT_SECONDS + 1);
    for is_server_first in [false, true] {
        let host = new_host();
        let (server, port) = server();
        add_running_vm(&host, "web").await;
        let tunnel = host.engine.connect("web", port.try_into().unwrap()).await.unwrap();
        let (mut client, far) = tokio::io::duplex(64);
        let carried = tokio::spawn(tunnel.carry(far));
        let mut guest = server.accept().unwrap().0;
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
        let received = tokio::task::spawn_blocking(move || {
            let mut got = [0; 4];
            guest.read_exact(&mut got).map(|()| got)
        });
        assert_eq!(&received.await.unwrap().unwrap(), b"data");
    }
}
