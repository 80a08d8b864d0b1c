//! `ramet doctor`: what this host can do, and how to fix what it cannot. It does not start
//! the user's daemon.

mod checks;
mod confinement;
mod images;
mod records;
mod report;
mod self_test;
mod speed;

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use ramet_base::home::Home;
use ramet_protocol::environment::is_emulated;

use crate::output::Output;

#[derive(Args)]
pub struct Options {
    /// Also fork, suspend and roll back real guests that check themselves, and print a report for a bug
    #[arg(long)]
    self_test: bool,
    /// How many rounds the self-test runs [default: as many as start within 45 s]
    #[arg(long, value_name = "N", requires = "self_test", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

pub fn run(options: Options, output: Output) -> Result<ExitCode> {
    let mut report = checks::examine();
    if options.self_test && report.ok {
        let needs_emulation = report.emulated && !is_emulated();
        let self_test = self_test::run(&Home::from_env()?, needs_emulation, options.rounds)?;
        report.ok = self_test.passed;
        report.self_test = Some(self_test);
    }
    output.result(&report, || report.text())?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
