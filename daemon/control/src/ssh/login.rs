//! Who a client is, and where it may go. Nothing here wakes a VM, or says why it refuses.

use std::sync::Arc;

use russh::keys::{Algorithm, PublicKey};
use russh::server::Auth;
use russh::{MethodKind, MethodSet};

use super::keys;
use crate::Daemon;
use crate::access::{Caller, Pass};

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

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Self {
        let split = |text: &'a str, at| text.split_once(at).map_or((text, None), |(a, b)| (a, Some(b)));
        let (place, token) = split(text, ':');
        let (vm, user) = split(place, '+');
        Self { vm, user, token }
    }

    /// A token in the name decides alone, whatever else the client sends. Also returns the id of the
    /// operator's key, if that was the proof: the operator's pass does not end by itself.
    pub async fn admit(self, daemon: &Arc<Daemon>, proof: Proof<'_>) -> Option<(Pass, Option<String>)> {
        let callers = match (self.token, proof) {
            (Some(secret), _) | (None, Proof::Password(secret)) => {
                vec![(daemon.authenticate(secret).await.ok()?, None)]
            }
            (None, Proof::Key(key, signature)) if *signature != RSA_WITH_SHA_1 => {
                keys::holders(daemon, key).ok()?
            }
            (None, _) => return None,
        };
        let admit = |(caller, key): (Caller, _)| Some((caller.admit(daemon, self.vm, self.user).ok()?, key));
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
