//! An HTTP server on loopback, which lives as long as the tests.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine};

pub struct Request {
    pub path: String,
    headers: Vec<String>,
}

impl Request {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self.headers.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(other, _)| other.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    pub fn is_from(&self, user_and_password: &str) -> bool {
        self.header("authorization") == format!("Basic {}", BASE64_STANDARD.encode(user_and_password))
    }
}

/// Each of `headers` ends in CRLF.
pub fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// Returns its address.
pub fn serve(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut lines =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let Some(path) = lines.next().and_then(|line| Some(line.split(' ').nth(1)?.to_owned())) else {
                continue;
            };
            let request = Request { path, headers: lines.collect() };
            let _ = stream.write_all(&answer(&request));
        }
    });
    address
}
