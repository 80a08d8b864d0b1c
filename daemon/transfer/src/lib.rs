//! Snapshots and VMs on their way between hosts, by [`mod@file`] or by [`bucket`].
//!
//! A sender opens an [`Outgoing`], and sends a [`Description`], the outline and each layer's
//! [pieces](piece::pack). A receiver gives them to an [`Incoming`], whose end is a [`Checked`] folder. The engine
//! then makes that a snapshot, or moves it to where a VM's record wants it.

pub mod bucket;
mod clean;
mod description;
pub mod file;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod incoming;
mod outgoing;
pub mod piece;
#[cfg(any(test, feature = "samples"))]
pub mod sample;

pub use clean::Trust;
pub use description::Description;
pub use incoming::{Checked, Incoming};
pub use outgoing::Outgoing;
