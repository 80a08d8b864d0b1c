//! Copies files and trees as tar archives, the same way in the host and in a guest.
//!
//! The rules are those of `docker cp`. An archive has one top entry, named as its source was, or
//! `.` for a source that ends in `/.`. It lands inside the destination if that is a directory, and
//! otherwise becomes the destination. Modes, times, holes, links and named pipes are kept; the copy
//! belongs to whoever unpacks it. Devices and sockets inside a tree are left out.

mod buffer;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod pack;
mod replace;
mod sparse;
mod tap;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::Path;

pub use pack::Source;
pub use replace::{Attributes, TEMPORARY_PREFIX, write_file};
pub use sparse::write_leaving_holes;
pub use unpack::{Trust, unpack};

/// Puts the path into an error's text, and keeps its kind.
pub fn at<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{path:?}: {error}"))
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
