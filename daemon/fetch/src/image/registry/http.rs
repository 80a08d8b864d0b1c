//! Blocking HTTP for a pull. It marks the failures that are worth another try as [`Transient`].

use std::cell::Cell;

use anyhow::{Result, anyhow, ensure};
use ramet_protocol::limits::REGISTRY_TIMEOUT;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use tokio::runtime::Runtime;
use url::Url;

use super::retry::{Transient, retry_after};

const MAX_COMPLAINT_BYTES: u64 = 64 << 10;

pub struct Http {
    runtime: Runtime,
    client: Client,
    /// The registry's name, for messages.
    host: String,
    /// Until the registry has answered once, a failed connection most likely means a wrong name or no
    /// network, and is reported at once.
    has_answered: Cell<bool>,
}

/// The first of the errors that a registry lists in the body of a refusal.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RegistryError {
    pub code: String,
    pub message: String,
}

impl Http {
    pub fn new(host: &str, use_proxy: bool) -> Result<Self> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // The client needs at least one root certificate, even if it is to speak plain HTTP.
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            !roots.is_empty(),
            "the host has no CA certificates; install ca-certificates or set SSL_CERT_FILE"
        );

        let mut builder = Client::builder()
            .connect_timeout(REGISTRY_TIMEOUT / 4)
            .user_agent(concat!("ramet/", env!("CARGO_PKG_VERSION")));
        if !use_proxy {
            builder = builder.no_proxy();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { runtime, client: builder.build()?, host: host.into(), has_answered: Cell::new(false) })
    }

    pub fn get(&self, url: Url) -> RequestBuilder {
        self.client.get(url)
    }

    /// Fails if the status says to come back later. Any other status is the caller's to judge.
    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.wait_for(async { request.send().await })?;
        self.has_answered.set(true);
        let status = response.status();
        let is_busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
        if !is_busy && !status.is_server_error() {
            return Ok(response);
        }
        let retry_after = retry_after(response.headers());
        let mut message = format!("{} answers with status {}", self.host, status.as_u16());
        let complaint = self.registry_error(response);
        if !complaint.message.is_empty() {
            message += &format!(" ({:.300})", complaint.message);
        }
        Err(Transient { message, retry_after }.into())
    }

    /// The next part of the body, or nothing at its end.
    pub fn chunk(&self, response: &mut Response) -> Result<Option<Vec<u8>>> {
        Ok(self.wait_for(response.chunk())?.map(Vec::from))
    }

    /// Stops reading as soon as it has more than `limit` bytes.
    pub fn body(&self, mut response: Response, limit: u64) -> Result<Vec<u8>> {
        self.wait_for(async {
            let mut body = Vec::new();
            while body.len() as u64 <= limit
                && let Some(chunk) = response.chunk().await?
            {
                body.extend_from_slice(&chunk);
            }
            Ok(body)
        })
    }

    /// Empty if the body cannot be read, or is not a registry's list of errors.
    pub fn registry_error(&self, response: Response) -> RegistryError {
        #[derive(Default, Deserialize)]
        struct Envelope {
            errors: Vec<RegistryError>,
        }
        let body = self.body(response, MAX_COMPLAINT_BYTES).unwrap_or_default();
        let envelope: Envelope = serde_json::from_slice(&body).unwrap_or_default();
        envelope.errors.into_iter().next().unwrap_or_default()
    }

    fn wait_for<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let message =
            match self.runtime.block_on(async { tokio::time::timeout(REGISTRY_TIMEOUT, step).await }) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => {
                    let would_repeat = error.is_builder() || error.is_redirect();
                    // Leave the URL out of the error, since it may hold a signature.
                    let error = anyhow!(error.without_url());
                    let message = format!("cannot reach {}: {}", self.host, error.root_cause());
                    ensure!(!would_repeat, message);
                    message
                }
                Err(_) => "the registry does not answer".into(),
            };
        ensure!(self.has_answered.get(), message);
        Err(Transient { message, retry_after: None }.into())
    }
}
