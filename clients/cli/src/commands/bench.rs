//! `ramet bench`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ramet_bench::{Comparison, Options, Report};
use ramet_emulator::Command;
use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::output::{Output, notice};

const EXTENTS_FILE: &str = "extents.json";
const REPORT_FILE: &str = "report.json";

#[derive(Args)]
#[command(after_help = format!(
    "Measures: {}.\n\n`--only {}` chooses those of the two tables of targets.\n\n{} names a Firecracker binary to compare with.",
    ramet_bench::names().join(", "),
    ramet_bench::TARGETS,
    ramet_bench::FIRECRACKER_VARIABLE
))]
pub struct Bench {
    /// Only these measures; the first words of a name choose all that start so
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,
    /// A few measures with 3 runs each, to finish within a minute on hardware
    #[arg(long, conflicts_with = "only")]
    quick: bool,
    /// Runs of each timed measure [default: 20, or 3 to 5 on an emulated host]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    runs: Option<u16>,
    /// Print the parts of each time, and the VMM's phases and counters
    #[arg(long, short)]
    verbose: bool,
    /// Also write the table to this file
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write a plot of the ratios to this file, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Write each run's phases, page faults and exits to this file, as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Also show how each row has changed since an earlier run, from what that printed with --json
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Measure nothing, and show what an earlier run printed with --json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["only", "quick", "runs", "dir", "slow_dir"])]
    from: Option<PathBuf>,
    /// Keep the VMs' files under this directory [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// A directory on a throttled disk, for the cold resume
    #[arg(long, value_name = "DIR")]
    slow_dir: Option<PathBuf>,
    /// In an emulated host: a directory shared with the process outside
    #[arg(long, hide = true)]
    exchange: Option<PathBuf>,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Results {
    #[serde(flatten)]
    report: Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<Comparison>,
}

pub fn run(bench: Bench, output: Output) -> Result<ExitCode> {
    let Bench { only, quick, runs, verbose, markdown, plot, trace, compare, from, dir, slow_dir, exchange } =
        bench;
    let options = Options { runs: runs.map(usize::from), only, verbose, dir, slow_dir, image_extents: None };
    let options = if quick { options.quick() } else { options };
    if let Some(exchange) = exchange {
        let options = Options { image_extents: Some(read(&exchange.join(EXTENTS_FILE))?), ..options };
        write(&exchange.join(REPORT_FILE), &serde_json::to_string(&ramet_bench::run(options)?)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    options.check()?;
    markdown.iter().chain(&plot).chain(&trace).try_for_each(|path| check_place(path))?;
    let earlier: Option<Report> = compare.as_deref().map(read).transpose()?;
    let report: Report = match from {
        Some(path) => read(&path)?,
        None if ramet_bench::is_emulated() || ramet_emulator::kvm_runs_guests() => ramet_bench::run(options)?,
        None => run_emulated(&options)?,
    };
    let comparison = earlier.map(|earlier| report.compare(&earlier));
    let text = report.markdown() + &comparison.as_ref().map(Comparison::markdown).unwrap_or_default();
    let results = Results { report, comparison };
    output.result(&results, || text.clone())?;
    if let Some(path) = markdown {
        write(&path, &text)?;
    }
    if let Some(path) = plot {
        write(&path, &results.report.svg())?;
    }
    if let Some(path) = trace {
        write(&path, &results.report.trace())?;
    }
    Ok(if results.report.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Runs this same command line in an emulated host.
fn run_emulated(options: &Options) -> Result<Report> {
    ensure!(
        options.dir.is_none() && options.slow_dir.is_none(),
        "no guest runs natively here, and an emulated host has its own disks; leave out --dir and --slow-dir"
    );
    notice("no guest runs natively here, so the benchmarks run in an emulated host");
    let exchange = tempfile::tempdir().context("cannot make a directory for the report")?;
    remove_on_signal(exchange.path().to_owned())?;
    write(&exchange.path().join(EXTENTS_FILE), &serde_json::to_string(&ramet_bench::image_extents()?)?)?;
    ramet_images::parts::map_images();
    let command = Command {
        program: env::current_exe()?.into(),
        args: env::args_os().skip(1).chain(["--exchange".into(), exchange.path().into()]).collect(),
        writable: vec![exchange.path().to_owned()],
        throttled_disk: Some(ramet_bench::THROTTLE),
    };
    let status = command.run_emulated()?;
    ensure!(status == 0, "the benchmarks ended with status {status}");
    let mut report = read(&exchange.path().join(REPORT_FILE))?;
    ramet_bench::add_real_cpu(&mut report, options);
    Ok(Report { emulated_on: Some(ramet_bench::cpu_model()), ..report })
}

/// All else is in the emulated host, which ends with this process.
fn remove_on_signal(directory: PathBuf) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    thread::Builder::new().spawn(move || {
        if let Some(signal) = signals.forever().next() {
            let _ = fs::remove_dir_all(directory);
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}

/// Finds a mistyped path before the run, not after it.
fn check_place(path: &Path) -> Result<()> {
    let is_usable = !path.is_dir() && std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
    ensure!(is_usable, "cannot write {}: name a file in a directory that exists", path.display());
    Ok(())
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
