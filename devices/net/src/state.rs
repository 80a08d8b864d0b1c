//! What a snapshot keeps of a link.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::wire::Ends;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinkState {
    /// One for each connection that the guest believes it has.
    pub(crate) resets: Vec<Reset>,
    /// What the guest has resolved, oldest first.
    pub(crate) answers: Vec<(Ipv4Addr, String)>,
}

impl LinkState {
    /// Drops the saved DNS answers. A forged one could tie a name that the policy allows to any address.
    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }
}

/// A TCP reset that the guest is owed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reset {
    pub ends: Ends,
    pub sequence: u32,
    pub acknowledged: u32,
}
