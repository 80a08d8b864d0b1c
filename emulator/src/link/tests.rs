use std::io::{BufReader, ErrorKind};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};

use ramet_protocol::limits::FORWARD_WINDOW_BYTES;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Both ends of a link, with a server's socket behind the inner one.
struct Rig {
    outer: Arc<Link>,
    inner: Arc<Link>,
    server: UnixListener,
    target: Target,
    _directory: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let start = |socket: UnixStream, connect| {
            let link = Link::new(socket.try_clone().unwrap(), connect);
            let receiver = link.clone();
            thread::spawn(move || receiver.receive(&mut BufReader::new(socket)));
            link
        };
        let (outer, inner) = UnixStream::pair().unwrap();
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("server");
        Self {
            outer: start(outer, None),
            inner: start(inner, Some(Box::new(Target::connect))),
            server: UnixListener::bind(&path).unwrap(),
            target: Target::Unix(path.into()),
            _directory: directory,
        }
    }

    fn dial(&self, target: Target) -> UnixStream {
        let (client, accepted) = UnixStream::pair().unwrap();
        let link = self.outer.clone();
        thread::spawn(move || link.forward(accepted.into(), target));
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        client
    }

    /// The client's and the server's end of a new connection.
    fn connect(&self) -> (UnixStream, UnixStream) {
        (self.dial(self.target.clone()), self.server.accept().unwrap().0)
    }

    fn assert_all_freed(&self) {
        assert!(self.outer.drain(TIMEOUT) && self.inner.drain(TIMEOUT));
    }
}

fn read_all(mut from: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_reply_after_a_half_close_arrives_whole() {
    let rig = Rig::new();
    let (mut client, mut server) = rig.connect();
    let request: Vec<u8> = (0..5 * FORWARD_WINDOW_BYTES + 1).map(|n| (n % 251) as u8).collect();
    thread::spawn(move || {
        let request = read_all(&server);
        server.write_all(&request).unwrap();
    });
    client.write_all(&request).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert!(read_all(client) == request);
    rig.assert_all_freed();
}

#[test]
fn a_reader_that_stalls_stops_its_writer_and_no_one_else() {
    let rig = Rig::new();
    let (stalled, mut flooder) = rig.connect();
    flooder.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let mut sent = 0;
    while let Ok(count) = flooder.write(&[7; 4096]) {
        sent += count;
        assert!(sent < 64 * FORWARD_WINDOW_BYTES, "nothing holds the writer back");
    }
    let (client, mut server) = rig.connect();
    server.write_all(b"hello").unwrap();
    drop((server, flooder));
    assert_eq!(read_all(client), b"hello");
    assert_eq!(read_all(stalled).len(), sent);
    rig.assert_all_freed();
}

#[test]
fn a_client_that_leaves_fails_the_servers_writes() {
    let rig = Rig::new();
    let (client, mut server) = rig.connect();
    drop(client);
    let error = io::copy(&mut io::repeat(0), &mut server).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset));
    rig.assert_all_freed();
}

#[test]
fn a_server_that_answers_early_and_closes_is_heard() {
    let rig = Rig::new();
    let (mut client, mut server) = rig.connect();
    server.write_all(b"too large").unwrap();
    drop(server);
    assert!(io::copy(&mut io::repeat(0), &mut client).is_err());
    let mut reply = [0; 9];
    client.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"too large");
    rig.assert_all_freed();
}

#[test]
fn a_connection_to_nothing_is_closed() {
    let rig = Rig::new();
    assert_eq!(read_all(rig.dial(Target::Unix("/nonexistent/socket".into()))), b"");
    rig.assert_all_freed();
}

#[test]
fn connections_at_once_keep_their_own_bytes() {
    let rig = Rig::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    Arc::new(Listener::Tcp(listener)).forward(rig.outer.clone(), rig.target.clone()).unwrap();
    let clients: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    for (n, mut client) in clients.iter().enumerate() {
        client.write_all(&[n as u8; 100]).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
    }
    for server in rig.server.incoming().take(clients.len()) {
        let mut server = server.unwrap();
        let request = read_all(&server);
        server.write_all(&request).unwrap();
    }
    for (n, client) in clients.iter().enumerate() {
        assert_eq!(read_all(client), [n as u8; 100]);
    }
    rig.assert_all_freed();
}

#[test]
fn a_closed_listener_refuses_connections() {
    let rig = Rig::new();
    let Target::Unix(path) = &rig.target else { unreachable!() };
    Listener::Unix(rig.server.try_clone().unwrap()).close();
    assert_eq!(UnixStream::connect(path).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_emulated_host_cannot_make_the_supervisor_connect() {
    let open = Frame::Open(StreamId(1), Target::Unix("/nonexistent/socket".into())).encode().unwrap();
    let error = Link::new(io::sink(), None).receive(&mut &open[..]).unwrap_err();
    assert!(error.to_string().contains("may not"), "{error}");
}

#[test]
fn a_peer_that_ignores_the_window_is_cut_off() {
    let link = Link::new(io::sink(), None);
    link.add(StreamId(1), &Target::Unix("server".into())).unwrap();
    let flood = Frame::Data(StreamId(1), vec![0; 1024]).encode().unwrap().repeat(FORWARD_WINDOW_BYTES / 512);
    let error = link.receive(&mut &flood[..]).unwrap_err();
    assert!(error.to_string().contains("window"), "{error}");
}

#[test]
fn a_ports_connection_ends_for_one_side_as_the_other_ended_it() {
    let rig = Rig::new();
    for (is_server_first, is_reset) in [(true, true), (false, true), (true, false), (false, false)] {
        let [outside, inside] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let client = TcpStream::connect(outside.local_addr().unwrap()).unwrap();
        let link = rig.outer.clone();
        let target = Target::Port(inside.local_addr().unwrap());
        thread::spawn(move || link.forward(outside.accept().unwrap().0.into(), target));
        let server = inside.accept().unwrap().0;
        let (mut first, mut second) = if is_server_first { (server, client) } else { (client, server) };
        second.set_read_timeout(Some(TIMEOUT)).unwrap();
        first.write_all(b"half").and_then(|()| second.read_exact(&mut [0; 4])).unwrap();
        rustix::net::sockopt::set_socket_linger(&first, is_reset.then_some(Duration::ZERO)).unwrap();
        drop(first);
        let end = second.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(end, if is_reset { Err(ErrorKind::ConnectionReset) } else { Ok(0) });
    }
    rig.assert_all_freed();
}
