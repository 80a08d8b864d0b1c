//! How a daemon in an emulated host and its outer process talk to each other.
//!
//! The outer process connects to [`socket`], and then answers the daemon's requests, one line of JSON each. It
//! forwards each port that it takes to a loopback address of the daemon's, and frees them all when that
//! connection ends. A Unix socket in place of that address could not pass a reset on.
//!
//! It also keeps one connection waiting at [`fetcher_socket`], for the next job of the fetcher.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use ramet_protocol::api::Failure;
use ramet_protocol::limits::EMULATOR_BOOT_TIMEOUT;
use ramet_protocol::net::HOST_ADDRESS_VARIABLE;
use ramet_protocol::unix;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::bind::bind;
use crate::error::{Context, Error, Result};
use crate::home::Home;

const UNREACHABLE: &str = "cannot reach the emulated host's outer process";
const MAX_REQUEST_BYTES: u64 = 8 << 10;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 1);

#[derive(Serialize, Deserialize)]
enum Request {
    Listen {
        address: Option<IpAddr>,
        port: Option<NonZeroU16>,
        to: SocketAddr,
    },
    Close {
        to: SocketAddr,
    },
    /// Its answer says that every earlier request has been carried out.
    Settle,
}

/// The port, for [`Request::Listen`].
type Answer = Result<Option<NonZeroU16>, Failure>;
type Requests = mpsc::UnboundedSender<(Request, oneshot::Sender<Answer>)>;

pub fn socket(home: &Home) -> PathBuf {
    home.path().join("run/outer")
}

pub fn fetcher_socket(home: &Home) -> PathBuf {
    home.path().join("run/fetch")
}

/// The outer process's side. `forward` passes a listener's connections on to an address in the
/// emulated host, until what it returns is dropped.
pub fn answer<T>(
    daemon: &std::os::unix::net::UnixStream,
    forward: impl Fn(TcpListener, SocketAddr) -> io::Result<T>,
) -> io::Result<()> {
    let mut requests = io::BufReader::new(daemon);
    let mut answers = daemon;
    let mut forwarded = HashMap::new();
    loop {
        let mut line = String::new();
        (&mut requests).take(MAX_REQUEST_BYTES).read_line(&mut line)?;
        let answer = match serde_json::from_str(&line)? {
            Request::Listen { address, port, to } => bind(address, port).and_then(|(port, listeners)| {
                let guards = listeners.into_iter().map(|listener| forward(listener, to));
                let guards = guards.collect::<io::Result<Vec<_>>>().context("cannot forward a port")?;
                forwarded.insert(to, guards);
                Ok(Some(port))
            }),
            Request::Close { to } => {
                forwarded.remove(&to);
                Ok(None)
            }
            Request::Settle => Ok(None),
        };
        let answer: Answer = answer.map_err(|Error { code, message }| Failure { code, message });
        answers.write_all(&line_of(&answer)?)?;
    }
}

/// The daemon's side.
pub(super) struct Outer {
    pub real_loopback: Ipv4Addr,
    fetchers: UnixListener,
    requests: Requests,
    /// Each port gets a loopback address of its own, so that a late connection reaches no other port.
    next_address: AtomicU32,
}

/// A port that the outer process holds until this ends or is dropped.
pub(super) struct Forwarding {
    requests: Requests,
    to: SocketAddr,
}

impl Outer {
    /// Waits for the outer process to connect.
    pub async fn accept(home: &Home) -> Result<Self> {
        let path = fetcher_socket(home);
        let fetchers = listen(&path).context(format!("cannot listen on {}", path.display()))?;
        let real_loopback = std::env::var(HOST_ADDRESS_VARIABLE)
            .ok()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| Error::internal(format!("{HOST_ADDRESS_VARIABLE} is not set")))?;
        let stream = next_call(&listen(&socket(home)).context(UNREACHABLE)?).await?;
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(ask_each(stream, queue));
        Ok(Self { real_loopback, fetchers, requests, next_address: AtomicU32::new(FIRST_ADDRESS.to_bits()) })
    }

    pub async fn fetcher(&self) -> Result<UnixStream> {
        next_call(&self.fetchers).await
    }

    pub async fn bind(
        &self,
        address: Option<IpAddr>,
        port: Option<NonZeroU16>,
    ) -> Result<(NonZeroU16, TcpListener, Forwarding)> {
        let inner = Ipv4Addr::from_bits(self.next_address.fetch_add(1, Ordering::Relaxed));
        let (inner_port, mut listeners) = bind(Some(inner.into()), None)?;
        let listener = listeners.remove(0);
        let to = SocketAddr::from((inner, inner_port.get()));
        let forwarding = Forwarding { requests: self.requests.clone(), to };
        match ask(&self.requests, Request::Listen { address, port, to }).await {
            Ok(Ok(Some(port))) => Ok((port, listener, forwarding)),
            Ok(Err(Failure { code, message })) => Err(Error { code, message }),
            _ => Err(Error::internal("the emulated host's outer process does not answer")),
        }
    }

    pub async fn settle(&self) {
        // An outer process that has gone holds no port.
        let _ = ask(&self.requests, Request::Settle).await;
    }
}

impl Forwarding {
    /// Doing this twice is harmless, as no address is used again.
    pub fn end(&self) {
        drop(ask(&self.requests, Request::Close { to: self.to }));
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.end();
    }
}

fn ask(requests: &Requests, request: Request) -> oneshot::Receiver<Answer> {
    let (sender, answer) = oneshot::channel();
    // If this fails, so does the wait for the answer.
    let _ = requests.send((request, sender));
    answer
}

async fn ask_each(
    stream: UnixStream,
    mut queue: mpsc::UnboundedReceiver<(Request, oneshot::Sender<Answer>)>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    while let Some((request, asker)) = queue.recv().await {
        stream.write_all(&line_of(&request)?).await?;
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        let _ = asker.send(serde_json::from_str(&line)?);
    }
    Ok(())
}

async fn next_call(listener: &UnixListener) -> Result<UnixStream> {
    let called = tokio::time::timeout(EMULATOR_BOOT_TIMEOUT, listener.accept()).await;
    Ok(called.map_err(io::Error::from).flatten().context(UNREACHABLE)?.0)
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    // Left by an earlier daemon, if it is there at all.
    let _ = std::fs::remove_file(path);
    let listener = unix::bind(path)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok((serde_json::to_string(message)? + "\n").into_bytes())
}
