//! As much of HTTP/1.1 as the socket needs: one request on each connection.
//!
//! `httparse` does the parsing. The rest is our own because hyper needs an async runtime, which each VM's
//! process would have to start and hold in memory. The blocking servers (`tiny_http`, and Firecracker's
//! `micro_http`) keep the connection to themselves, and a request here needs it: one that has waited
//! checks that its client is still connected before it takes effect.

use std::io::{self, Read, Write};

use ramet_protocol::limits::MAX_VMM_REQUEST_BYTES;
use ramet_protocol::vmm::FailureCode;
use serde::Serialize;

use crate::{Error, Result};

pub struct Request {
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

pub struct Response {
    status: &'static str,
    content_type: &'static str,
    body: Vec<u8>,
}

pub fn read_request(stream: &mut (impl Read + Write)) -> Result<Request> {
    let too_long = || Error::bad_request(format_args!("a request has at most {MAX_VMM_REQUEST_BYTES} bytes"));
    let cut = || Error::bad_request("the request is cut short");
    let mut bytes = Vec::new();
    let mut chunk = [0; 4096];
    loop {
        match stream.read(&mut chunk) {
            Ok(count @ 1..) => bytes.extend_from_slice(&chunk[..count]),
            _ => return Err(cut()),
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Request::new(&mut headers);
        let head_length = match head
            .parse(&bytes)
            .map_err(|error| Error::bad_request(format_args!("bad HTTP: {error}")))?
        {
            httparse::Status::Complete(length) => length,
            httparse::Status::Partial if bytes.len() < MAX_VMM_REQUEST_BYTES => continue,
            httparse::Status::Partial => return Err(too_long()),
        };
        let header = |name: &str| {
            head.headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))
                .map(|header| header.value)
        };
        let length = header("content-length")
            .map_or(Some(0), |value| str::from_utf8(value).ok()?.parse::<usize>().ok());
        let Some(length) = length.filter(|_| header("transfer-encoding").is_none()) else {
            return Err(Error::bad_request("a body needs a valid Content-Length"));
        };
        if length.saturating_add(head_length) > MAX_VMM_REQUEST_BYTES {
            return Err(too_long());
        }
        if header("expect").is_some() {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").map_err(|_| cut())?;
        }
        let mut body = vec![0; length];
        (&bytes[head_length..]).chain(stream).read_exact(&mut body).map_err(|_| cut())?;
        return Ok(Request {
            method: head.method.unwrap_or_default().to_owned(),
            path: head.path.unwrap_or_default().to_owned(),
            body,
        });
    }
}

impl Response {
    pub fn json(value: &impl Serialize) -> Self {
        let mut body = serde_json::to_vec(value).unwrap_or_default();
        body.push(b'\n');
        Self { status: "200 OK", content_type: "application/json", body }
    }

    pub fn text(body: Vec<u8>) -> Self {
        Self { status: "200 OK", content_type: "text/plain", body }
    }

    pub fn failure(error: Error) -> Self {
        let status = match error.0.code {
            FailureCode::BadRequest => "400 Bad Request",
            FailureCode::NotFound => "404 Not Found",
            FailureCode::WrongState => "409 Conflict",
            FailureCode::NoSpace => "507 Insufficient Storage",
            FailureCode::Internal => "500 Internal Server Error",
        };
        Self { status, ..Self::json(&error) }
    }

    pub fn write(&self, stream: &mut impl Write) -> io::Result<()> {
        let Self { status, content_type, body } = self;
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), body].concat())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn read(text: &str) -> std::result::Result<Request, String> {
        read_request(&mut VecDeque::from(text.as_bytes().to_vec())).map_err(|error| error.to_string())
    }

    #[test]
    fn a_body_longer_than_one_read_arrives_whole() {
        let body = "x".repeat(10_000);
        let request = read(&format!("POST /boot HTTP/1.1\r\ncontent-LENGTH: 10000\r\n\r\n{body}")).unwrap();
        assert_eq!((&*request.method, &*request.path, &*request.body), ("POST", "/boot", body.as_bytes()));
    }

    #[test]
    fn each_bad_request_is_named() {
        for (text, reason) in [
            ("\x00\x01", "bad HTTP"),
            ("GET /vm HTTP/1.1\r\n", "cut short"),
            ("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\n{}", "cut short"),
            ("POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "Content-Length"),
            ("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", "Content-Length"),
            ("POST / HTTP/1.1\r\nContent-Length: 18446744073709551615\r\n\r\n", "at most"),
        ] {
            assert!(read(text).err().unwrap().contains(reason), "{text}");
        }
    }
}
