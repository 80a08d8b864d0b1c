//! On whose behalf a task works, for the history.

use std::fmt;

use crate::access::{OPERATOR, Pass};

tokio::task_local! {
    static CURRENT: Actor;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Actor {
    /// Nobody asked.
    #[default]
    Ramet,
    Operator,
    Identity(String),
    Guest,
}

impl Actor {
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    pub(crate) fn holding(pass: &Pass) -> Self {
        pass.identity().map_or(Self::Operator, |id| Self::Identity(id.into()))
    }

    /// The one that an event names.
    pub fn named(name: &str) -> Self {
        let is_named = |actor: &Self| actor.to_string() == name;
        [Self::Ramet, Self::Operator, Self::Guest]
            .into_iter()
            .find(is_named)
            .unwrap_or(Self::Identity(name.into()))
    }

    /// As [`Self::does`], for work that does not wait.
    pub fn does_now<T>(self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self, work)
    }

    /// A task that `work` spawns is Ramet's own again, unless it is [`crate::Daemon::carry_out`].
    pub fn does<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ramet => "ramet",
            Self::Operator => OPERATOR,
            Self::Identity(id) => id,
            Self::Guest => "guest",
        })
    }
}
