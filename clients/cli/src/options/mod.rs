//! Options that several subcommands share.

pub mod checkpoints;
pub mod life;
pub mod network;
pub mod spec;
pub mod values;
