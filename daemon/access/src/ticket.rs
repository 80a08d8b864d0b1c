//! A stand-in for the API key in the web page's URL. A browser's history keeps that URL, and may copy it to
//! other machines, so it must soon be worthless. The page exchanges it for the key.

use std::sync::Mutex;
use std::time::Duration;

use ramet_base::error::Result;
use ramet_base::{locked, random};
use ramet_protocol::limits::PAGE_TICKET_SECONDS;
use subtle::ConstantTimeEq;
use tokio::time::Instant;

/// The page knows a ticket by this.
const PREFIX: &str = "ramet_u_";

/// The one that was last given out, and when it expires.
#[derive(Default)]
pub struct Ticket(Mutex<Option<(String, Instant)>>);

impl Ticket {
    /// One that is still valid gets more time, so that its URL goes on working.
    pub fn issue(&self) -> Result<String> {
        let mut ticket = locked(&self.0);
        let now = Instant::now();
        let secret = match ticket.take() {
            Some((secret, expiry)) if now < expiry => secret,
            _ => format!("{PREFIX}{}", blake3::Hash::from(random::<32>()?)),
        };
        *ticket = Some((secret.clone(), now + Duration::from_secs(PAGE_TICKET_SECONDS)));
        Ok(secret)
    }

    pub fn is(&self, given: &str) -> bool {
        locked(&self.0).as_ref().is_some_and(|(secret, expiry)| {
            Instant::now() < *expiry && secret.as_bytes().ct_eq(given.as_bytes()).into()
        })
    }
}
