//! What a checkpoint every 30 seconds adds to the CPU time of a compile.
//!
//! Two guests do the same compile at the same time, so that a drift in the host's speed meets both.
//! The daemon's CPU time is charged to the one that has the checkpoints.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde_json::json;

use super::compile::{compile, has_compiler, install};
use super::steps::{self, millis};
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::vm::Vm;
use crate::race::{Contestant, race};
use crate::report::{Row, Target, Unit};
use crate::usage::ProcessUsage;

/// A run is this much work, with one checkpoint in the middle.
const INTERVAL: Duration = Duration::from_secs(30);
/// On any host, since each run takes as long.
const DEFAULT_RUNS: usize = 5;

struct Pair<'a> {
    checkpointed: DaemonVm<'a>,
    plain: DaemonVm<'a>,
    /// How many files take an interval to compile.
    files: u64,
}

pub fn run(lab: &Lab) -> Vec<Row> {
    if !has_compiler(lab) {
        return Vec::new();
    }
    let mut pair = [Contestant::new("Ramet", Pair::new(lab))];
    let [mut cpu, plain, lengths] = race(lab.runs_or(DEFAULT_RUNS), &mut pair, |pair| pair.run(lab));
    cpu.push(plain[0].named("never checkpointed"));
    vec![
        Row::times("CPU time of a compile with a checkpoint every 30 s", &cpu, 1, Target::RatioAtMost(1.03)),
        Row::alone("one checkpoint, until it is safe on disk", Unit::Milliseconds, &lengths, Target::None)
            .aside(),
    ]
}

impl<'a> Pair<'a> {
    fn new(lab: &'a Lab) -> Result<Self> {
        let guests = steps::at_once(0..2, |_| {
            let vm = steps::daemon_guest(lab, "0")?;
            install(lab, &vm).map(|()| vm)
        })?;
        let [checkpointed, plain]: [DaemonVm; 2] =
            guests.try_into().map_err(|_| anyhow!("a guest is missing"))?;
        // The first checkpoint writes all that the guest has, and the later ones what changed.
        checkpointed.post("checkpoint", json!({}))?;
        compile(lab, &checkpointed, 1)?;
        let files = (millis(INTERVAL) / compile(lab, &plain, 1)?).round().max(1.0) as u64;
        Ok(Self { checkpointed, plain, files })
    }

    /// The CPU time of each guest's processes, and how long the checkpoint took.
    fn run(&mut self, lab: &Lab) -> Result<[f64; 3]> {
        let charged = [self.checkpointed.pids()?, vec![self.checkpointed.daemon().pid()]].concat();
        let plain = self.plain.pids()?;
        let cpu = || anyhow::Ok([ProcessUsage::of(&charged)?.cpu, ProcessUsage::of(&plain)?.cpu]);
        steps::rest(lab)?;
        let before = cpu()?;
        let checkpoint = || {
            thread::sleep(INTERVAL / 2);
            let start = Instant::now();
            self.checkpointed.post("checkpoint", json!({})).map(|_| millis(start.elapsed()))
        };
        let jobs: [&(dyn Fn() -> Result<f64> + Sync); 3] =
            [&checkpoint, &|| compile(lab, &self.checkpointed, self.files), &|| {
                compile(lab, &self.plain, self.files)
            }];
        let length = steps::at_once(jobs, |job| job())?[0];
        self.checkpointed.settle()?;
        let after = cpu()?;
        Ok([millis(after[0] - before[0]), millis(after[1] - before[1]), length])
    }
}
