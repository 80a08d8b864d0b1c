//! What makes an agent durable with no code of its own: checkpoints, and all that goes back to one.

pub(crate) mod checkpoint;
pub(crate) mod race;
pub(crate) mod recover;
pub(crate) mod retention;
pub(crate) mod step;
pub(crate) mod triggers;
pub(crate) mod undo;

pub use triggers::{after_command, checkpoint_for_guest};
