//! Commands whose effects are undone if they fail: guarded commands and races.

pub mod command;
pub mod race;
pub mod step;
