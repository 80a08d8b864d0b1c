//! What the engine keeps of published ports and their connections.

use std::net::Ipv4Addr;
use std::slice::from_ref;

use ramet_base::config::Config;
use ramet_base::locked;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::api::{ForkVm, VmState};
use ramet_sim::{Simulator, fixtures};
use ramet_store::{Attempt, VmRecord};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::tests::open_engine;

#[tokio::test]
async fn a_fork_that_fails_keeps_no_port() {
    let home = tempfile::tempdir().unwrap();
    let engine = open_engine(&home, Config::default(), Simulator::default());
    let core = engine.core();
    let vm = VmRecord { state: VmState::Stopped, ..fixtures::vm("has-no-folder") };
    core.database.add_vms(from_ref(&vm)).unwrap();
    core.database.finish_vms(from_ref(&vm)).unwrap();
    engine.publish("has-no-folder", "80".parse().unwrap()).await.unwrap();
    let request = ForkVm { count: Some(3), from: None };
    engine.fork("has-no-folder", request, Attempt::fresh().unwrap()).await.unwrap_err();
    assert_eq!((locked(&core.ports.held).len(), core.database.vms_with_ports().unwrap().len()), (1, 1));
}

#[tokio::test]
async fn a_request_through_a_port_awaits_its_answer_until_the_guest_has_given_it() {
    let home = tempfile::tempdir().unwrap();
    let simulator = Simulator::default();
    let engine = open_engine(&home, Config::default(), simulator.clone());
    let core = engine.core();
    let vm = fixtures::vm("web");
    fixtures::add_vm(&simulator, &core.home, &core.database, &vm);
    let (sender, mut connections) = mpsc::unbounded_channel();
    simulator.set_agent(
        &vm.folder,
        |request| matches!(request, Request::Connect { .. }),
        move |_, stream| {
            std::future::ready(sender.send(stream).map_err(|_| std::io::ErrorKind::BrokenPipe.into()))
        },
    );
    let port = engine.publish("web", "80".parse().unwrap()).await.unwrap().host_port;
    let meter = core.process(&vm.id).unwrap().meter.clone();
    let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
    let mut guest = connections.recv().await.unwrap();
    guest.reply(Reply::Ready).await.unwrap();
    assert!(!meter.awaits_answer());
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert_eq!(guest.frame().await.unwrap().payload.len(), 18);
    assert!(meter.awaits_answer());
    guest.data(b"HTTP/1.1 204\r\n\r\n").await.unwrap();
    client.read_exact(&mut [0; 16]).await.unwrap();
    assert!(!meter.awaits_answer());
}
