//! What `ramet doctor` has found, and how that is printed.

use serde::Serialize;

use super::self_test::SelfTestReport;
use crate::output::table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Status {
    Ok,
    /// VMs run, but slower, fewer, less confined or from fewer images than they could.
    Warning,
    /// No VM runs until this is fixed.
    Error,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Whether VMs can run, and passed the self-test if there was one.
    pub ok: bool,
    /// Whether they would run in an emulated host.
    pub emulated: bool,
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub self_test: Option<SelfTestReport>,
}

impl Check {
    pub fn passed(name: &'static str, detail: impl ToString) -> Self {
        Self { name, status: Status::Ok, detail: detail.to_string(), fix: None }
    }

    pub fn failed(name: &'static str, status: Status, detail: impl ToString, fix: impl ToString) -> Self {
        Self { name, status, detail: detail.to_string(), fix: Some(fix.to_string()) }
    }
}

impl Report {
    pub fn new(emulated: bool, checks: Vec<Check>) -> Self {
        Self {
            ok: checks.iter().all(|check| check.status != Status::Error),
            emulated,
            checks,
            self_test: None,
        }
    }

    pub fn text(&self) -> String {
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
