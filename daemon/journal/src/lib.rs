//! What has happened: events, the history of commands, webhooks and counters. Secrets are masked on their way in.

pub mod history;
mod journal;
mod masks;
pub mod metrics;
pub mod webhooks;

pub use journal::{EventObserver, Journal};
