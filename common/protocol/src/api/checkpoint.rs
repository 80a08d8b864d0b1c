//! Checkpoints: the snapshots that belong to a VM, and the rules by which they come and go.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::nullable;
use crate::limits::{
    DEFAULT_KEPT_CHECKPOINTS, MAX_CHECKPOINT_SECONDS, MAX_KEPT_CHECKPOINTS, MAX_LABEL_BYTES,
};

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct Checkpoints {
    /// A running VM takes one this long after its last. Null for never.
    pub every_seconds: Option<u64>,
    /// Whether it takes one after each command.
    pub after_exec: bool,
    /// Whether it comes back from its last one after a crash.
    pub recover: bool,
    /// How many it keeps with a label, and how many without. Zero allows only those that undo a rollback.
    pub keep: u32,
    /// An older one goes when the next is taken. Null for any age.
    pub max_age_seconds: Option<u64>,
}

/// What it does not name stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields, expecting = "a table of checkpoint rules")]
pub struct ChangeCheckpoints {
    /// Null for never.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>, minimum = 1))]
    pub every_seconds: Option<Option<u64>>,
    pub after_exec: Option<bool>,
    /// Turning on automatic checkpoints turns this on too, unless it is named.
    pub recover: Option<bool>,
    #[cfg_attr(feature = "openapi", schema(maximum = 1000))]
    pub keep: Option<u32>,
    /// Null for any age.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>, minimum = 1))]
    pub max_age_seconds: Option<Option<u64>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Checkpoint {
    pub label: Option<String>,
    pub reason: CheckpointReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum CheckpointReason {
    Timer,
    /// A command had ended.
    Exec,
    /// The VM recovers from crashes, and had none to go back to.
    Start,
    Suspend,
    /// A guarded command was about to run.
    Guard,
    /// The VM was about to take over the state of a race's winner.
    Race,
    /// The VM was about to be rolled back, by request or after a guarded command had failed.
    Rollback,
    /// The VM recovers from crashes, and its disk had grown.
    Resize,
    /// A program in the guest asked.
    Guest,
    /// A client asked. Also stands for any reason of a later release.
    #[serde(other)]
    Asked,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct CheckpointVm {
    /// One line of at most 256 bytes. Several checkpoints may have the same.
    pub label: Option<String>,
}

impl Default for Checkpoints {
    fn default() -> Self {
        let keep = DEFAULT_KEPT_CHECKPOINTS;
        Self { every_seconds: None, after_exec: false, recover: false, keep, max_age_seconds: None }
    }
}

impl Checkpoints {
    /// These rules after `change`, or why there can be none such.
    pub fn with(&self, change: &ChangeCheckpoints) -> Result<Self, String> {
        let mut new = Self {
            every_seconds: change.every_seconds.unwrap_or(self.every_seconds),
            after_exec: change.after_exec.unwrap_or(self.after_exec),
            keep: change.keep.unwrap_or(self.keep),
            max_age_seconds: change.max_age_seconds.unwrap_or(self.max_age_seconds),
            ..*self
        };
        let has_switched = new.are_automatic() != self.are_automatic();
        new.recover = change.recover.unwrap_or(if has_switched { new.are_automatic() } else { self.recover });
        for (what, seconds) in [("interval", new.every_seconds), ("greatest age", new.max_age_seconds)] {
            if let Some(seconds) = seconds.filter(|seconds| !(1..=MAX_CHECKPOINT_SECONDS).contains(seconds)) {
                return Err(format!(
                    "the {what} of checkpoints is 1 to {MAX_CHECKPOINT_SECONDS} seconds, or never, not {seconds}"
                ));
            }
        }
        match new.keep {
            0 if new.are_automatic() || new.recover => {
                Err("a VM that keeps no checkpoints can neither take them by itself nor recover".into())
            }
            0..=MAX_KEPT_CHECKPOINTS => Ok(new),
            keep => Err(format!("a VM keeps at most {MAX_KEPT_CHECKPOINTS} checkpoints, not {keep}")),
        }
    }

    fn are_automatic(&self) -> bool {
        self.every_seconds.is_some() || self.after_exec
    }
}

impl ChangeCheckpoints {
    /// What this names, and the rest from `under`.
    pub fn over(self, under: Self) -> Self {
        Self {
            every_seconds: self.every_seconds.or(under.every_seconds),
            after_exec: self.after_exec.or(under.after_exec),
            recover: self.recover.or(under.recover),
            keep: self.keep.or(under.keep),
            max_age_seconds: self.max_age_seconds.or(under.max_age_seconds),
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

pub fn check_checkpoint_label(label: &str) -> Result<(), String> {
    if (1..=MAX_LABEL_BYTES).contains(&label.len()) && !label.contains(char::is_control) {
        return Ok(());
    }
    Err(format!("a checkpoint's label is one line of 1 to {MAX_LABEL_BYTES} bytes"))
}

impl CheckpointReason {
    /// Whether it holds a state that the VM then left, and so is there to undo that.
    pub fn is_for_undo(self) -> bool {
        matches!(self, Self::Race | Self::Rollback)
    }
}

impl fmt::Display for CheckpointReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = [
            self.every_seconds.map(|seconds| format!("every {seconds} s")),
            self.after_exec.then(|| "after each command".to_owned()),
            Some(format!("keeps {}", self.keep)),
            self.max_age_seconds.map(|seconds| format!("for {seconds} s")),
            self.recover.then(|| "recovers from crashes".to_owned()),
        ];
        f.write_str(&rules.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(changes: &[&str]) -> Result<Checkpoints, String> {
        let change = |text| serde_json::from_str(text).unwrap();
        changes.iter().try_fold(Checkpoints::default(), |rules, text| rules.with(&change(text)))
    }

    #[test]
    fn recovery_follows_automatic_checkpoints_unless_it_is_named() {
        for (changes, recovers) in [
            (&[r#"{"keep": 3}"#][..], false),
            (&[r#"{"everySeconds": 30}"#], true),
            (&[r#"{"afterExec": true, "recover": false}"#, r#"{"everySeconds": 5}"#], false),
            (&[r#"{"everySeconds": 30}"#, r#"{"everySeconds": null}"#], false),
            (&[r#"{"recover": true}"#, r#"{"keep": 1}"#], true),
        ] {
            assert_eq!(after(changes).unwrap().recover, recovers, "{changes:?}");
        }
    }

    #[test]
    fn rules_out_of_range_or_at_odds_are_refused() {
        for (change, cause) in [
            (r#"{"everySeconds": 0}"#, "interval"),
            (r#"{"maxAgeSeconds": 18446744073709551615}"#, "greatest age"),
            (r#"{"keep": 1001}"#, "at most"),
            (r#"{"keep": 0, "afterExec": true}"#, "keeps no checkpoints"),
        ] {
            assert!(after(&[change]).unwrap_err().contains(cause), "{change}");
        }
    }
}
