//! How long-running work learns that the daemon wants to end.

use ramet_protocol::api::Code;
use tokio::sync::watch;

use crate::error::Error;

/// Set while a shutdown waits for the verbs that are under way. One that may take long should give up.
#[derive(Clone, Default)]
pub struct Closing(watch::Sender<bool>);

impl Closing {
    pub fn set(&self, is_closing: bool) {
        self.0.send_replace(is_closing);
    }

    /// Completes once it is set.
    pub async fn begun(&self) {
        // The sender lives as long as `self`.
        let _ = self.0.subscribe().wait_for(|closing| *closing).await;
    }
}

/// The answer to a request that comes too late.
pub fn shutting_down() -> Error {
    Error::new(Code::ShuttingDown, "the daemon is shutting down; try again when it has ended")
}
