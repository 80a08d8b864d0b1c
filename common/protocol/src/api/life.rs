//! When a VM sleeps, how long it is kept, and the labels that it is found by.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use super::{ChangeCheckpoints, Checkpoints};
use crate::limits::{MAX_IDLE_TIMEOUT_SECONDS, MAX_LABEL_BYTES, MAX_LABELS, MAX_NAME_BYTES, MAX_PRIORITY};

pub const DEFAULT_PRIORITY: u8 = 5;

pub type Labels = BTreeMap<String, String>;

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct Life {
    /// After this long without activity, the VM is suspended. Null for never.
    pub idle_timeout_seconds: Option<u64>,
    /// Traffic of no more than this between two looks at the VM is not activity.
    pub activity_threshold_bytes: u64,
    pub persistence: Persistence,
    pub checkpoints: Checkpoints,
}

/// A change of a [`Life`]. What it does not name stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeLife {
    pub idle_timeout_seconds: Option<Option<u64>>,
    pub activity_threshold_bytes: Option<u64>,
    pub persistence: Option<Persistence>,
    pub checkpoints: ChangeCheckpoints,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(tag = "type", rename_all = "camelCase", deny_unknown_fields)]
pub enum Persistence {
    /// Kept until the storage budget is passed. The lowest priority then goes first.
    Sticky {
        /// From 0 to 10. Default 5.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(maximum = 10))]
        priority: Option<u8>,
    },
    /// Deleted at its event.
    Ephemeral {
        /// Default `OnSuspend`.
        #[serde(rename = "deleteEvent", default, skip_serializing_if = "Option::is_none")]
        delete_event: Option<DeleteEvent>,
    },
    /// Never evicted.
    Persistent {},
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum DeleteEvent {
    /// Its idle timeout, or a suspend that a user asks for.
    #[default]
    OnSuspend,
    /// A stop or a kill, or its guest powering off.
    OnStop,
}

impl Life {
    /// This life after `change`, or why there can be none such.
    pub fn with(&self, change: &ChangeLife) -> Result<Self, String> {
        let idle_timeout_seconds = change.idle_timeout_seconds.unwrap_or(self.idle_timeout_seconds);
        if let Some(seconds) = idle_timeout_seconds.filter(|n| !(1..=MAX_IDLE_TIMEOUT_SECONDS).contains(n)) {
            return Err(format!(
                "an idle timeout is 1 to {MAX_IDLE_TIMEOUT_SECONDS} seconds, or never, not {seconds}"
            ));
        }
        Ok(Self {
            idle_timeout_seconds,
            activity_threshold_bytes: change
                .activity_threshold_bytes
                .unwrap_or(self.activity_threshold_bytes),
            persistence: change.persistence.unwrap_or(self.persistence).checked()?,
            checkpoints: self.checkpoints.with(&change.checkpoints)?,
        })
    }
}

impl Default for Persistence {
    fn default() -> Self {
        Self::Sticky { priority: Some(DEFAULT_PRIORITY) }
    }
}

impl Persistence {
    /// The same with its defaults spelled out, or what is wrong with it.
    pub fn checked(self) -> Result<Self, String> {
        match self {
            Self::Sticky { priority: Some(priority) } if priority > MAX_PRIORITY => {
                Err(format!("a priority is 0 to {MAX_PRIORITY}, not {priority}"))
            }
            Self::Sticky { priority: None } => Ok(Self::default()),
            Self::Ephemeral { .. } => Ok(Self::Ephemeral { delete_event: self.delete_event() }),
            _ => Ok(self),
        }
    }

    /// As [`Self::checked`]. A snapshot has no event to be deleted at.
    pub fn checked_for_snapshot(self) -> Result<Self, String> {
        match self {
            Self::Ephemeral { .. } => Err("a snapshot is sticky or persistent, not ephemeral".into()),
            _ => self.checked(),
        }
    }

    /// Nothing unless it is sticky.
    pub fn priority(self) -> Option<u8> {
        match self {
            Self::Sticky { priority } => Some(priority.unwrap_or(DEFAULT_PRIORITY)),
            _ => None,
        }
    }

    pub fn delete_event(self) -> Option<DeleteEvent> {
        match self {
            Self::Ephemeral { delete_event } => Some(delete_event.unwrap_or_default()),
            _ => None,
        }
    }
}

impl fmt::Display for Persistence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sticky { priority } => {
                write!(f, "sticky, priority {}", priority.unwrap_or(DEFAULT_PRIORITY))
            }
            Self::Ephemeral { delete_event: Some(DeleteEvent::OnStop) } => {
                f.write_str("ephemeral, until it stops")
            }
            Self::Ephemeral { .. } => f.write_str("ephemeral"),
            Self::Persistent {} => f.write_str("persistent"),
        }
    }
}

pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MAX_LABELS {
        return Err(format!("there can be at most {MAX_LABELS} labels"));
    }
    for (key, value) in labels {
        let is_plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&key.len()) {
            return Err(format!(
                "{key:?} cannot name a label: a name has 1 to {MAX_NAME_BYTES} letters, digits, or any of -_./"
            ));
        }
        if value.len() > MAX_LABEL_BYTES || value.contains(char::is_control) {
            return Err(format!("the label {key} must be one line of at most {MAX_LABEL_BYTES} bytes"));
        }
    }
    Ok(())
}

/// Tells a null from an absent field: `#[serde(default, deserialize_with = "nullable",
/// skip_serializing_if = "Option::is_none")]`.
pub fn nullable<'de, T, D>(deserializer: D) -> Result<Option<Option<T>>, D::Error>
where
    T: Deserialize<'de>,
    D: Deserializer<'de>,
{
    Option::deserialize(deserializer).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_keeps_what_it_does_not_name_and_spells_out_defaults() {
        let life = Life { idle_timeout_seconds: Some(300), ..Life::default() };
        let persistence = serde_json::from_str(r#"{"type": "sticky", "priority": null}"#).ok();
        assert_eq!(life.with(&ChangeLife { persistence, ..ChangeLife::default() }), Ok(life));
        let never = ChangeLife { idle_timeout_seconds: Some(None), ..ChangeLife::default() };
        assert_eq!(life.with(&never), Ok(Life::default()));
    }

    #[test]
    fn values_out_of_range_are_refused() {
        for seconds in [0, u64::MAX] {
            let change = ChangeLife { idle_timeout_seconds: Some(Some(seconds)), ..ChangeLife::default() };
            assert!(Life::default().with(&change).unwrap_err().contains("idle timeout"));
        }
        assert!(Persistence::Sticky { priority: Some(11) }.checked().unwrap_err().contains("0 to 10"));
        assert!(serde_json::from_str::<Persistence>(r#"{"type": "persistent", "priority": 1}"#).is_err());
        for (key, value) in [("", "a"), ("a=b", "c"), ("a", "b\n"), ("a", &"x".repeat(MAX_LABEL_BYTES + 1))] {
            assert!(check_labels(&[(key.into(), value.into())].into()).is_err(), "{key}");
        }
    }
}
