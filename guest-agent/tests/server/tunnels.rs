use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use ramet_protocol::agent::{FailureCode, Reply, Request, frame};

use crate::{Agent, OWN_ADDRESS, eventually, refusal};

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
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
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
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_slow, mut server) = agent.tunnel(&listener);
    server.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    assert!((0..256).any(|_| server.write_all(&[0; 1 << 20]).is_err()));
    let (host, mut server) = agent.tunnel(&listener);
    server.write_all(b"other").and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_frames(&host).unwrap(), b"other");
}

#[test]
fn a_server_learns_that_the_host_has_gone() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut host, server) = agent.tunnel(&listener);
    host.write_all(&frame::data_header(0)).unwrap();
    assert_eq!(read_all(&server), b"");
    drop(host);
    eventually(|| (&server).write_all(b"anyone?").is_err());
}

#[test]
fn a_stream_that_ends_before_its_last_frame_resets_the_server() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut host, server) = agent.tunnel(&listener);
    host.write_all(&frame::data(b"half")).unwrap();
    drop(host);
    assert_eq!(io::read_to_string(server).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_server_that_aborts_gets_its_data_through_and_no_last_frame() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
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
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::listen(&listener, 1).unwrap();
    let hosts: Vec<_> = (0..200).map(|_| agent.call(listener.local_addr().unwrap().port())).collect();
    thread::spawn(move || listener.incoming().for_each(|server| drop(server.unwrap().write_all(b"served"))));
    assert!(hosts.into_iter().all(|host| read_frames(&ready(host)).unwrap() == b"served"));
}

#[test]
fn a_server_that_closes_its_half_first_still_gets_everything() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (host, mut server) = agent.tunnel(&listener);
    let data = vec![7; 3_000_000];
    server.write_all(b"greeting").and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_frames(&host).unwrap(), b"greeting");
    let frames = [&frame::data(&data)[..], &frame::data_header(0)].concat();
    thread::scope(|scope| {
        scope.spawn(|| (&host).write_all(&frames).unwrap());
        assert!(read_all(&server) == data);
    });
}
