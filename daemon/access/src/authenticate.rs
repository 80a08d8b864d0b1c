//! Checking the API key, a token or the web page's ticket.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::limits::{MAX_PROMPT_REFUSALS, REFUSAL_DELAY_SECONDS};
use ramet_store::Database;
use subtle::ConstantTimeEq;
use tokio::time::{Instant, sleep};

use crate::caller::{Caller, Credential, Proof, hash, refusal};
use crate::ticket::Ticket;

const MINUTE: Duration = Duration::from_secs(60);

pub struct Authenticator {
    database: Arc<Database>,
    api_key: String,
    ticket: Ticket,
    /// When the present minute began, and how many wrong credentials it has had.
    refusals: Mutex<Option<(Instant, u32)>>,
}

impl Authenticator {
    pub fn new(database: Arc<Database>, api_key: String) -> Self {
        Self { database, api_key, ticket: Ticket::default(), refusals: Mutex::default() }
    }

    pub fn api_key(&self) -> &str {
        &self.api_key
    }

    /// A short-lived stand-in for the API key, for the web page's URL.
    pub fn issue_ticket(&self) -> Result<String> {
        self.ticket.issue()
    }

    /// `secret` is the API key or a token.
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        if self.is_api_key(secret) {
            return Ok(Caller::Operator);
        }
        let Some(token) = self.database.token(&hash(secret))? else { return Err(self.refuse().await) };
        let proof = Proof::Token { id: token.id, hash: token.hash, expires_at: token.expires_at };
        Ok(Caller::Scoped(Credential { identity: token.identity, proof }))
    }

    /// Whether [`Self::authenticate`] would accept it. A no is not counted as a refusal.
    pub fn is_credential(&self, secret: &str) -> Result<bool> {
        Ok(self.is_api_key(secret) || self.database.token(&hash(secret))?.is_some())
    }

    /// Also true for the ticket that stands for the key.
    fn is_api_key(&self, secret: &str) -> bool {
        secret.as_bytes().ct_eq(self.api_key.as_bytes()).into() || self.ticket.is(secret)
    }

    /// Counts a wrong credential, and delays its refusal if there have been too many this minute.
    pub async fn refuse(&self) -> Error {
        let count = {
            let mut refusals = locked(&self.refusals);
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
}

#[cfg(test)]
mod tests {
    use ramet_protocol::limits::PAGE_TICKET_SECONDS;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_ticket_stands_for_the_key_until_it_expires_and_never_again() {
        let directory = tempfile::tempdir().unwrap();
        let database = Arc::new(Database::open(directory.path()).unwrap());
        let authenticator = Authenticator::new(database, "key".into());
        let first = authenticator.issue_ticket().unwrap();
        assert!(authenticator.authenticate(&first).await.is_ok());
        tokio::time::advance(Duration::from_secs(PAGE_TICKET_SECONDS)).await;
        assert!(authenticator.authenticate(&first).await.is_err());
        assert_ne!(authenticator.issue_ticket().unwrap(), first);
        assert!(authenticator.authenticate(&first).await.is_err());
    }
}
