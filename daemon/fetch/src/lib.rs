//! Runs the jobs of `ramet_protocol::fetch`, without root.

mod debian;
mod environment;
mod error;
mod ext4;
mod git;
mod host;
mod image;
mod job;
mod program;
mod stream;

#[cfg(any(test, feature = "fuzzing"))]
pub use image::fuzzing;
pub use job::run;
pub use program::give_up;
pub use stream::Watcher;
