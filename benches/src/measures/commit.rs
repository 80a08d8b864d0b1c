//! How many flushes in a row a create or a fork waits for.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::steps;
use crate::flushes::FlushCounter;
use crate::host;
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::vm::Vm;
use crate::race::{Contestant, race};
use crate::report::{Row, Target, Unit};

const TARGET: Target = Target::AtMost(2.0);
/// The count hardly varies, and each flush is held.
const DEFAULT_RUNS: usize = 3;

pub fn run(lab: &Lab) -> Vec<Row> {
    rows(lab).unwrap_or_else(|error| vec![Row::failed("flushes in a row", Unit::Count, &error, TARGET)])
}

fn rows(lab: &Lab) -> Result<Vec<Row>> {
    // Long beside the work between two flushes, so that those which do not wait for each other overlap.
    let hold = Duration::from_millis(if host::is_emulated() { 400 } else { 100 });
    let (counter, daemon) = FlushCounter::watch(hold, || lab.start_daemon())?;
    let mut parent = DaemonVm::new(&daemon, json!({}));
    steps::bring_up(lab, &mut parent, "1M")?;
    let from_snapshot = parent.snapshot()?;

    let create = |request: &Value| {
        let mut vm = DaemonVm::new(&daemon, request.clone());
        steps::rest(lab)?;
        anyhow::Ok(counter.in_a_row(|| vm.boot())?.0 as f64)
    };
    let counts = race(lab.runs_or(DEFAULT_RUNS), &mut [Contestant::new("Ramet", Ok(parent))], |parent| {
        parent.shell("ramet-guest load dirty 1M && echo changed >/tmp/note && sync")?;
        steps::prepare_fork(lab, parent)?;
        let fork = counter.in_a_row(|| parent.fork())?.0 as f64;
        Ok([create(&json!({}))?, create(&from_snapshot)?, fork])
    });
    let verbs = ["a create", "a create from a snapshot", "a fork"];
    let row = |(verb, counts): (&str, Vec<_>)| {
        Row::alone(format!("flushes in a row before {verb} replies"), Unit::Count, &counts, TARGET)
    };
    Ok(verbs.into_iter().zip(counts).map(row).collect())
}
