//! Runs the jobs of `ramet_protocol::fetch`, without root.

mod debian;
mod error;
mod ext4;
mod git;
mod host;
mod image;
mod job;
mod program;
mod stream;

use ramet_protocol::fetch::Progress;

#[cfg(any(test, feature = "fuzzing"))]
pub use image::fuzzing;
pub use job::run;
pub use program::give_up;

/// Where progress goes.
pub type Watcher<'a> = &'a (dyn Fn(Progress) + Sync);

/// The first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}
