//! A VM's checkpoints, and the options that rule them.

use anyhow::Result;
use clap::Args;
use ramet_protocol::api::{ChangeCheckpoints, CheckpointVm, Snapshot, SnapshotList};

use crate::client::{Client, escape};
use crate::life::{Seconds, parse_seconds};
use crate::output::{Output, or_dash, table};

#[derive(Args)]
pub struct CheckpointOptions {
    /// Take a checkpoint this often while it runs
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds)]
    checkpoint_every: Option<Seconds>,
    /// Take a checkpoint after each command
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    checkpoint_after_exec: Option<bool>,
    /// How many checkpoints to keep with a label, and how many without [default: 10]
    #[arg(long, value_name = "N")]
    checkpoint_keep: Option<u32>,
    /// Drop older checkpoints whenever one is taken
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds)]
    checkpoint_max_age: Option<Seconds>,
    /// After a crash, come back from the last checkpoint [default: with automatic checkpoints]
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    recover: Option<bool>,
}

impl CheckpointOptions {
    pub fn change(&self) -> ChangeCheckpoints {
        ChangeCheckpoints {
            every_seconds: self.checkpoint_every.map(|seconds| seconds.0),
            after_exec: self.checkpoint_after_exec,
            recover: self.recover,
            keep: self.checkpoint_keep,
            max_age_seconds: self.checkpoint_max_age.map(|seconds| seconds.0),
        }
    }
}

pub fn take(client: &Client, vm: &str, label: Option<String>, output: Output) -> Result<()> {
    let taken: Snapshot =
        client.post(&format!("/v1/vms/{}/checkpoint", escape(vm)), &CheckpointVm { label })?;
    output.result(&taken, || format!("{}\n", taken.id))
}

pub fn list(client: &Client, vm: &str, output: Output) -> Result<()> {
    let SnapshotList { snapshots, .. } =
        client.get(&format!("/v1/vms/snapshots?checkpoints={}", escape(vm)))?;
    let rows = snapshots.iter().filter_map(|snapshot| {
        let checkpoint = snapshot.checkpoint.as_ref()?;
        let label = or_dash(checkpoint.label.as_ref());
        Some([snapshot.id.to_string(), snapshot.created_at.clone(), checkpoint.reason.to_string(), label])
    });
    output.result(&snapshots, || {
        table([["ID", "TAKEN", "REASON", "LABEL"].map(String::from)].into_iter().chain(rows))
    })
}
