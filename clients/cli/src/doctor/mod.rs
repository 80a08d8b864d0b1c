//! `ramet doctor`: what this host can do, and how to fix what it cannot. It does not start
//! the user's daemon.

mod checks;
mod confinement;
mod images;
mod records;
mod self_test;
mod speed;

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use ramet_control::home::Home;
use ramet_protocol::environment::is_emulated;
use serde::Serialize;

use crate::output::{Output, table};

#[derive(Args)]
pub struct Options {
    /// Also fork, suspend and roll back real guests that check themselves, and print a report for a bug
    #[arg(long)]
    self_test: bool,
    /// How many rounds the self-test runs [default: as many as start within 45 s]
    #[arg(long, value_name = "N", requires = "self_test", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Status {
    Ok,
    /// VMs run, but slower, fewer, less confined or from fewer images than they could.
    Warning,
    /// No VM runs until this is fixed.
    Error,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    /// Whether VMs can run, and passed the self-test if there was one.
    ok: bool,
    /// Whether they would run in an emulated host.
    emulated: bool,
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    self_test: Option<self_test::Report>,
}

impl Check {
    fn passed(name: &'static str, detail: impl ToString) -> Self {
        Self { name, status: Status::Ok, detail: detail.to_string(), fix: None }
    }

    fn failed(name: &'static str, status: Status, detail: impl ToString, fix: impl ToString) -> Self {
        Self { name, status, detail: detail.to_string(), fix: Some(fix.to_string()) }
    }
}

impl Report {
    fn new(emulated: bool, checks: Vec<Check>) -> Self {
        Self {
            ok: checks.iter().all(|check| check.status != Status::Error),
            emulated,
            checks,
            self_test: None,
        }
    }

    fn text(&self) -> String {
        let rows = self.checks.iter().flat_map(|check| {
            let status = format!("{:?}", check.status).to_lowercase();
            let fix = check.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
            [[status, check.name.to_owned(), check.detail.clone()]].into_iter().chain(fix)
        });
        if let Some(self_test) = &self.self_test {
            return format!("{}\n{}", table(rows), self_test.text());
        }
        let verdict = match (self.ok, self.emulated) {
            (false, _) => "No VM can run until the errors are fixed.",
            (true, false) => "VMs run natively.",
            (true, true) => "VMs run in an emulated host, which is many times slower than hardware.",
        };
        format!("{}\n{verdict}\n", table(rows))
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_fails_the_report_and_a_warning_does_not() {
        let report = |status| Report::new(false, vec![Check::failed("kvm", status, "closed", "open it")]);
        assert!(report(Status::Warning).ok);
        assert_eq!(
            report(Status::Error).text(),
            "error  kvm  closed\n            fix: open it\n\nNo VM can run until the errors are fixed.\n"
        );
    }
}
