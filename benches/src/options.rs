//! What a run is asked to do.

use std::ops::Range;
use std::path::PathBuf;

/// Names a Firecracker binary.
pub const FIRECRACKER_VARIABLE: &str = "RAMET_BENCH_FIRECRACKER";

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub runs: Option<usize>,
    /// Measures, each by its name or by the first words of it. Empty means all.
    pub only: Vec<String>,
    /// Prints the parts of each time, and Ramet's own phases and counters.
    pub verbose: bool,
    /// Where the VMs' files go.
    pub dir: Option<PathBuf>,
    /// Where they go for the cold resume.
    pub slow_dir: Option<PathBuf>,
    /// From [`crate::image_extents`], for an emulated host, which sees the real one's files without holes.
    pub image_extents: Option<Vec<Range<u64>>>,
}

/// What [`Options::only`] comes to.
pub struct Selection {
    /// The names of the measures to run.
    pub measures: Vec<&'static str>,
    /// Whether to keep the rows that are in neither table of targets.
    pub has_other_rows: bool,
}
