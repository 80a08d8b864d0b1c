//! A sandbox's tokens, and the signatures that are made with its access token.
//!
//! Each connect must give out the same token, since a client may keep its first. So a token is
//! derived from the API key and the sandbox's id, and nothing of it is stored.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ramet_base::clock::unix_seconds;
use ramet_protocol::api::VmId;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::state::Server;

/// Carries the token that opens the ports of a sandbox which allows no public traffic.
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";

pub struct Tokens([u8; 32]);

/// What a signed URL permits.
pub struct Signed {
    pub path: String,
    /// `read` or `write`.
    pub operation: &'static str,
    pub user: String,
    /// In Unix seconds.
    pub expires_at: Option<u64>,
}

impl Tokens {
    pub fn of(server: &Server) -> Self {
        Self(blake3::derive_key(
            "Ramet: the access tokens of E2B sandboxes",
            server.authenticator.api_key().as_bytes(),
        ))
    }

    pub fn token(&self, sandbox: &str) -> String {
        format!("ramet_s_{}", blake3::keyed_hash(&self.0, sandbox.as_bytes()))
    }

    pub fn is_right(&self, sandbox: &str, given: &str) -> bool {
        self.token(sandbox).as_bytes().ct_eq(given.as_bytes()).into()
    }

    /// It opens the sandbox's ports, and nothing else.
    pub fn traffic_token(&self, sandbox: &str) -> String {
        format!("ramet_p_{}", blake3::keyed_hash(&self.0, format!("traffic of {sandbox}").as_bytes()))
    }

    pub fn is_right_for_traffic(&self, sandbox: &str, given: &[u8]) -> bool {
        self.traffic_token(sandbox).as_bytes().ct_eq(given).into()
    }

    /// A signed URL does not name its sandbox, so each is tried.
    pub fn signer(&self, sandboxes: Vec<VmId>, signed: &Signed, given: &str) -> Option<VmId> {
        if signed.expires_at.is_some_and(|second| second < unix_seconds()) {
            return None;
        }
        let start = signed.start();
        let has_signed =
            |id: &VmId| self.finish(start.clone(), id.as_str(), signed).as_bytes().ct_eq(given.as_bytes());
        sandboxes.into_iter().find(|id| has_signed(id).into())
    }

    fn finish(&self, mut hash: Sha256, sandbox: &str, signed: &Signed) -> String {
        hash.update(self.token(sandbox));
        hash.update(signed.expires_at.map(|second| format!(":{second}")).unwrap_or_default());
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash.finalize()))
    }
}

impl Signed {
    fn start(&self) -> Sha256 {
        Sha256::new_with_prefix(format!("{}:{}:{}:", self.path, self.operation, self.user))
    }
}
