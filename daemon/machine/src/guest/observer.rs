//! How the engine learns of each command that a user runs, whichever interface it came by.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_base::error::Result;
use ramet_protocol::agent::{Exited, Request, Started};

pub trait CommandObserver: Send + Sync {
    /// Called before each request is sent. An error keeps the request from the guest. Returns `None` for a
    /// request that neither starts nor follows a user's command.
    fn admit(self: Arc<Self>, request: &Request) -> Result<Option<Box<dyn PendingCommand>>>;

    /// As [`Self::admit`], for a request that an earlier try has sent, and so was admitted then.
    fn readmit(self: Arc<Self>, request: &Request) -> Option<Box<dyn PendingCommand>>;
}

/// A request that starts a command or follows one, and has had no reply yet.
pub trait PendingCommand: Send {
    fn started(self: Box<Self>, started: &Started) -> Box<dyn CommandWatch>;
}

/// Held by a connection that will report a command's exit. Dropping it tells the observer that it will not.
pub trait CommandWatch: Send + Sync {
    /// Awaited before the client gets the exit. Returns false if a checkpoint should follow the command and
    /// was not taken.
    fn exited(self: Box<Self>, exited: Exited) -> BoxFuture<'static, bool>;
}
