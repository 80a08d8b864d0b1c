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

use crate::autostart;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_JSON_BYTES: u64 = 1 << 30;

pub enum Client {
    Local { home: Home, may_start: bool },
    Remote { authority: String, api_key: Option<String> },
}

/// A reply whose head has been read.
pub struct Reply {
    pub status: u16,
    pub content_length: Option<u64>,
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
        let Some(url) = var("RAMET_URL") else {
            return Ok(Self::Local { home: Home::from_env()?, may_start: true });
        };
        let api_key = var("RAMET_API_KEY");
        ensure!(
            api_key.as_deref().is_none_or(is_one_word),
            "RAMET_API_KEY holds a character that no key has"
        );
        Ok(Self::Remote { authority: authority(&url)?, api_key })
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.send("GET", route, &[], &[])?.json()
    }

    pub fn delete<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.send("DELETE", route, &[], &[])?.json()
    }

    pub fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send("POST", route, &[("Content-Type", "application/json")], &serde_json::to_vec(body)?)?.json()
    }

    /// Makes a request and reads the head of its reply. A refusal is an error that holds a [`Failure`].
    pub fn send(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<Reply> {
        let mut head = format!("{method} {route} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
        match self {
            Self::Local { .. } => head += "Host: localhost\r\n",
            Self::Remote { authority, api_key } => {
                head += &format!("Host: {authority}\r\n");
                head.extend(api_key.iter().map(|key| format!("Authorization: Bearer {key}\r\n")));
            }
        }
        head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        let mut socket = self.connect()?;
        // A daemon that refuses a request may close before it has read it all, and still say why.
        let sent = socket.write_all(&[head.as_bytes(), b"\r\n", body].concat());
        let reply = Reply::read(socket).map_err(|error| sent.err().unwrap_or(error));
        let reply = reply.context("the daemon did not answer")?;
        if reply.status < 300 {
            return Ok(reply);
        }
        let status = reply.status;
        Err(reply.json::<Failure>().map_or_else(|_| anyhow!("the server answered HTTP {status}"), Into::into))
    }

    pub fn connect(&self) -> Result<Socket> {
        let descriptor: OwnedFd = match self {
            Self::Local { home, may_start: true } => autostart::connect(home)?.into(),
            Self::Local { home, may_start: false } => ramet_protocol::unix::connect(&home.socket())?.into(),
            Self::Remote { authority, .. } => connect_tcp(authority)
                .with_context(|| format!("cannot reach the daemon at {authority}, which RAMET_URL names"))?
                .into(),
        };
        Ok(descriptor.into())
    }
}

impl Reply {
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
        let length = reply.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let content_length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
        Ok(Self { status: reply.code.unwrap_or(500), content_length, stream })
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let what = "cannot read the daemon's answer";
        let length = self.content_length.context("it states no length").context(what)?;
        let mut body = Vec::new();
        self.stream.take(length.min(MAX_JSON_BYTES)).read_to_end(&mut body).context(what)?;
        serde_json::from_slice(&body).context(what)
    }
}

fn is_one_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// The `HOST:PORT` of a URL.
fn authority(url: &str) -> Result<String> {
    let host = url.strip_prefix("http://").map(|rest| rest.trim_end_matches('/'));
    let Some(host) = host.filter(|host| is_one_word(host) && !host.contains(['/', '@', '?', '#'])) else {
        bail!("RAMET_URL must look like http://HOST:PORT, which {url:?} does not");
    };
    Ok(if host.ends_with(']') || !host.contains(':') { format!("{host}:80") } else { host.to_owned() })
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
    fn a_url_is_plain_http_with_no_path() {
        assert_eq!(authority("http://127.0.0.1:7000/").unwrap(), "127.0.0.1:7000");
        assert_eq!(authority("http://[::1]").unwrap(), "[::1]:80");
        for url in ["https://a:1", "a:1", "http://", "http://a:1/v1", "http://a b"] {
            assert!(authority(url).is_err(), "{url}");
        }
    }
}
