//! A blocking client of a VMM's socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Failure;
use crate::unix;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The VMM answered with a failure.
    #[error(transparent)]
    Refused(Failure),
    #[error("no answer from the VMM: {0}")]
    Unreachable(#[from] io::Error),
}

pub fn put<T: DeserializeOwned>(socket: &Path, route: &str, body: &impl Serialize) -> Result<T, Error> {
    decode(exchange(socket, "PUT", route, &serde_json::to_vec(body).map_err(io::Error::from)?)?)
}

/// The value or the refusal in a reply's status and body.
pub fn decode<T: DeserializeOwned>((status, body): (u16, Vec<u8>)) -> Result<T, Error> {
    if status < 300 {
        Ok(serde_json::from_slice(&body).map_err(io::Error::from)?)
    } else {
        Err(Error::Refused(serde_json::from_slice(&body).map_err(io::Error::from)?))
    }
}

/// Makes one HTTP request on a Unix socket, and returns the reply's status and body.
pub fn exchange(socket: &Path, method: &str, route: &str, body: &[u8]) -> io::Result<(u16, Vec<u8>)> {
    let mut stream = unix::connect(socket)?;
    // A GET waits for nothing, so only a process that hangs takes this long.
    stream.set_read_timeout((method == "GET").then_some(Duration::from_secs(120)))?;
    stream.write_all(&request(method, route, body))?;
    read_reply(BufReader::new(stream))
}

pub fn request(method: &str, route: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "{method} {route} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// The status and the body.
pub fn read_reply(mut reader: impl BufRead) -> io::Result<(u16, Vec<u8>)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut reply = httparse::Response::new(&mut headers);
    reply.parse(&head).map_err(io::Error::other)?;
    let length = reply.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
    let mut body = Vec::new();
    reader.take(length.unwrap_or(0)).read_to_end(&mut body)?;
    Ok((reply.code.unwrap_or(500), body))
}
