//! A caller, and what it proved its identity with.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::Code;
use ramet_store::Database;

pub const TOKEN_PREFIX: &str = "ramet_t_";

#[derive(Clone, Debug)]
pub enum Caller {
    Operator,
    Scoped(Credential),
}

/// An identity, and what its caller proved it with.
#[derive(Clone, Debug)]
pub struct Credential {
    pub identity: String,
    pub proof: Proof,
}

#[derive(Clone, Debug)]
pub enum Proof {
    /// `expires_at` is in Unix ms.
    Token {
        id: String,
        hash: String,
        expires_at: Option<u64>,
    },
    SshKey {
        id: String,
    },
}

/// The one answer to a credential that is missing, wrong, expired or revoked.
pub fn refusal() -> Error {
    let message = "the API key or token is missing, wrong, expired or revoked; on the daemon's host, \
                   `ramet status --json` prints the key, and `ramet token create` makes a token";
    Error::new(Code::Unauthorized, message)
}

pub(crate) fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

impl Credential {
    pub(crate) fn check(&self, database: &Database) -> Result<()> {
        match &self.proof {
            Proof::Token { hash, .. } => database.token(hash)?.map(drop).ok_or_else(refusal),
            Proof::SshKey { id } => database.has_ssh_key(id)?.then_some(()).ok_or_else(refusal),
        }
    }

    pub(crate) fn id(&self) -> &str {
        let (Proof::Token { id, .. } | Proof::SshKey { id }) = &self.proof;
        id
    }

    pub(crate) fn expires_at(&self) -> Option<u64> {
        match self.proof {
            Proof::Token { expires_at, .. } => expires_at,
            Proof::SshKey { .. } => None,
        }
    }
}
