//! A blocking client of the daemon, with one connection for each request. It starts no runtime and
//! no thread, because its start-up time is part of every command's.

use std::env;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ramet_control::home::Home;
use ramet_protocol::api::Failure;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::{autostart, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_JSON_BYTES: u64 = 1 << 30;
const CHUNK_BYTES: usize = 256 << 10;
pub const JSON: (&str, &str) = ("Content-Type", "application/json");

pub enum Client {
    Local { home: Home, may_start: bool, api_key: Option<String> },
    Remote { authority: String, is_secure: bool, api_key: Option<String> },
}

/// A reply whose head has been read.
pub struct Reply {
    pub status: u16,
    pub content_length: Option<u64>,
    is_chunked: bool,
    /// What follows the head. After an upgrade, `get_ref().try_clone()` is the other direction.
    pub stream: BufReader<Socket>,
}

/// Makes a user's text one segment of a route, or one value in a query.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    match text {
        // Spelled plainly, it would lead to /v1/vms/snapshots.
        "snapshots" => "%73napshots".to_owned(),
        _ => utf8_percent_encode(text, RESERVED).to_string(),
    }
}

impl Client {
    /// The daemon at `RAMET_URL`, or else the local one, which the first request starts.
    pub fn from_env() -> Result<Self> {
        let var =
            |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let api_key = var("RAMET_API_KEY");
        ensure!(
            api_key.as_deref().is_none_or(is_one_word),
            "RAMET_API_KEY holds a character that no key has"
        );
        let Some(url) = var("RAMET_URL") else {
            return Ok(Self::Local { home: Home::from_env()?, may_start: true, api_key });
        };
        let (authority, is_secure) = authority(&url)?;
        Ok(Self::Remote { authority, is_secure, api_key })
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.send("GET", route, &[], &[])?.json()
    }

    pub fn delete<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.send("DELETE", route, &[], &[])?.json()
    }

    pub fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send("POST", route, &[JSON], &serde_json::to_vec(body)?)?.json()
    }

    pub fn put<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send("PUT", route, &[JSON], &serde_json::to_vec(body)?)?.json()
    }

    pub fn patch<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send("PATCH", route, &[JSON], &serde_json::to_vec(body)?)?.json()
    }

    /// Makes a request and reads the head of its reply. A refusal is an error that holds a [`Failure`].
    pub fn send(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<Reply> {
        let head = self.head(method, route, headers) + &format!("Content-Length: {}\r\n\r\n", body.len());
        let mut socket = self.connect()?;
        let sent = socket.write_all(&[head.as_bytes(), body].concat());
        Reply::after(socket, sent)
    }

    /// As [`Self::send`], for a `POST` of any length.
    pub fn upload(&self, route: &str, headers: &[(&str, &str)], mut body: impl Read) -> Result<Reply> {
        let head = self.head("POST", route, headers) + "Transfer-Encoding: chunked\r\n\r\n";
        let mut socket = self.connect()?;
        let (mut sent, mut chunk) = (socket.write_all(head.as_bytes()), vec![0; CHUNK_BYTES]);
        while sent.is_ok() {
            let length = body.read(&mut chunk)?;
            sent =
                socket.write_all(&[format!("{length:x}\r\n").as_bytes(), &chunk[..length], b"\r\n"].concat());
            if length == 0 {
                break;
            }
        }
        drop(body);
        Reply::after(socket, sent)
    }

    fn head(&self, method: &str, route: &str, headers: &[(&str, &str)]) -> String {
        let (host, api_key) = match self {
            Self::Local { api_key, .. } => ("localhost", api_key),
            Self::Remote { authority, api_key, .. } => (authority.as_str(), api_key),
        };
        let mut head = format!("{method} {route} HTTP/1.1\r\nHost: {host}\r\n");
        head.extend(api_key.iter().map(|key| format!("Authorization: Bearer {key}\r\n")));
        head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        head
    }

    pub fn connect(&self) -> Result<Socket> {
        let descriptor: OwnedFd = match self {
            Self::Local { home, may_start: true, .. } => autostart::connect(home)?.into(),
            Self::Local { home, may_start: false, .. } => {
                ramet_protocol::unix::connect(&home.socket())?.into()
            }
            Self::Remote { authority, is_secure, .. } => {
                let what = || format!("cannot reach the daemon at {authority}, which RAMET_URL names");
                let stream = connect_tcp(authority).with_context(what)?;
                if *is_secure {
                    tls::connect(authority, stream).with_context(what)?.into()
                } else {
                    stream.into()
                }
            }
        };
        Ok(descriptor.into())
    }
}

impl Reply {
    /// A daemon that refuses a request may close before it has read it all, and still say why.
    fn after(socket: Socket, sent: io::Result<()>) -> Result<Self> {
        let reply = Self::read(socket).map_err(|error| sent.err().unwrap_or(error));
        let reply = reply.context("the daemon did not answer")?;
        if reply.status < 300 {
            return Ok(reply);
        }
        let status = reply.status;
        Err(reply.json::<Failure>().map_or_else(|_| anyhow!("the server answered HTTP {status}"), Into::into))
    }

    fn read(socket: Socket) -> io::Result<Self> {
        let mut stream = BufReader::new(socket);
        let mut limited = (&mut stream).take(MAX_HEAD_BYTES);
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if limited.read_until(b'\n', &mut head)? == 0 {
                return Err(io::Error::other("the connection closed"));
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut reply = httparse::Response::new(&mut headers);
        reply.parse(&head).map_err(io::Error::other)?;
        let header = |name| {
            let header = reply.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(header.value).ok()
        };
        Ok(Self {
            status: reply.code.unwrap_or(500),
            content_length: header("content-length").and_then(|length| length.parse().ok()),
            is_chunked: header("transfer-encoding").is_some_and(|name| name.eq_ignore_ascii_case("chunked")),
            stream,
        })
    }

    /// The body, as it comes.
    pub fn body(self) -> Box<dyn BufRead> {
        if self.is_chunked {
            return Box::new(BufReader::new(Chunks { chunk: self.stream.take(0), has_ended: false }));
        }
        Box::new(self.stream.take(self.content_length.unwrap_or(u64::MAX)))
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let what = "cannot read the daemon's answer";
        let mut body = Vec::new();
        self.body().take(MAX_JSON_BYTES).read_to_end(&mut body).context(what)?;
        serde_json::from_slice(&body).context(what)
    }
}

/// Undoes the chunked coding of RFC 9112, section 7.1.
struct Chunks<R> {
    chunk: io::Take<R>,
    has_ended: bool,
}

impl<R: BufRead> Read for Chunks<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cut = || io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed");
        while self.chunk.limit() == 0 && !self.has_ended {
            let mut line = Vec::new();
            self.chunk.get_mut().take(MAX_HEAD_BYTES).read_until(b'\n', &mut line)?;
            // An empty line ends the chunk before.
            if line != b"\r\n" {
                let Ok(httparse::Status::Complete((_, length))) = httparse::parse_chunk_size(&line) else {
                    return Err(cut());
                };
                self.chunk.set_limit(length);
                self.has_ended = length == 0;
            }
        }
        match self.chunk.read(buffer)? {
            0 if !self.has_ended && !buffer.is_empty() => Err(cut()),
            length => Ok(length),
        }
    }
}

fn is_one_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// The `HOST:PORT` of a URL, and whether it asks for TLS.
fn authority(url: &str) -> Result<(String, bool)> {
    let (scheme, host) = url.trim_end_matches('/').split_once("://").unwrap_or_default();
    if !matches!(scheme, "http" | "https") || !is_one_word(host) || host.contains(['/', '@', '?', '#']) {
        bail!("RAMET_URL must look like http://HOST:PORT or https://HOST:PORT, which {url:?} does not");
    }
    let (is_secure, has_port) = (scheme == "https", !host.ends_with(']') && host.contains(':'));
    let port = if is_secure { 443 } else { 80 };
    Ok((if has_port { host.to_owned() } else { format!("{host}:{port}") }, is_secure))
}

fn connect_tcp(authority: &str) -> io::Result<TcpStream> {
    let mut last = io::Error::other("the name has no address");
    for address in authority.to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => last = error,
        }
    }
    Err(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_cannot_change_the_route() {
        assert_eq!(escape("a-1/../b?c %\r\n"), "a-1%2F%2E%2E%2Fb%3Fc%20%25%0D%0A");
    }

    #[test]
    fn a_chunked_body_is_joined_and_a_cut_one_is_an_error() {
        let read = |bytes: &[u8]| io::read_to_string(Chunks { chunk: bytes.take(0), has_ended: false }).ok();
        let whole = b"2\r\nab\r\nA;x=y\r\n\r\n23456789\r\n0\r\n";
        assert_eq!(read(whole).as_deref(), Some("ab\r\n23456789"));
        assert!((0..whole.len()).all(|length| read(&whole[..length]).is_none()));
    }

    #[test]
    fn a_url_is_http_or_https_with_no_path() {
        assert_eq!(authority("http://127.0.0.1:7000/").unwrap(), ("127.0.0.1:7000".into(), false));
        assert_eq!(authority("https://[::1]").unwrap(), ("[::1]:443".into(), true));
        for url in ["ftp://a:1", "a:1", "http://", "http://a:1/v1", "http://a b"] {
            assert!(authority(url).is_err(), "{url}");
        }
    }
}
