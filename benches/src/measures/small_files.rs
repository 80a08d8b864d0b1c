//! `vm cp` of many small files, against `tar` and `sync` in the guest.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::steps;
use crate::lab::Lab;
use crate::products::vm::Vm;
use crate::race::{Contestant, race_trials, trial};
use crate::report::{Row, Target, Unit};
use crate::stats::Random;
use crate::{files, process};

const TARGET: Target = Target::RatioAtMost(1.5);
const FILES: usize = 20_000;
const FILES_IN_A_DIRECTORY: usize = 100;
const MAX_FILE_BYTES: usize = 4096;
const BASELINE: &str = "tar and sync";

pub fn run(lab: &Lab) -> Vec<Row> {
    rows(lab)
        .unwrap_or_else(|error| vec![Row::failed("20,000 small files", Unit::Milliseconds, &error, TARGET)])
}

fn rows(lab: &Lab) -> Result<Vec<Row>> {
    let vm = steps::daemon_guest(lab, "0")?;
    let dir = files::scratch_in(lab.scratch())?;
    let tree = dir.path().join("tree");
    make_tree(&tree)?;
    vm.connect()?.copy_in(&tree, "/tmp/tree")?;
    vm.shell("tar -cf /tmp/tree.tar -C /tmp/tree . && sync")?;

    // The last copy goes after the rest, in which the guest would give the freed memory back to the host.
    let time = |name: &str, last_copy: &str, transfer: &dyn Fn() -> Result<()>| {
        steps::rest(lab)?;
        vm.shell(&format!("rm -rf {last_copy} && sync"))?;
        anyhow::Ok(steps::observe(lab, &vm, name, transfer)?.0)
    };
    let in_guest = |name, last_copy, script| time(name, last_copy, &|| vm.shell(script).map(drop));
    let cp_in = || {
        let took = time("cp in", "/tmp/tree", &|| vm.connect()?.copy_in(&tree, "/tmp/tree"))?;
        check_count(vm.shell("find /tmp/tree -type f | wc -l")?.parse()?)?;
        Ok(took)
    };
    let unpack =
        || in_guest("tar -x", "/tmp/tree", "mkdir /tmp/tree && tar -xf /tmp/tree.tar -C /tmp/tree && sync");
    let cp_out = || {
        // Each copy stays until the end: ext4 is slow to make files where many were just removed.
        let copy = tempfile::tempdir_in(dir.path())?.keep().join("copy");
        let from = format!("{}:/tmp/tree", vm.id()?);
        let cp = || process::output(vm.daemon().cli().args(["vm", "cp", &from]).arg(&copy)).map(drop);
        let took = time("cp out", "", &cp)?;
        check_count(files::files_under(&copy)?.len())?;
        Ok(took)
    };
    let pack = || in_guest("tar -c", "/tmp/tree.tar", "tar -cf /tmp/tree.tar -C /tmp/tree . && sync");

    let ways = [("into", trial(cp_in), trial(unpack)), ("out of", trial(cp_out), trial(pack))];
    let rows = ways.map(|(way, cp, tar)| {
        let times = race_trials(
            lab.runs,
            &mut [Contestant::new("Ramet", Ok(cp)), Contestant::new(BASELINE, Ok(tar))],
        );
        Row::times(format!("`vm cp` of 20,000 small files {way} the guest"), &times, 1, TARGET)
    });
    Ok(rows.into())
}

fn check_count(count: usize) -> Result<()> {
    ensure!(count == FILES, "{count} of {FILES} files arrived");
    Ok(())
}

fn make_tree(root: &Path) -> Result<()> {
    let mut random = Random::new(1);
    let text = [b'x'; MAX_FILE_BYTES];
    for directory in 0..FILES / FILES_IN_A_DIRECTORY {
        let directory = root.join(directory.to_string());
        fs::create_dir_all(&directory)?;
        for file in 0..FILES_IN_A_DIRECTORY {
            fs::write(directory.join(format!("{file}.txt")), &text[..=random.below(MAX_FILE_BYTES)])?;
        }
    }
    Ok(())
}
