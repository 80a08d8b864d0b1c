//! What a create, a pull or an import says while it works.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Failure, Spec};
use crate::fetch::Progress;

/// The body of a create.
pub type CreateVm = Spec;

/// A client that accepts this media type gets [`Update`]s, a line each, in place of the plain reply.
pub const UPDATES_TYPE: &str = "application/x-ndjson";

/// One line of a streamed reply. The last is `done` or `failed`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Update {
    Progress(Progress),
    Layer {
        /// From 1.
        index: usize,
        count: usize,
        state: LayerState,
        title: String,
    },
    /// Of a step, from both its streams. Bytes that are not UTF-8 are replaced.
    Output {
        text: String,
    },
    Notice {
        message: String,
    },
    Done {
        /// What the plain reply would have been.
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        result: serde_json::Value,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum LayerState {
    Cached,
    Building,
    /// Another request is building it, and its output follows.
    Sharing,
}

impl fmt::Display for LayerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cached => "cached",
            Self::Building => "building",
            Self::Sharing => "sharing",
        })
    }
}
