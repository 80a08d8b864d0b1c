//! Whether a VM's process is still there, and if not, why.

use std::fmt;
use std::time::Duration;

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

/// Why the process ended, if it ends or a verb begins to end it within `notice`.
pub(crate) async fn gone_soon(mut presence: watch::Receiver<Presence>, notice: Duration) -> Option<Gone> {
    loop {
        tokio::time::timeout(notice, presence.wait_for(|now| *now != Presence::Here)).await.ok()?.ok()?;
        let settled = presence.wait_for(|now| !matches!(now, Presence::Leaving(_))).await.ok()?.clone();
        if let Presence::Gone(why) = settled {
            return Some(why);
        }
        // The verb has failed. If a kill or a delete overtook it, that one is next to end the process.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer when these changes come a second apart.
    async fn after(changes: &[Presence]) -> Option<Gone> {
        let (sender, presence) = watch::channel(Presence::Here);
        let change = async {
            for change in changes {
                tokio::time::sleep(Duration::from_secs(1)).await;
                sender.send_replace(change.clone());
            }
        };
        tokio::join!(gone_soon(presence, Duration::from_secs(2)), change).0
    }

    #[tokio::test(start_paused = true)]
    async fn a_stop_that_a_kill_overtakes_counts_as_that_kill() {
        let overtaken = [
            Presence::Leaving(Gone::Stopped),
            Presence::Here,
            Presence::Leaving(Gone::Killed),
            Presence::Gone(Gone::Killed),
        ];
        assert_eq!(after(&overtaken).await, Some(Gone::Killed));
        assert_eq!(after(&overtaken[..2]).await, None);
        assert_eq!(after(&[]).await, None);
    }
}
