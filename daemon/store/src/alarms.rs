//! The times at which a sleeping VM is to wake.

use std::time::Duration;

use ramet_base::clock::{LAST_SECOND, rfc3339, unix_seconds};
use ramet_protocol::api::VmState;
use serde::{Deserialize, Serialize};

/// Times are in Unix seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Alarms {
    pub outside: Option<u64>,
    /// As the guest said when it was last suspended.
    pub guest: Option<u64>,
    /// It was not idle for long enough to sleep, and runs again as soon as there is room.
    pub at_once: bool,
}

impl Alarms {
    pub fn first(&self) -> Option<u64> {
        let first = [self.outside, self.guest, self.at_once.then_some(0)].into_iter().flatten().min();
        first.map(|second| second.min(LAST_SECOND))
    }

    /// The alarms that are still to come, for a VM that is awake now.
    pub fn ahead(&self) -> Self {
        let is_ahead = |second: &u64| *second > unix_seconds();
        Self { outside: self.outside.filter(is_ahead), guest: self.guest.filter(is_ahead), at_once: false }
    }

    pub fn describe(&self, state: VmState) -> Option<String> {
        let alarms =
            if state == VmState::Suspended { Self { at_once: false, ..*self } } else { self.ahead() };
        Some(rfc3339(Duration::from_secs(alarms.first()?)))
    }
}
