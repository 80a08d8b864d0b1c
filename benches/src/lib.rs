//! Benchmarks of Ramet beside its peers. docs/reference/benchmarks.md has the method.
//!
//! `measures` says what is measured, `products` drives each VMM, and `report` judges and prints.

mod files;
mod flushes;
mod host;
mod lab;
mod measures;
mod namespace;
mod process;
mod products;
mod race;
mod report;
mod stats;
mod tcp;
mod timeline;
mod usage;
mod wait;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

pub use host::{THROTTLE, cpu_model, is_emulated};
pub use measures::{TARGETS, names};
use report::Table;
pub use report::{Comparison, Report};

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
    /// From [`image_extents`], for an emulated host, which sees the real one's files without holes.
    pub image_extents: Option<Vec<Range<u64>>>,
}

const QUICK_RUNS: usize = 3;

impl Options {
    /// A few measures, with few runs unless their number is given.
    pub fn quick(self) -> Self {
        Self { only: measures::QUICK.map(String::from).into(), runs: self.runs.or(Some(QUICK_RUNS)), ..self }
    }

    fn wants(&self, measure: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|word| measures::selects(word, measure))
    }

    /// Refuses what would fail later, so that nobody waits for an emulated host to be told.
    pub fn check(&self) -> Result<()> {
        measures::check_selection(&self.only)?;
        lab::firecracker().map(drop)
    }
}

/// The parts of the guests' disk image that hold data.
pub fn image_extents() -> Result<Vec<Range<u64>>> {
    files::extents(&ramet_protocol::parts::default_image()?)
}

/// Adds to the report of an emulated host what needs no guest, and so is timed on the real CPU.
pub fn add_real_cpu(report: &mut Report, options: &Options) {
    if options.wants(measures::seal::NAME) {
        report.rows.push(measures::seal::row(options.runs).in_table(Table::Ramet));
    }
}

/// Measures on this host's KVM, with progress on standard error. The executable must be `ramet`.
pub fn run(options: Options) -> Result<Report> {
    wait::catch_signals()?;
    let lab = lab::Lab::new(options)?;
    let mut rows = Vec::new();
    for measure in measures::ALL.iter().filter(|measure| measure.names.iter().any(|name| lab.wants(name))) {
        let start = Instant::now();
        let mut new: Vec<_> =
            (measure.run)(&lab).into_iter().map(|row| row.in_table(measure.table)).collect();
        new.retain(|row| lab.wants_asides() || row.table() != Table::Other);
        wait::check_interrupt()?;
        new.iter().for_each(lab::say);
        lab.log(format_args!("that took {:.0?}", start.elapsed()));
        rows.extend(new);
    }
    Ok(lab.into_report(rows))
}
