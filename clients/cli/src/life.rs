//! The options that say when a VM sleeps, how long it is kept, and what it is labelled.

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use ramet_protocol::api::{ChangeLife, Checkpoints, Labels, Persistence, Vm};
use ramet_protocol::limits::MAX_PRIORITY;

use crate::checkpoint::CheckpointOptions;
use crate::client::escape;
use crate::vm::parse_variable;

#[derive(Args)]
pub struct LifeOptions {
    #[command(flatten)]
    keeping: KeepOptions,
    /// Suspend it after this long without activity [default: 300]
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds)]
    idle_timeout: Option<Seconds>,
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
    persistence: Option<Mode>,
    /// Of what is sticky, the lowest is evicted first [default: 5]
    #[arg(long, value_name = "0-10", value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_PRIORITY)))]
    priority: Option<u8>,
}

#[derive(Args)]
pub struct LabelFilter {
    /// Only those with this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_variable)]
    labels: Vec<(String, String)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Until the storage budget is passed
    Sticky,
    /// Until it is idle, or is told to suspend
    Ephemeral,
    /// Until it is deleted
    Persistent,
}

#[derive(Clone, Copy)]
pub struct Seconds(pub Option<u64>);

pub fn parse_seconds(text: &str) -> Result<Seconds, &'static str> {
    if text == "never" {
        return Ok(Seconds(None));
    }
    let seconds = text.parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs()));
    seconds.filter(|seconds| *seconds > 0).map(Some).map(Seconds).ok_or("write seconds, from 1 up, or never")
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
            (None | Some(Mode::Sticky), priority) => Some(Persistence::Sticky { priority }),
            (Some(_), Some(_)) => bail!("--priority goes only with --persistence sticky"),
            (Some(Mode::Ephemeral), None) => Some(Persistence::Ephemeral { delete_event: None }),
            (Some(Mode::Persistent), None) => Some(Persistence::Persistent {}),
        })
    }
}

impl LabelFilter {
    /// `route` with these labels and `more` as its query.
    pub fn added_to(&self, route: &str, more: Option<String>) -> String {
        let labels =
            self.labels.iter().map(|(key, value)| format!("label={}", escape(&format!("{key}={value}"))));
        match labels.chain(more).collect::<Vec<_>>().join("&") {
            query if query.is_empty() => route.to_owned(),
            query => format!("{route}?{query}"),
        }
    }
}

pub fn describe_labels(labels: &Labels) -> Option<String> {
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
    (!labels.is_empty()).then(|| labels.join(" "))
}

pub fn fields(vm: &Vm) -> [(&'static str, Option<String>); 6] {
    [
        ("persistence", Some(vm.life.persistence.to_string())),
        ("idle timeout", Some(vm.life.idle_timeout_seconds.map_or("never".to_owned(), |n| format!("{n} s")))),
        (
            "checkpoints",
            (vm.life.checkpoints != Checkpoints::default()).then(|| vm.life.checkpoints.to_string()),
        ),
        ("wakes at", vm.wake_at.clone()),
        ("recreate", vm.recreate.then(|| "yes".to_owned())),
        ("labels", describe_labels(&vm.labels)),
    ]
}
