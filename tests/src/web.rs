//! Web servers and clients, in a guest and on the host's loopback.
//!
//! The clients are bare TCP streams, because the tests of ports watch the connection itself: they hold
//! it open, count its bytes, and expect the server's close to come through.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use ramet_protocol::net::HOST_ADDRESS;

use crate::{TIMEOUT, Vm};

#[track_caller]
pub fn connect(port: u16) -> TcpStream {
    connect_at(Ipv4Addr::LOCALHOST.into(), port)
}

#[track_caller]
pub fn connect_at(address: IpAddr, port: u16) -> TcpStream {
    let stream = TcpStream::connect((address, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

#[track_caller]
pub fn ask(mut stream: TcpStream, host: &str) -> TcpStream {
    stream.write_all(format!("GET / HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).unwrap();
    stream
}

/// The status and the body.
#[track_caller]
pub fn answer(stream: TcpStream) -> (u16, String) {
    let text = io::read_to_string(stream).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").expect(&text);
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.trim_end().to_owned())
}

/// The page at a port of the host.
#[track_caller]
pub fn get(port: u16) -> String {
    let (status, body) = answer(ask(connect(port), "localhost"));
    assert_eq!(status, 200, "{body}");
    body
}

/// Serves one page on the host's loopback until the tests end, and returns its port.
pub fn serve_on_host(page: &'static str) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    serve_on(listener, page);
    port
}

pub fn serve_on(listener: TcpListener, page: &'static str) {
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(&client, "HTTP/1.0 200 OK\r\n\r\n{page}");
        }
    });
}

impl Vm<'_> {
    /// Starts BusyBox's web server, whose backlog is 9, on `[ADDRESS:]PORT`.
    #[track_caller]
    pub fn serve_page(&self, listen: &str, page: &str) {
        let directory = format!("'/run/web/{listen}'");
        self.sh(&format!(
            "mkdir -p {directory}; echo '{page}' >{directory}/index.html; httpd -p '{listen}' -h {directory}"
        ));
    }

    /// The host's port that leads to this port of the guest.
    #[track_caller]
    pub fn host_port(&self, port: u16) -> u16 {
        let published = self.inspect().ports.into_iter().find(|published| published.port == port).unwrap();
        assert_eq!(published.error, None);
        published.host_port
    }

    /// The page at a port of the host's loopback, or nothing if the connection is refused.
    #[track_caller]
    pub fn fetch_from_host(&self, port: u16) -> Option<String> {
        self.fetch(&format!("{HOST_ADDRESS}:{port}"))
    }

    /// As [`Vm::fetch_from_host`], from `HOST:PORT`.
    #[track_caller]
    pub fn fetch(&self, server: &str) -> Option<String> {
        let fetched = self.attempt("exec", &["--", "wget", "-qO-", &format!("http://{server}/")]);
        (!fetched.stderr.contains("refused")).then(|| fetched.ok())
    }
}
