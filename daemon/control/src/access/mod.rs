//! Who is calling, and what they may do. Every door asks here, so all give the same answers.

pub mod issue;
mod owner;
mod pass;
mod seats;
mod ticket;

use std::sync::Mutex;
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::{MAX_PROMPT_REFUSALS, REFUSAL_DELAY_SECONDS};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::database::Kind;
use crate::error::{Error, Result};
use crate::{Daemon, locked};
pub use owner::{Owner, Starter};
pub use pass::Pass;
pub use seats::{Seat, Use};

pub const TOKEN_PREFIX: &str = "ramet_t_";
/// The holder of the API key.
pub const OPERATOR: &str = "operator";
const MINUTE: Duration = Duration::from_secs(60);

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

#[derive(Default)]
pub struct Doorkeeper {
    pub seats: seats::Seats,
    pub ticket: ticket::Ticket,
    /// Counts the changes that may have taken a right away.
    changes: watch::Sender<u64>,
    /// When the present minute began, and how many it has had.
    refusals: Mutex<Option<(Instant, u32)>>,
}

/// The one answer to a credential that is missing, wrong, expired or revoked.
pub fn refusal() -> Error {
    let message = "the API key or token is missing, wrong, expired or revoked; on the daemon's host, \
                   `ramet status --json` prints the key, and `ramet token create` makes a token";
    Error::new(Code::Unauthorized, message)
}

fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

impl Daemon {
    /// `secret` is the API key or a token.
    pub(crate) async fn authenticate(&self, secret: &str) -> Result<Caller> {
        if self.is_api_key(secret) {
            return Ok(Caller::Operator);
        }
        let Some(token) = self.database.token(&hash(secret))? else { return Err(self.refuse().await) };
        let proof = Proof::Token { id: token.id, hash: token.hash, expires_at: token.expires_at };
        Ok(Caller::Scoped(Credential { identity: token.identity, proof }))
    }

    /// Whether [`Self::authenticate`] would accept it. A no is not counted as a refusal.
    pub(crate) fn is_credential(&self, secret: &str) -> Result<bool> {
        Ok(self.is_api_key(secret) || self.database.token(&hash(secret))?.is_some())
    }

    /// Or the ticket that stands for it.
    fn is_api_key(&self, secret: &str) -> bool {
        secret.as_bytes().ct_eq(self.access.api_key.as_bytes()).into() || self.doorkeeper.ticket.is(secret)
    }

    /// Counts a wrong credential, and holds its refusal back if there have been too many.
    pub(crate) async fn refuse(&self) -> Error {
        let count = {
            let mut refusals = locked(&self.doorkeeper.refusals);
            refusals.take_if(|(began, _)| began.elapsed() >= MINUTE);
            let (_, count) = refusals.get_or_insert((Instant::now(), 0));
            *count = count.saturating_add(1);
            *count
        };
        if count > MAX_PROMPT_REFUSALS {
            sleep(Duration::from_secs(REFUSAL_DELAY_SECONDS)).await;
        }
        refusal()
    }

    /// Makes each open [`Pass`] check that it still holds, and each guest end what a revoked [`Owner`]
    /// started. Returns the number of this change.
    pub(crate) fn access_changed(&self) -> u64 {
        self.doorkeeper.changes.send_modify(|count| *count += 1);
        *self.doorkeeper.changes.borrow()
    }

    pub(crate) fn access_changes(&self) -> watch::Receiver<u64> {
        self.doorkeeper.changes.subscribe()
    }

    /// Also finds a VM that its next use will rebuild.
    pub(crate) fn vm_id(&self, id_or_name: &str) -> Result<VmId> {
        self.vm(id_or_name).map(|vm| vm.id).or_else(|missing| {
            let stone = self.database.tombstone(Kind::Vm, id_or_name)?.filter(|stone| stone.record.is_some());
            stone.and_then(|stone| stone.id.parse().ok()).ok_or(missing)
        })
    }
}

impl Credential {
    fn check(&self, daemon: &Daemon) -> Result<()> {
        match &self.proof {
            Proof::Token { hash, .. } => daemon.database.token(hash)?.map(drop).ok_or_else(refusal),
            Proof::SshKey { id } => daemon.database.has_ssh_key(id)?.then_some(()).ok_or_else(refusal),
        }
    }

    fn id(&self) -> &str {
        let (Proof::Token { id, .. } | Proof::SshKey { id }) = &self.proof;
        id
    }

    fn expires_at(&self) -> Option<u64> {
        match self.proof {
            Proof::Token { expires_at, .. } => expires_at,
            Proof::SshKey { .. } => None,
        }
    }
}
