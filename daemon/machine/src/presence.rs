//! Whether a VM's process is still there, and if not, why.

use std::fmt;

use tokio::sync::watch;

/// Why a VM's process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gone {
    Suspended,
    RolledBack,
    Stopped,
    Killed,
    Deleted,
    Crashed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// A verb is ending the process. It is set before any connection drops, and is taken back if
    /// the verb fails.
    Leaving(Gone),
    Gone(Gone),
}

pub(crate) async fn wait_until_gone(mut presence: watch::Receiver<Presence>) -> Gone {
    match presence.wait_for(|now| matches!(now, Presence::Gone(_))).await.as_deref() {
        Ok(Presence::Gone(why)) => why.clone(),
        _ => Gone::Crashed("the daemon lost track of its process".into()),
    }
}

impl fmt::Display for Gone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Suspended => f.write_str("was suspended"),
            Self::RolledBack => f.write_str("was rolled back"),
            Self::Stopped => f.write_str("was stopped"),
            Self::Killed => f.write_str("was killed"),
            Self::Deleted => f.write_str("was deleted"),
            Self::Crashed(message) => write!(f, "crashed: {message}"),
        }
    }
}
