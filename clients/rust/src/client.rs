//! Sending requests to one daemon, and turning its refusals into errors.

use std::io::Read;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ramet_protocol::api::Failure;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::endpoint::{Endpoint, Remote};
use crate::http::connection::{Connection, Pending, Reply};
use crate::http::request::Request;

pub const UNREADABLE: &str = "cannot read the daemon's answer";
pub const CONNECTION_LOST: &str = "the connection to the daemon was lost";
const NO_ANSWER: &str = "the daemon did not answer";
const MAX_JSON_BYTES: u64 = 1 << 30;

/// Calls may come from several threads at once. Each has a connection to itself.
pub struct Client {
    endpoint: Endpoint,
    api_key: Option<String>,
    timeout: Option<Duration>,
    keeps_alive: bool,
    idle: Mutex<Vec<Connection>>,
}

impl Client {
    /// Connects to nothing yet. By default each call opens a connection, and waits without limit.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, api_key: None, timeout: None, keeps_alive: false, idle: Mutex::default() }
    }

    /// The API key, or a token.
    pub fn with_api_key(self, api_key: Option<String>) -> Self {
        Self { api_key, ..self }
    }

    /// Fails a call when the server is silent for this long. It does not apply to reading a WebSocket.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Keeps a connection for later calls once its reply has been read.
    pub fn with_keep_alive(self) -> Self {
        Self { keeps_alive: true, ..self }
    }

    /// `None` for a daemon on a Unix socket.
    pub fn remote(&self) -> Option<&Remote> {
        match &self.endpoint {
            Endpoint::Remote(remote) => Some(remote),
            Endpoint::Unix(_) | Endpoint::OnDemand(_) => None,
        }
    }

    /// Opens a connection, which the next call uses if connections are kept alive.
    pub fn connect(&self) -> Result<()> {
        self.release(self.open()?);
        Ok(())
    }

    /// Sends any request, and does not wait for the reply.
    pub fn begin(&self, request: Request) -> Result<Pending> {
        Ok(self.acquire()?.send(self.with_headers(request))?)
    }

    /// Sends any request, and returns the status and the body of whatever reply comes.
    pub fn exchange(&self, request: Request) -> Result<(u16, Vec<u8>)> {
        let mut reply = self.begin(request)?.reply()?;
        let status = reply.status;
        let mut body = Vec::new();
        reply.read_to_end(&mut body)?;
        self.release(reply.into_connection());
        Ok((status, body))
    }

    /// Returns a successful reply, with its body yet to be read.
    pub fn send(&self, request: Request) -> Result<Reply> {
        self.accept(self.begin(request)?)
    }

    /// As [`Self::send`], with a body of any length. `body` is dropped before the reply is awaited.
    pub(crate) fn upload(&self, request: Request, body: impl Read) -> Result<Reply> {
        self.accept(self.acquire()?.upload(self.with_headers(request), body)?)
    }

    pub(crate) fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.read_json(self.send(request)?)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.call(Request::new("GET", route))
    }

    pub(crate) fn delete<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.call(Request::new("DELETE", route))
    }

    pub(crate) fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.call(Request::new("POST", route).json(body)?)
    }

    pub(crate) fn patch<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.call(Request::new("PATCH", route).json(body)?)
    }

    pub(crate) fn read_json<T: DeserializeOwned>(&self, mut reply: Reply) -> Result<T> {
        let mut body = Vec::new();
        (&mut reply).take(MAX_JSON_BYTES).read_to_end(&mut body).context(UNREADABLE)?;
        self.release(reply.into_connection());
        serde_json::from_slice(&body).context(UNREADABLE)
    }

    /// Waits for the reply. A refusal becomes an error that holds the daemon's [`Failure`].
    fn accept(&self, pending: Pending) -> Result<Reply> {
        let reply = pending.reply().context(NO_ANSWER)?;
        let status = reply.status;
        if status < 300 {
            return Ok(reply);
        }
        match self.read_json::<Failure>(reply) {
            Ok(failure) => Err(failure.into()),
            Err(_) => bail!("the server answered HTTP {status}"),
        }
    }

    fn with_headers(&self, request: Request) -> Request {
        let request = request.header("Host", self.endpoint.authority());
        match &self.api_key {
            Some(key) => request.header("Authorization", &format!("Bearer {key}")),
            None => request,
        }
    }

    fn acquire(&self) -> Result<Connection> {
        loop {
            let Some(mut connection) = self.idle().pop() else { break };
            if connection.is_reusable() {
                return Ok(connection);
            }
        }
        self.open()
    }

    fn open(&self) -> Result<Connection> {
        Ok(Connection::new(self.endpoint.connect()?, self.timeout)?)
    }

    fn release(&self, connection: Connection) {
        if self.keeps_alive {
            self.idle().push(connection);
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
