//! Snapshots and VMs on their way between hosts, by file or by bucket.
//!
//! A sender opens an [`Outgoing`], and sends a [`Description`], the outline and each layer's
//! [pieces](piece::pack). A receiver gives them to an [`Incoming`], whose end is a [`Checked`] folder.
//! That is then [`adopt`]ed as a snapshot, or moved to where a VM's record wants it.

mod adopt;
mod clean;
mod description;
pub mod file;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod incoming;
mod outgoing;
pub mod piece;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod sample;
pub(crate) mod stream;
#[cfg(test)]
mod tests;

pub use adopt::{Adopted, Naming, adopt, check_ahead, is_foreign};
pub use clean::Trust;
pub use description::Description;
pub use incoming::{Checked, Incoming};
pub use outgoing::Outgoing;
use ramet_protocol::api::Code;

use crate::error::Error;

fn damaged(reason: impl std::fmt::Display) -> Error {
    Error::new(Code::Damaged, reason)
}
