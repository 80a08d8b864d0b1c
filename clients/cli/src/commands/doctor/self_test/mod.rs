//! `ramet doctor --self-test`: takes real guests through every verb that saves or restores them, while
//! they verify their memory, disk, clocks and registers, and the VMM checks each seal.

mod facts;
mod lab;
mod round;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use ramet_base::home::Home;
use serde::Serialize;

use crate::output::{notice, table};
use lab::Lab;
use round::Round;

/// No further round starts after this, unless a number of them was asked for.
const USUAL_TIME: Duration = Duration::from_secs(45);
const VCPU_COUNTS: [u32; 2] = [1, 2];

/// It is meant for a public bug report, so it has nothing of the user's own VMs.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SelfTestReport {
    pub passed: bool,
    /// What the host is, and what its guests were shown.
    facts: BTreeMap<&'static str, String>,
    /// Each takes one guest with 1 vCPU and one with 2 through all steps.
    rounds: u32,
    steps: Vec<Step>,
    /// What the guests' kernels complained of as they booted.
    boot_errors: BTreeSet<String>,
    failure: Option<String>,
    /// After a failure: the last lines of each log.
    logs: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    name: &'static str,
    count: u32,
    /// Of all runs together. With the seals checked, this is no benchmark.
    seconds: f64,
}

/// The VMs are in a directory of their own inside `home`, and so on the file system that the user's are.
pub fn run(home: &Home, emulated: bool, rounds: Option<u32>) -> Result<SelfTestReport> {
    notice("testing with real guests, which takes about a minute on hardware");
    let lab = Lab::start(home, emulated)?;
    let mut report = SelfTestReport { facts: facts::of_host(home.path()), ..SelfTestReport::default() };
    let outcome = run_rounds(&lab, rounds, &mut report);
    report.passed = outcome.is_ok();
    if let Err(error) = outcome {
        report.failure = Some(format!("{error:#}"));
        report.logs = lab.logs();
    }
    Ok(report)
}

fn run_rounds(lab: &Lab, rounds: Option<u32>, report: &mut SelfTestReport) -> Result<()> {
    lab.ramet(&["status"])?;
    let start = Instant::now();
    loop {
        for cpus in VCPU_COUNTS {
            Round { lab, report, cpus }.run()?;
        }
        report.rounds += 1;
        if rounds.map_or(start.elapsed() >= USUAL_TIME, |rounds| report.rounds >= rounds) {
            return Ok(());
        }
    }
}

impl SelfTestReport {
    fn note(&mut self, name: &'static str, took: Duration) {
        match self.steps.iter_mut().find(|step| step.name == name) {
            Some(step) => {
                step.count += 1;
                step.seconds += took.as_secs_f64();
            }
            None => self.steps.push(Step { name, count: 1, seconds: took.as_secs_f64() }),
        }
    }

    pub fn text(&self) -> String {
        let facts = self.facts.iter().map(|(name, value)| [name.to_string(), value.clone()]);
        let errors = self.boot_errors.iter().map(|line| ["error at boot".to_owned(), line.clone()]);
        let steps = self.steps.iter().map(|Step { name, count, seconds }| {
            [name.to_string(), format!("{count} passed, in {seconds:.1} s")]
        });
        let logs =
            self.logs.iter().flat_map(|(name, log)| log.lines().map(|line| [name.clone(), line.to_owned()]));
        let failure = self.failure.iter().map(|failure| ["failure".to_owned(), failure.clone()]);
        let verdict = if self.passed {
            "The self-test passed."
        } else {
            "The self-test failed. Please attach this report to a bug."
        };
        format!("{}\n{verdict}\n", table(facts.chain(errors).chain(steps).chain(logs).chain(failure)))
    }
}
