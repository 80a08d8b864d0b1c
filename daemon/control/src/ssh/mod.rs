//! The SSH gateway: one listener that leads into every VM, by the user name. SSH ends here, and each
//! channel goes on as an operation of the guest's agent, so a guest needs no sshd.

mod channels;
pub(crate) mod command;
mod connection;
mod forward;
mod host_key;
pub(crate) mod keys;
mod login;
mod session;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::Code;
use ramet_protocol::limits::{
    MAX_SSH_CHANNELS, MAX_SSH_CONNECTIONS, MAX_SSH_LOGIN_ATTEMPTS, SSH_LOGIN_SECONDS, SSH_SILENCE_SECONDS,
    SSH_WINDOW_BYTES,
};
use russh::keys::PrivateKey;
use russh::server::{Config, start_stream};
use russh::{Disconnect, SshId};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use crate::Daemon;
use crate::access::{Pass, Starter};
use crate::actor::Actor;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::ports::listener::Listening;
use connection::Connection;

/// The first agent that knows sessions and forwarding.
const AGENT_VERSION: u32 = 4;
const REVOKED: &str = "the token or key has expired, or its access was revoked";
/// Every refusal takes this long, whatever its cause.
const REFUSAL_TIME: Duration = Duration::from_millis(200);
/// How long the reason for a disconnection has to reach the client.
const LAST_WORDS: Duration = Duration::from_secs(2);
const KEEPALIVES: u32 = 3;
/// While a command reads no input, the library also queues a note for each piece of output that the
/// client has taken, and a full queue stops the whole connection. This many last for gigabytes.
const QUEUED_MESSAGES: usize = 32_768;

/// What `status` says of the gateway.
pub(crate) struct Description {
    pub port: u16,
    pub host_key: String,
}

/// What the channels of one authenticated connection share.
struct Visit {
    daemon: Arc<Daemon>,
    pass: Pass,
    operators_key: Option<String>,
    /// One for each channel and listener. It outlasts the channel while the last input is delivered.
    places: Arc<Semaphore>,
    /// Ends the connection, with this as the reason.
    ending: mpsc::Sender<Error>,
}

/// Serves until the result is dropped.
pub(crate) async fn start(daemon: &Arc<Daemon>) -> Result<Listening> {
    let (key, listen) = (host_key::load(&daemon.home)?, daemon.config.ssh_listen);
    let bound = daemon.ports.host.bind_as_usual(listen, &daemon.home.path().join("ssh-port")).await;
    let bound = bound.context("cannot start the SSH gateway")?;
    let host_key = key.public_key().to_openssh().map_err(Error::internal)?;
    daemon.ssh.get_or_init(|| Description { port: bound.port.get(), host_key });
    let (daemon, config) = (daemon.clone(), configure(key));
    Ok(bound.serve(MAX_SSH_CONNECTIONS, move |client| serve(daemon.clone(), config.clone(), client)))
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
    daemon: Arc<Daemon>,
    config: Arc<Config>,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let login_time = Duration::from_secs(SSH_LOGIN_SECONDS) * daemon.slowness();
    let deadline = Instant::now() + login_time;
    let ((on_login, login), (ending, mut ended)) = (oneshot::channel(), mpsc::channel(1));
    let started = start_stream(config, client, Connection::new(daemon, on_login, ending));
    let Ok(Ok((handle, running))) = timeout_at(deadline, started).await else { return };
    let mut running = pin!(running);
    let reason = async {
        let Ok(Ok(visit)) = timeout_at(deadline, login).await else {
            return Error::new(Code::Unauthorized, format!("no login in {} seconds", login_time.as_secs()));
        };
        let woken = async {
            // If this fails, so does the first channel, which can say why.
            drop(
                Actor::holding(&visit.pass)
                    .does(visit.daemon.reach(visit.pass.vm.as_str(), "connect to"))
                    .await,
            );
            ended.recv().await
        };
        tokio::select! {
            _ = visit.pass.revoked() => Error::new(Code::Unauthorized, REVOKED),
            () = keys::removed(&visit.daemon, visit.operators_key.as_deref()) => Error::new(Code::Unauthorized, REVOKED),
            Some(error) = woken => error,
        }
    };
    let reason = tokio::select! {
        _ = &mut running => return,
        reason = reason => printable(&reason),
    };
    let farewell = handle.disconnect(Disconnect::ByApplication, reason, "en".into());
    let _ = timeout(LAST_WORDS, async { tokio::join!(farewell, running) }).await;
}

impl Visit {
    /// The VM, woken if need be, with the visitor as its user.
    async fn guest(&self, action: &str) -> Result<Guest> {
        let mut guest =
            Actor::holding(&self.pass).does(self.daemon.guest(self.pass.vm.as_str(), action)).await?;
        require_agent(&guest).context(format!("cannot {action} {}", guest.label))?;
        guest.user = self.pass.user.clone().or(guest.user);
        let with_key = self.operators_key.as_ref().map(|id| Starter::with_operators_key(&self.daemon, id));
        Ok(guest.on_behalf_of(self.pass.starter.clone().or(with_key)))
    }
}

fn require_agent(guest: &Guest) -> Result<()> {
    if guest.agent_version >= AGENT_VERSION {
        return Ok(());
    }
    Err(Error::new(
        Code::WrongState,
        "the guest's agent is too old for SSH; stop and start the VM to renew it",
    ))
}

/// A message may quote a client or a guest, and goes to a terminal.
fn printable(error: &Error) -> String {
    crate::error::one_line(&error.message)
}
