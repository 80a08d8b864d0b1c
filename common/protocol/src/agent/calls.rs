//! What programs in a guest ask of the daemon.
//!
//! `ramet-guest` sends one [`Call`] to the agent's socket, and reads one [`Answer`]. The agent gives
//! the call a random id, and sends it on each new connection of the host until it is answered. So
//! the daemon may see an id twice, and must act once.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Failure;
use crate::amount::Money;
use crate::api::Budget;
use crate::limits::{MAX_CALL_TEXT_BYTES, MAX_SIGNAL_NAME_BYTES};

pub type CallId = u64;
/// What the daemon has to tell a guest, by name. The agent keeps each text in a file of that name.
pub type Notices = BTreeMap<String, String>;
/// The notice that exists while a budget is used up. It also goes to the console.
pub const BUDGET_NOTICE: &str = "budget";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Call {
    /// Once this is answered, the guest has had the hello of the process that now runs it.
    Ping,
    Checkpoint {
        label: Option<String>,
    },
    Progress {
        percent: Option<u8>,
        message: Option<String>,
    },
    Wait(Wait),
    /// Adds to the cost in the VM's budget.
    Spend {
        amount: Money,
        note: Option<String>,
    },
    Budget,
    /// Sent by the agent itself: a wait is over, and its caller either has the signal or has left without
    /// one.
    EndWait {
        wait: CallId,
        took: bool,
    },
    /// A call that only a later release knows.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub name: String,
    /// In Unix milliseconds.
    pub until: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Answer {
    Done,
    Checkpointed {
        id: String,
    },
    Signal {
        data: String,
    },
    TimedOut,
    Budget {
        budget: Box<Budget>,
    },
    /// Made by the agent itself: this guest is a copy of the one that made the call, and does not repeat it.
    Copied {
        origin: Origin,
    },
    /// Made by the agent itself, when no daemon is connected and the call is of a kind that does not wait for
    /// one.
    NoDaemon,
    Failed(Failure),
}

/// What a hello says of the VM, from which the agent tells a resume from a fork or a restore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    /// New whenever the VM is given another state than the one it had.
    pub id: String,
    /// The parent's id, unless the VM has since been restored from a snapshot.
    pub forked_from: Option<String>,
    /// Whether the guest is a cached boot, in which no user has run anything.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_booted: bool,
}

/// How a guest's present generation began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Booted,
    Forked,
    Restored,
}

impl Call {
    /// Both the agent and the daemon check a call, as the guest is not trusted.
    pub fn check(&self) -> Result<(), String> {
        match self {
            Self::Progress { percent: Some(percent @ 101..), .. } => {
                Err(format!("a percentage is 0 to 100, not {percent}"))
            }
            Self::Progress { message: Some(text), .. }
            | Self::Checkpoint { label: Some(text) }
            | Self::Spend { note: Some(text), .. }
                if text.len() > MAX_CALL_TEXT_BYTES =>
            {
                Err(format!("the text has {} bytes, and the limit is {MAX_CALL_TEXT_BYTES}", text.len()))
            }
            Self::Wait(wait) => check_signal_name(&wait.name),
            _ => Ok(()),
        }
    }
}

pub fn check_signal_name(name: &str) -> Result<(), String> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte));
    if is_word && (1..=MAX_SIGNAL_NAME_BYTES).contains(&name.len()) && !name.starts_with('-') {
        return Ok(());
    }
    Err(format!(
        "{name:?} is no name for a signal: use 1 to {MAX_SIGNAL_NAME_BYTES} letters, digits and `._-:`, \
         and no `-` first"
    ))
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
