//! What the gateway does with each message of one connection. While a handler runs, the whole
//! connection waits, so whatever takes time is a task.

use std::sync::Arc;

use ramet_access::PermitKind;
use ramet_base::error::{Error, one_line};
use ramet_machine::guest::session::sftp;
use ramet_protocol::agent::Program;
use ramet_protocol::limits::{MAX_SSH_CHANNELS, MAX_SSH_LOGIN_ATTEMPTS};
use russh::server::{Auth, ChannelOpenHandle, Handler, Msg, PublicKeyOffer, Session, VerifiedPublicKey};
use russh::{Channel, ChannelId, Disconnect, Pty, Sig};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::channels::{Channels, refusal};
use super::command;
use super::login::{Name, Proof};
use super::session::window;
use crate::login::Login;
use crate::services::Services;

type Result<T = ()> = std::result::Result<T, russh::Error>;

pub struct Connection {
    services: Arc<Services>,
    /// The library counts refusals, but not keys that are offered, found good and never used.
    good_offers: usize,
    on_login: Option<oneshot::Sender<Arc<Login>>>,
    ending: mpsc::Sender<Error>,
    /// From the login on.
    channels: Option<Channels>,
}

impl Connection {
    pub fn new(
        services: Arc<Services>,
        on_login: oneshot::Sender<Arc<Login>>,
        ending: mpsc::Sender<Error>,
    ) -> Self {
        Self { services, good_offers: 0, on_login: Some(on_login), ending, channels: None }
    }

    async fn log_in(&mut self, name: &str, proof: Proof<'_>) -> Result<Auth> {
        let name = Name::parse(name);
        let Some((grant, operators_key)) = name.admit(&self.services, proof).await else {
            return Ok(name.refusal());
        };
        let shared =
            grant.identity().map(|identity| self.services.permits.row(identity, PermitKind::SshChannel));
        let permits = shared.unwrap_or_else(|| Arc::new(Semaphore::new(MAX_SSH_CHANNELS)));
        let login = Arc::new(Login {
            services: self.services.clone(),
            grant,
            operators_key,
            permits,
            ending: self.ending.clone(),
        });
        // Once the time to log in is over, nothing would watch for a revocation.
        self.on_login.take().and_then(|to| to.send(login.clone()).ok()).ok_or(russh::Error::Disconnect)?;
        self.channels = Some(Channels::new(login));
        Ok(Auth::Accept)
    }

    async fn consider(&mut self, name: &str, key: Proof<'_>) -> Auth {
        let name = Name::parse(name);
        if self.good_offers >= MAX_SSH_LOGIN_ATTEMPTS || name.admit(&self.services, key).await.is_none() {
            return name.refusal();
        }
        self.good_offers += 1;
        Auth::Accept
    }

    fn channels(&mut self) -> Result<&mut Channels> {
        self.channels.as_mut().ok_or(russh::Error::NotAuthenticated)
    }

    /// Answers a session's request with what `act` returns. The library queues each request's text
    /// for the session, so too much of it ends the connection.
    fn request(
        &mut self,
        (id, session): (ChannelId, &mut Session),
        text_bytes: usize,
        act: impl FnOnce(&mut Channels) -> Option<()>,
    ) -> Result {
        let channels = self.channels()?;
        match channels.charge(id, text_bytes).map(|()| act(channels)) {
            Ok(Some(())) => session.channel_success(id),
            Ok(None) => session.channel_failure(id),
            Err(error) => session.disconnect(Disconnect::ByApplication, &error.message, "en"),
        }
    }
}

impl Handler for Connection {
    type Error = russh::Error;

    async fn auth_none(&mut self, name: &str) -> Result<Auth> {
        self.log_in(name, Proof::None).await
    }

    async fn auth_password(&mut self, name: &str, password: &str) -> Result<Auth> {
        self.log_in(name, Proof::Password(password)).await
    }

    async fn auth_publickey_offered(&mut self, name: &str, offer: PublicKeyOffer<'_>) -> Result<Auth> {
        Ok(self.consider(name, Proof::Key(offer.public_key, offer.algorithm)).await)
    }

    async fn auth_publickey(&mut self, name: &str, key: VerifiedPublicKey<'_>) -> Result<Auth> {
        self.log_in(name, Proof::Key(key.public_key, key.algorithm)).await
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result {
        match self.channels()?.open_session(channel) {
            Ok(()) => reply.accept().await,
            Err(error) => reply.reject(refusal(&error)).await,
        }
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result {
        self.channels()?.dial(channel, reply, host, port).await;
        Ok(())
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        _: Channel<Msg>,
        _: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result {
        reply.reject(refusal(&Error::bad_request("forwarding to a Unix socket is not supported"))).await;
        Ok(())
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut Session) -> Result {
        self.channels().map(|channels| channels.close(id))
    }

    async fn tcpip_forward(&mut self, host: &str, port: &mut u32, session: &mut Session) -> Result<bool> {
        match self.channels()?.listen(host, *port, session.handle()).await {
            Ok(bound) => *port = bound.into(),
            // The refusal itself has no room for a reason.
            Err(error) => return session.debug(true, &one_line(&error.message), "en").map(|()| false),
        }
        Ok(true)
    }

    async fn cancel_tcpip_forward(&mut self, host: &str, port: u32, _: &mut Session) -> Result<bool> {
        Ok(self.channels()?.stop_listening(host, port))
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        term: &str,
        cols: u32,
        rows: u32,
        _: u32,
        _: u32,
        modes: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result {
        self.request((id, session), term.len() + size_of_val(modes), |channels| {
            channels.setup(id)?.tty = Some(window(cols, rows));
            command::set_variable(channels.setup(id)?, "TERM", term).or(Some(()))
        })
    }

    async fn env_request(&mut self, id: ChannelId, name: &str, value: &str, session: &mut Session) -> Result {
        self.request((id, session), name.len() + value.len(), |channels| {
            command::set_variable(channels.setup(id)?, name, value)
        })
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result {
        self.request((id, session), 0, |channels| channels.start(id, Program::default()))
    }

    async fn exec_request(&mut self, id: ChannelId, text: &[u8], session: &mut Session) -> Result {
        self.request((id, session), text.len(), |channels| channels.start(id, command::from_bytes(text)))
    }

    async fn subsystem_request(&mut self, id: ChannelId, name: &str, session: &mut Session) -> Result {
        self.request((id, session), name.len(), |channels| {
            (name == "sftp").then(|| channels.start(id, sftp()))?
        })
    }

    async fn signal(&mut self, id: ChannelId, signal: Sig, session: &mut Session) -> Result {
        let text_bytes = if let Sig::Custom(name) = &signal { name.len() } else { 0 };
        self.request((id, session), text_bytes, |channels| channels.signal(id, &signal))
    }

    /// The session takes the size from its queue, in order with the input.
    async fn window_change_request(
        &mut self,
        id: ChannelId,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        session: &mut Session,
    ) -> Result {
        self.request((id, session), 0, |_| Some(()))
    }

    /// No client sends this, and mixed with plain data it would fill a channel's queue.
    async fn extended_data(&mut self, _: ChannelId, _: u32, _: &[u8], session: &mut Session) -> Result {
        session.disconnect(Disconnect::ProtocolError, "a client sends no extended data", "en")
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        protocol: &str,
        cookie: &str,
        _: u32,
        session: &mut Session,
    ) -> Result {
        self.request((id, session), protocol.len() + cookie.len(), |_| None)
    }
}
