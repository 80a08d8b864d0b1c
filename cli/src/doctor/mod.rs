//! `ramet doctor`: what this host can do, and how to fix what it cannot. It starts no daemon.

mod checks;
mod confinement;
mod images;
mod records;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::output::{Output, table};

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
struct Report {
    /// Whether VMs can run.
    ok: bool,
    /// Whether they would run in an emulated host.
    emulated: bool,
    checks: Vec<Check>,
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
        Self { ok: checks.iter().all(|check| check.status != Status::Error), emulated, checks }
    }

    fn text(&self) -> String {
        let rows = self.checks.iter().flat_map(|check| {
            let status = format!("{:?}", check.status).to_lowercase();
            let fix = check.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
            [[status, check.name.to_owned(), check.detail.clone()]].into_iter().chain(fix)
        });
        let verdict = match (self.ok, self.emulated) {
            (false, _) => "No VM can run until the errors are fixed.",
            (true, false) => "VMs run natively.",
            (true, true) => "VMs run in an emulated host, which is many times slower than hardware.",
        };
        format!("{}\n{verdict}\n", table(rows))
    }
}

pub fn run(output: Output) -> Result<ExitCode> {
    let report = checks::examine();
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
