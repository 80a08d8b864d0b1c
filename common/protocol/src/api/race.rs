//! A race: several commands, each in a fork of its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Encoding, Vm};
use crate::agent::Program;

/// The fields after `commands` mean what they do for `exec-await`, and hold for each command.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RaceVm {
    #[cfg_attr(feature = "openapi", schema(min_items = 1, max_items = 32))]
    pub commands: Vec<Program>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub timeout_ms: Option<u64>,
    #[serde(default)]
    pub encoding: Encoding,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct RaceResult {
    /// Which command succeeded first, from 0. Null if none did, and the VM is as it was.
    pub winner: Option<usize>,
    /// In the order of the commands.
    pub results: Vec<RacerResult>,
    pub vm: Vm,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct RacerResult {
    /// Null if another won first, or if there is an `error`.
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    /// Why the command could not be run to its end.
    pub error: Option<String>,
    pub stdout: String,
    pub stderr: String,
    /// The output reached its limit of 1 MiB, and the rest was dropped.
    pub truncated: bool,
}
