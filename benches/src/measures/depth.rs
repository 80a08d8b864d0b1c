//! A fork of a fork of a fork.

use std::fs;

use anyhow::{Context, Result};

use super::steps;
use crate::lab::Lab;
use crate::products::ramet::Ramet;
use crate::products::vm::Vm;
use crate::race::race;
use crate::report::{Row, Target, Unit};
use crate::timeline::Stopwatch;

/// Each generation changes pages that no other does, so no layer hides another.
const CHANGE: &str = "dirty 1M";
const IN_USE: &str = "128M";
/// An eighth of Linux's default `vm.max_map_count`, and a quarter of its default limit of open files.
const MAX_MAPPINGS: f64 = 8192.0;
const MAX_OPEN_FILES: f64 = 256.0;

pub fn run(lab: &Lab) -> Vec<Row> {
    let mut contestants =
        steps::set_up_at_once([("depth 100", 100), ("depth 1", 1)], |depth| descendant(lab, depth));
    let [mappings, open_files] = race(1, &mut contestants, |vm| {
        let status = vm.vmm_status()?;
        let mappings =
            *status.counters.get("memory.mappings").context("the VMM does not count its mappings")?;
        // The launcher holds every layer; the runner does not let its own be listed.
        Ok([mappings as f64, fs::read_dir(format!("/proc/{}/fd", status.pid))?.count() as f64])
    });
    let [forks] = race(lab.runs, &mut contestants, |vm| {
        vm.load(CHANGE)?;
        Ok([steps::fork(lab, vm)?.to_answer])
    });
    for contestant in &mut contestants {
        contestant.step(|vm| steps::prepare_resumes(lab, vm));
    }
    let [resumes] = race(lab.runs, &mut contestants, |vm| Ok([steps::resume_and_suspend(lab, vm)?]));
    vec![
        Row::times("fork at depth 100", &forks, 1, Target::RatioAtMost(1.5)),
        Row::times("resume at depth 100", &resumes, 1, Target::RatioAtMost(1.5)),
        Row::alone("mappings at depth 100", Unit::Count, &mappings, Target::Under(MAX_MAPPINGS)),
        Row::alone("open files at depth 100", Unit::Count, &open_files, Target::Under(MAX_OPEN_FILES)),
    ]
}

/// Each parent ends as soon as its child answers, and so has no time to tidy.
fn descendant(lab: &Lab, depth: usize) -> Result<Ramet<'_>> {
    let mut vm = steps::ramet_guest(lab, IN_USE)?;
    for generation in 1..=depth {
        vm.load(CHANGE)?;
        let watch = Stopwatch::start();
        let child = vm.fork_many(1)?.0.pop().context("the fork has no child")?;
        steps::first_answer(lab, &format!("fork to depth {generation}"), watch, &child)?;
        vm = child;
    }
    steps::settle(lab, &mut vm)?;
    Ok(vm)
}
