//! The options that say when a VM sleeps, how long it is kept, and what it is labelled.

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use ramet_protocol::api::{ChangeLife, Persistence};
use ramet_protocol::limits::MAX_PRIORITY;

use super::checkpoints::CheckpointOptions;
use super::values::{SecondsOrNever, parse_seconds_or_never, parse_variable};

#[derive(Args)]
pub struct LifeOptions {
    #[command(flatten)]
    keeping: KeepOptions,
    /// Suspend it after this long without activity [default: 300]
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds_or_never)]
    idle_timeout: Option<SecondsOrNever>,
    /// A label to find it by; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_variable)]
    pub labels: Vec<(String, String)>,
    #[command(flatten)]
    checkpoints: CheckpointOptions,
}

#[derive(Args)]
pub struct KeepOptions {
    /// How long it is kept [default: sticky]
    #[arg(long, value_name = "MODE")]
    persistence: Option<PersistenceMode>,
    /// Of what is sticky, the lowest is evicted first [default: 5]
    #[arg(long, value_name = "0-10", value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_PRIORITY)))]
    priority: Option<u8>,
}

#[derive(Args)]
pub struct LabelFilter {
    /// Only those with this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_variable)]
    pub labels: Vec<(String, String)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PersistenceMode {
    /// Until the storage budget is passed
    Sticky,
    /// Until it is idle, or is told to suspend
    Ephemeral,
    /// Until it is deleted
    Persistent,
}

impl LifeOptions {
    pub fn change(&self) -> Result<ChangeLife> {
        Ok(ChangeLife {
            idle_timeout_seconds: self.idle_timeout.map(|timeout| timeout.0),
            activity_threshold_bytes: None,
            persistence: self.keeping.persistence()?,
            checkpoints: self.checkpoints.change(),
        })
    }
}

impl KeepOptions {
    pub fn persistence(&self) -> Result<Option<Persistence>> {
        Ok(match (self.persistence, self.priority) {
            (None, None) => None,
            (None | Some(PersistenceMode::Sticky), priority) => Some(Persistence::Sticky { priority }),
            (Some(_), Some(_)) => bail!("--priority goes only with --persistence sticky"),
            (Some(PersistenceMode::Ephemeral), None) => Some(Persistence::Ephemeral { delete_event: None }),
            (Some(PersistenceMode::Persistent), None) => Some(Persistence::Persistent {}),
        })
    }
}
