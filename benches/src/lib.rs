//! Benchmarks of Ramet beside its peers. docs/reference/benchmarks.md has the method.
//!
//! `measures` says what is measured, `products` drives each VMM, and `report` judges and prints.

mod files;
mod flushes;
mod host;
mod lab;
mod measures;
mod namespace;
mod options;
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
use std::time::Instant;

use anyhow::Result;

pub use host::{THROTTLE, cpu_model, is_emulated};
pub use measures::{TARGETS, names};
pub use options::{FIRECRACKER_VARIABLE, Options};
use report::Table;
pub use report::{Comparison, Report};

const QUICK_RUNS: usize = 3;

impl Options {
    /// A few measures, with few runs unless their number is given.
    pub fn quick(self) -> Self {
        Self { only: measures::QUICK.map(String::from).into(), runs: self.runs.or(Some(QUICK_RUNS)), ..self }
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
    if measures::select(&options.only).measures.contains(&measures::seal::NAME) {
        report.rows.push(measures::seal::row(options.runs).in_table(Table::Ramet));
    }
}

/// Measures on this host's KVM, with progress on standard error. The executable must be `ramet`.
pub fn run(options: Options) -> Result<Report> {
    wait::catch_signals()?;
    let selection = measures::select(&options.only);
    let lab = lab::Lab::new(options, selection)?;
    let mut rows = Vec::new();
    for measure in measures::ALL.iter().filter(|measure| measure.names.iter().any(|name| lab.wants(name))) {
        let start = Instant::now();
        let mut new: Vec<_> =
            (measure.run)(&lab).into_iter().map(|row| row.in_table(measure.table)).collect();
        new.retain(|row| lab.wants_other_rows() || row.table() != Table::Other);
        wait::check_interrupt()?;
        new.iter().for_each(lab::say);
        lab.log(format_args!("that took {:.0?}", start.elapsed()));
        rows.extend(new);
    }
    Ok(lab.into_report(rows))
}
