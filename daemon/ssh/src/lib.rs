//! The SSH gateway: one listener that leads into every VM, by the user name. SSH ends here, and each
//! channel goes on as an operation of the guest's agent, so a guest needs no sshd.

// The engine's futures nest more deeply than the compiler follows by default.
#![recursion_limit = "256"]

mod channels;
mod command;
mod connection;
mod forward;
mod host_key;
mod keys;
mod login;
mod services;
mod session;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ramet_base::error::{Context, Error, Result, one_line};
use ramet_base::home::Home;
use ramet_base::host::Listening;
use ramet_protocol::api::Code;
use ramet_protocol::limits::{
    MAX_SSH_CHANNELS, MAX_SSH_CONNECTIONS, MAX_SSH_LOGIN_ATTEMPTS, SSH_LOGIN_SECONDS, SSH_SILENCE_SECONDS,
    SSH_WINDOW_BYTES,
};
use russh::keys::PrivateKey;
use russh::server::{Config, start_stream};
use russh::{Disconnect, SshId};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{Instrument, debug, debug_span};

use connection::Connection;

pub use keys::add_key;
pub use services::Services;

const REVOKED: &str = "the token or key has expired, or its access was revoked";
/// Every refusal takes this long, whatever its cause.
const REFUSAL_TIME: Duration = Duration::from_millis(200);
/// How long the reason for a disconnection has to reach the client.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVES: u32 = 3;
/// While a command reads no input, the library also queues a message for each piece of output that the
/// client has taken, and a full queue stops the whole connection. This many last for gigabytes.
const QUEUED_MESSAGES: usize = 32_768;

/// What `status` says of the gateway.
pub struct Description {
    pub port: u16,
    pub host_key: String,
}

/// Serves until the [`Listening`] is dropped. With no `listen`, the port is on loopback, and that of last time.
pub async fn start(
    services: Services,
    home: &Home,
    listen: Option<SocketAddr>,
) -> Result<(Listening, Description)> {
    let key = host_key::load(home)?;
    let bound = services.host.bind_as_usual(listen, &home.path().join("ssh-port")).await;
    let bound = bound.context("cannot start the SSH gateway")?;
    let host_key = key.public_key().to_openssh().map_err(Error::internal)?;
    let description = Description { port: bound.port.get(), host_key };
    let services = Arc::new(services);
    let config = configure(key);
    let listening = bound
        .serve(MAX_SSH_CONNECTIONS, move |client| traced(serve(services.clone(), config.clone(), client)));
    Ok((listening, description))
}

/// Runs a connection in a span with a new id. The name that its client logs in with may hold a token, so that is
/// never logged.
async fn traced(connection: impl Future<Output = ()>) {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let span = debug_span!("ssh", connection = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1);
    let began = Instant::now();
    connection.instrument(span.clone()).await;
    span.in_scope(|| debug!(durationMs = began.elapsed().as_millis() as u64, "an SSH connection ended"));
}

fn configure(key: PrivateKey) -> Arc<Config> {
    let mut config = Config::default();
    config.server_id = SshId::Standard(concat!("SSH-2.0-Ramet_", env!("CARGO_PKG_VERSION")).into());
    config.keys = vec![key];
    // Clients learn from these which signatures to use.
    config.preferred.key.to_mut().retain(|algorithm| *algorithm != login::RSA_WITH_SHA_1);
    config.methods = login::methods();
    config.auth_rejection_time = REFUSAL_TIME;
    config.max_auth_attempts = MAX_SSH_LOGIN_ATTEMPTS;
    config.max_channels = MAX_SSH_CHANNELS;
    config.window_size = SSH_WINDOW_BYTES;
    config.channel_buffer_size = QUEUED_MESSAGES;
    config.inactivity_timeout = Some(Duration::from_secs(SSH_SILENCE_SECONDS));
    config.keepalive_interval = Some(Duration::from_secs(SSH_SILENCE_SECONDS) / KEEPALIVES);
    config.keepalive_max = KEEPALIVES as usize;
    Arc::new(config)
}

/// Returning drops the socket and every task of the connection.
async fn serve(
    services: Arc<Services>,
    config: Arc<Config>,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let login_time = services.host.time_scale().seconds(SSH_LOGIN_SECONDS);
    let deadline = Instant::now() + login_time;
    let (on_login, logged_in) = oneshot::channel();
    let (ending, mut ended) = mpsc::channel(1);
    let started = start_stream(config, client, Connection::new(services, on_login, ending));
    let Ok(Ok((handle, running))) = timeout_at(deadline, started).await else { return };
    let mut running = pin!(running);
    let reason = async {
        let Ok(Ok(login)) = timeout_at(deadline, logged_in).await else {
            return Error::new(Code::Unauthorized, format!("no login in {} seconds", login_time.as_secs()));
        };
        let woken = async {
            // If this fails, so does the first channel, which can say why.
            let guest = login.services.engine.plain_guest(login.grant.vm.as_str(), "connect to");
            drop(login.grant.actor().scope(guest).await);
            ended.recv().await
        };
        tokio::select! {
            _ = login.grant.revoked() => Error::new(Code::Unauthorized, REVOKED),
            () = login.services.access.until_ssh_key_is_deleted( login.operators_key.as_deref()) => Error::new(Code::Unauthorized, REVOKED),
            Some(error) = woken => error,
        }
    };
    let reason = tokio::select! {
        _ = &mut running => return,
        reason = reason => one_line(&reason.message),
    };
    let disconnect = handle.disconnect(Disconnect::ByApplication, reason, "en".into());
    let _ = timeout(DISCONNECT_TIMEOUT, async { tokio::join!(disconnect, running) }).await;
}
