//! JSON over HTTP on a Unix socket, as Ramet's daemon, its VMM and Firecracker speak it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use ramet_client::{Client, Endpoint, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wait;

pub struct Api {
    socket: PathBuf,
    client: Client,
}

impl Api {
    pub fn kept_alive(socket: PathBuf) -> Self {
        let api = Self::one_shot(socket);
        Self { client: api.client.with_keep_alive(), ..api }
    }

    /// For a server that takes one request on each connection.
    pub fn one_shot(socket: PathBuf) -> Self {
        Self { client: Client::new(Endpoint::Unix(socket.clone())).with_timeout(wait::timeout()), socket }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A body of `()` sends none.
    pub fn call<T: DeserializeOwned>(&self, method: &str, route: &str, body: impl Serialize) -> Result<T> {
        let body = Some(serde_json::to_vec(&body)?).filter(|body| body != b"null").unwrap_or_default();
        let reply = self.exchange(method, route, body.into())?;
        let parsed = serde_json::from_slice(if reply.is_empty() { b"null" } else { &reply });
        parsed.with_context(|| format!("cannot read the reply to {method} {route}"))
    }

    /// Returns the body of a successful reply, unparsed.
    pub fn exchange(&self, method: &str, route: &str, json: Bytes) -> Result<Vec<u8>> {
        let what = || format!("{method} {route}");
        let request = Request::new(method, route).body("application/json", json);
        let (status, reply) = self.client.exchange(request).with_context(what)?;
        ensure!(status < 300, "{}: {}", what(), String::from_utf8_lossy(&reply).trim());
        Ok(reply)
    }
}
