//! The commands in a VM's history: one start and one exit for each that a user asks for.
//!
//! The connection that starts a command records that, and its exit if it sees it ([`Recorder`]). A task for
//! each VM records the exits that no client watches ([`follow()`]). A start stays open in the database until
//! its exit is recorded, so this holds across suspends and daemons.

mod exits;
mod follow;
mod record;
mod text;

pub use follow::follow;
pub use record::Recorder;
