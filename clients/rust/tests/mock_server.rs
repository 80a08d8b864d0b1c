//! The client against small servers that script the bytes on the wire.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ramet_client::websocket::{Message, Received};
use ramet_client::{Client, Endpoint, EventFilter, Remote, Request, StreamedEvent};
use ramet_protocol::api::{Failure, StreamEvent};
use tempfile::TempDir;
use tungstenite::WebSocket;
use tungstenite::protocol::Role;

const TIMEOUT: Duration = Duration::from_secs(60);
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

/// Passes each connection to `serve`, one after the other. The socket lasts as long as the directory.
fn mock(mut serve: impl FnMut(BufReader<UnixStream>) + Send + 'static) -> (Client, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("api");
    let listener = UnixListener::bind(&path).unwrap();
    thread::spawn(move || listener.incoming().for_each(|stream| serve(BufReader::new(stream.unwrap()))));
    (Client::new(Endpoint::Unix(path)).with_timeout(TIMEOUT), directory)
}

/// Answers each request with these bytes, and hangs up.
fn answering(reply: String) -> (Client, TempDir) {
    mock(move |mut stream| {
        read_head(&mut stream);
        stream.get_mut().write_all(reply.as_bytes()).unwrap();
    })
}

fn read_head(stream: &mut impl BufRead) -> Vec<String> {
    stream.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect()
}

/// Returns nothing if the body is truncated.
fn read_chunks(stream: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let length = u64::from_str_radix(&stream.lines().next()?.unwrap(), 16).unwrap();
        stream.take(length).read_to_end(&mut body).unwrap();
        stream.lines().next()?.unwrap();
        if length == 0 {
            return Some(body);
        }
    }
}

fn reply(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn get(client: &Client) -> anyhow::Result<String> {
    Ok(String::from_utf8(client.exchange(Request::new("GET", "/"))?.1)?)
}

#[test]
fn a_call_over_tcp_carries_the_host_and_the_key() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let head = read_head(&mut stream);
        stream.get_mut().write_all(reply(200, "{}").as_bytes()).unwrap();
        head
    });
    let remote = Remote::parse(&format!("http://{address}"), None).unwrap();
    Client::new(Endpoint::Remote(remote)).with_api_key(Some("key".into())).revoke_token("a/b").unwrap();
    let host = format!("Host: {address}");
    let expected =
        ["DELETE /v1/tokens/a%2Fb HTTP/1.1", &host, "Authorization: Bearer key", "Content-Length: 0"];
    assert_eq!(server.join().unwrap(), expected);
}

#[test]
fn a_chunked_body_is_joined_and_a_cut_one_is_an_error() {
    let whole = "2\r\nab\r\nA;x=y\r\n\r\n23456789\r\n0\r\n\r\n";
    let read = |body: &str| get(&answering(format!("{CHUNKED}{body}")).0).ok();
    assert_eq!(read(whole).as_deref(), Some("ab\r\n23456789"));
    assert!((0..whole.len()).all(|length| read(&whole[..length]).is_none()));
}

#[test]
fn a_large_body_arrives_whole_however_it_is_delimited() {
    let body = "0123456789".repeat(500_000);
    for wire in [
        reply(200, &body),
        format!("HTTP/1.0 200 OK\r\n\r\n{body}"),
        format!("{CHUNKED}{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
    ] {
        assert!(get(&answering(wire).0).unwrap() == body);
    }
}

#[test]
fn all_that_arrived_is_read_before_a_cut_is_reported() {
    let (client, _directory) = answering(format!("{CHUNKED}1\r\na\r\n1\r\nb\r\n"));
    let mut body = Vec::new();
    let error = client.export_snapshot("s").unwrap().read_to_end(&mut body).unwrap_err();
    assert_eq!(body, b"ab");
    assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
}

#[test]
fn a_server_that_gives_no_failure_is_described() {
    let error = |wire: String| format!("{:#}", answering(wire).0.status().unwrap_err());
    assert_eq!(error(String::new()), "the daemon did not answer: the connection closed");
    assert_eq!(error(reply(502, "<html>")), "the server answered HTTP 502");
    assert!(error("\x15\x03\x03\0\x02\x02\x32".into()).starts_with("the daemon did not answer"));
}

#[test]
fn a_silent_server_times_out() {
    let (client, _directory) = mock(|mut stream| drop(io::copy(&mut stream, &mut io::sink())));
    let error = get(&client.with_timeout(Duration::from_millis(20))).unwrap_err();
    assert_eq!(error.to_string(), "no answer in 20ms");
}

#[test]
fn a_refusal_is_heard_in_the_middle_of_a_request() {
    let (client, _directory) = answering(reply(400, r#"{"code": "BAD_REQUEST", "message": "too big"}"#));
    let endless = client.import_snapshot(None, io::repeat(0)).unwrap_err();
    assert_eq!(endless.downcast::<Failure>().unwrap().message, "too big");
    let large = Request::new("POST", "/").body("text/plain", vec![0; 8 << 20]);
    assert_eq!(client.exchange(large).unwrap().0, 400);
}

#[test]
fn an_upload_arrives_whole_and_one_that_cannot_be_read_is_left_unfinished() {
    let (sender, bodies) = mpsc::channel();
    let (client, directory) = mock(move |mut stream| {
        read_head(&mut stream);
        sender.send(read_chunks(&mut stream)).unwrap();
        let _ = stream.get_mut().write_all(reply(200, r#"{"images": []}"#).as_bytes());
    });
    let archive: Vec<u8> = (0..1_000_000_u32).map(|index| (index % 251) as u8).collect();
    client.import_images(None, &archive[..]).unwrap().follow(drop).unwrap();
    assert!(bodies.recv().unwrap().unwrap() == archive);

    let unreadable = std::fs::File::open(directory.path()).unwrap();
    assert!(client.import_images(None, archive.chain(unreadable)).is_err());
    assert_eq!(bodies.recv().unwrap(), None);
}

#[test]
fn a_request_is_sent_before_its_reply_is_awaited() {
    let (sender, answered) = mpsc::channel();
    let (client, _directory) = mock(move |mut stream| {
        read_head(&mut stream);
        stream.read_exact(&mut [0; 2]).unwrap();
        stream.get_mut().write_all(reply(404, "").as_bytes()).unwrap();
        sender.send(()).unwrap();
    });
    let pending = client.begin(Request::new("POST", "/").body("text/plain", "hi")).unwrap();
    answered.recv_timeout(TIMEOUT).unwrap();
    assert!(pending.is_sent() && pending.is_answered());
    assert_eq!(pending.reply().unwrap().status, 404);
}

#[test]
fn a_connection_is_kept_until_the_server_closes_it() {
    let (sender, closed) = mpsc::channel();
    let mut number = 0;
    // It answers three requests on each connection: one with no body, and two with the connection's number.
    let (client, _directory) = mock(move |mut stream| {
        let numbered = reply(200, &number.to_string());
        for wire in ["HTTP/1.1 204 \r\n\r\n", &numbered, &numbered] {
            read_head(&mut stream);
            let _ = stream.get_mut().write_all(wire.as_bytes());
        }
        stream.get_ref().shutdown(Shutdown::Both).unwrap();
        number += 1;
        let _ = sender.send(());
    });
    let client = client.with_keep_alive();
    client.connect().unwrap();
    let call = || get(&client).unwrap();
    assert_eq!([call(), call(), call()], ["", "0", "0"]);
    closed.recv().unwrap();
    assert_eq!([call(), call()], ["", "1"]);
}

#[test]
fn an_event_is_passed_on_while_its_stream_stays_open() {
    let json = r#"{"id": 7, "time": "t", "subject": "", "kind": "created"}"#;
    let (client, _directory) = mock(move |mut stream| {
        read_head(&mut stream);
        let events = format!("event: missed\ndata: {{}}\n\nid: 7\ndata: {json}\n\n");
        write!(stream.get_mut(), "{CHUNKED}{:x}\r\n{events}\r\n", events.len()).unwrap();
        let _ = io::copy(&mut stream, &mut io::sink());
    });
    let mut events = client.follow_events(&EventFilter { after: 0, vm: None, all: false }).unwrap();
    assert!(matches!(events.next(), Some(Ok(StreamedEvent::Missed))));
    assert!(matches!(events.next(), Some(Ok(StreamedEvent::Event { event, .. })) if event.id == 7));
}

#[test]
fn a_websocket_keeps_the_message_that_came_with_the_upgrade() {
    let (client, _directory) = mock(|mut stream| {
        read_head(&mut stream);
        let ready = serde_json::to_vec(&StreamEvent::Ready).unwrap();
        let head = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
        stream.get_mut().write_all(&[&head[..], &[0x81, ready.len() as u8], &ready].concat()).unwrap();
        let mut socket = WebSocket::from_raw_socket(stream.into_inner(), Role::Server, None);
        let echo = socket.read().unwrap();
        socket.send(echo).unwrap();
    });
    let (mut receiver, mut sender) = client.open_exec("vm").unwrap();
    assert!(matches!(receiver.receive().unwrap(), Received::Event(StreamEvent::Ready)));
    sender.write_all(b"ping").unwrap();
    assert_eq!(receiver.message().unwrap(), Message::binary(&b"ping"[..]));
    assert_eq!(receiver.message().unwrap_err().to_string(), "the connection to the daemon was lost");
}
