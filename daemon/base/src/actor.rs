//! On whose behalf a task works, for the history.

use std::fmt;

tokio::task_local! {
    static CURRENT: Actor;
}

/// What events and grants call the holder of the API key.
pub const OPERATOR: &str = "operator";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Actor {
    /// The daemon itself, with no request behind it.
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

    /// Parses the `actor` field of an event.
    pub fn named(name: &str) -> Self {
        let is_named = |actor: &Self| actor.to_string() == name;
        [Self::Ramet, Self::Operator, Self::Guest]
            .into_iter()
            .find(is_named)
            .unwrap_or(Self::Identity(name.into()))
    }

    /// As [`Self::scope`], for work that does not wait.
    pub fn sync_scope<T>(self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self, work)
    }

    /// Runs `work` as this actor. A task that `work` spawns is Ramet's own again, unless it is scoped too.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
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
