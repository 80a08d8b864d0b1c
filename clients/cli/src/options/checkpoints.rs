//! The options for automatic checkpoints and crash recovery.

use clap::Args;
use ramet_protocol::api::ChangeCheckpoints;

use super::values::{SecondsOrNever, parse_seconds_or_never};

#[derive(Args)]
pub struct CheckpointOptions {
    /// Take a checkpoint this often while it runs
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds_or_never)]
    checkpoint_every: Option<SecondsOrNever>,
    /// Take a checkpoint after each command
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    checkpoint_after_exec: Option<bool>,
    /// How many checkpoints to keep with a label, and how many without [default: 10]
    #[arg(long, value_name = "N")]
    checkpoint_keep: Option<u32>,
    /// Drop older checkpoints whenever one is taken
    #[arg(long, value_name = "SECONDS|never", value_parser = parse_seconds_or_never)]
    checkpoint_max_age: Option<SecondsOrNever>,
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
