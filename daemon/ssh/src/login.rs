//! Who a client is, and where it may go. Nothing here wakes a VM, or says why it refuses.

use std::sync::Arc;

use ramet_access::{ActiveGrant, Caller, Starter};
use ramet_base::error::{Error, Result};
use ramet_machine::guest::Guest;
use russh::keys::{Algorithm, PublicKey};
use russh::server::Auth;
use russh::{MethodKind, MethodSet};
use tokio::sync::{Semaphore, mpsc};

use super::keys;
use crate::services::Services;

pub const RSA_WITH_SHA_1: Algorithm = Algorithm::Rsa { hash: None };

/// `VM[+USER][:TOKEN]`. It has no `Debug`, as it holds a secret.
#[derive(Clone, Copy, PartialEq)]
pub struct Name<'a> {
    pub vm: &'a str,
    pub user: Option<&'a str>,
    pub token: Option<&'a str>,
}

pub enum Proof<'a> {
    None,
    Password(&'a str),
    /// With the algorithm of its signature.
    Key(&'a PublicKey, &'a Algorithm),
}

/// What the channels of one authenticated connection share.
pub struct Login {
    pub services: Arc<Services>,
    pub grant: ActiveGrant,
    /// The id of the operator's key, if that was the proof.
    pub operators_key: Option<String>,
    /// One for each channel and listener. It outlasts the channel while the last input is delivered.
    pub permits: Arc<Semaphore>,
    /// Ends the connection, with this as the reason.
    pub ending: mpsc::Sender<Error>,
}

impl Login {
    /// The VM's guest, woken if need be, with the user that logged in as its user.
    pub async fn guest(&self, action: &str) -> Result<Guest> {
        let guest = self.services.engine.guest(self.grant.vm.as_str(), action);
        let mut guest = self.grant.actor().scope(guest).await?;
        guest.user = self.grant.user.clone().or(guest.user);
        let with_key =
            self.operators_key.as_ref().map(|id| Starter::with_operators_key(&self.services.access, id));
        Ok(guest.on_behalf_of(self.grant.starter.clone().or(with_key)))
    }
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Self {
        let split = |text: &'a str, at| text.split_once(at).map_or((text, None), |(a, b)| (a, Some(b)));
        let (target, token) = split(text, ':');
        let (vm, user) = split(target, '+');
        Self { vm, user, token }
    }

    /// A token in the name is all that counts, whatever else the client sends. Also returns the id of the
    /// operator's key, if that was the proof: the operator's grant does not end by itself.
    pub async fn admit(self, services: &Services, proof: Proof<'_>) -> Option<(ActiveGrant, Option<String>)> {
        let callers = match (self.token, proof) {
            (Some(secret), _) | (None, Proof::Password(secret)) => {
                vec![(services.authenticator.authenticate(secret).await.ok()?, None)]
            }
            (None, Proof::Key(key, signature)) if *signature != RSA_WITH_SHA_1 => {
                services.access.ssh_key_holders(&keys::fingerprint(key)).ok()?
            }
            (None, _) => return None,
        };
        let admit = |(caller, key): (Caller, _)| {
            Some((caller.admit(&services.access, self.vm, self.user).ok()?, key))
        };
        callers.into_iter().find_map(admit).filter(|_| self.user != Some(""))
    }

    /// A client that gave a token is not offered the password, for which it would prompt. An empty
    /// list would not do: OpenSSH then tries every method.
    pub fn refusal(self) -> Auth {
        let offered = if self.token.is_some() { [MethodKind::PublicKey][..].into() } else { methods() };
        Auth::Reject { proceed_with_methods: Some(offered), partial_success: false }
    }
}

pub fn methods() -> MethodSet {
    [MethodKind::PublicKey, MethodKind::Password][..].into()
}
