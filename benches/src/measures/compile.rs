//! What a checkpoint every 30 seconds costs a compile in the guest.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ramet_protocol::api::{EventKind, History, VmId};
use serde_json::{Value, json};

use super::LEVEL;
use super::steps::millis;
use crate::files;
use crate::lab::Lab;
use crate::products::daemon::Daemon;
use crate::race::{Entrant, race};
use crate::report::{Row, Series, Target, Unit};

const MEASURE: &str = "compile with a checkpoint every 30 s";
const INTERVAL_SECONDS: u64 = 30;
/// A run begins with a checkpoint, so it has no fewer than its share.
const RUN: Duration = Duration::from_secs(2 * INTERVAL_SECONDS);
/// On any host, since each takes two minutes.
const DEFAULT_RUNS: usize = 5;
const SOURCES: usize = 8;
const FUNCTIONS: usize = 25;

pub fn run(lab: &Lab) -> Vec<Row> {
    if Command::new("gcc").arg("--version").output().is_err() {
        lab.note("The compile is left out: gcc is not on PATH.");
        return Vec::new();
    }
    match times(lab) {
        Ok([times, counts, lengths]) => vec![
            Row::times(MEASURE, &times, 1, LEVEL),
            Row::alone("checkpoints in each such compile", Unit::Count, &counts, Target::None),
            Row::alone("one of them, until it is safe on disk", Unit::Milliseconds, &lengths, Target::None),
        ],
        Err(error) => vec![Row::failed(MEASURE, Unit::Milliseconds, &error, LEVEL)],
    }
}

fn times(lab: &Lab) -> Result<[Vec<Series>; 3]> {
    let (daemon, root) = (Daemon::start(lab)?, files::scratch_in(lab.scratch())?);
    stage(root.path())?;
    let guest = || -> Result<VmId> {
        let vm = daemon.create(&json!({"idleTimeoutSeconds": null}))?;
        daemon.copy_in(root.path(), &vm, "/build")?;
        compile(&daemon, &vm, 1).map(|_| vm)
    };
    let (durable, plain) = (guest()?, guest()?);
    let count = (RUN.as_secs_f64() / compile(&daemon, &plain, 3)?.as_secs_f64() * 3.0).ceil() as usize;
    // The first checkpoint writes all that the guest has, and the later ones what changed.
    daemon.apply(&durable, "checkpoint")?;
    compile(&daemon, &durable, 3)?;

    let trial = |(vm, every): &mut (&VmId, Value)| {
        let route = format!("/v1/vms/{vm}/history");
        let seen = daemon
            .get::<History>(&format!("{route}?order=newest&limit=1"))?
            .events
            .first()
            .map_or(0, |last| last.id);
        let rule = |every: &Value| {
            daemon.change(vm, &json!({"checkpoints": {"everySeconds": every, "recover": false}}))
        };
        let start = Instant::now();
        rule(every)?;
        compile(&daemon, vm, count)?;
        // This waits for a checkpoint that is under way.
        rule(&Value::Null)?;
        let took = millis(start.elapsed());
        daemon.settle(vm)?;
        let events = daemon.get::<History>(&format!("{route}?after={seen}"))?.events;
        ensure!(events.iter().all(|event| event.kind != EventKind::CheckpointFailed), "a checkpoint failed");
        let taken = events.iter().filter(|event| event.kind == EventKind::Checkpointed);
        let lengths: Vec<_> = taken.filter_map(|event| event.details.duration_ms).collect();
        lab.trace(format_args!("{count} files in {took:.0} ms, with checkpoints of {lengths:?} ms"));
        Ok([took, lengths.len() as f64, lengths.iter().sum::<u64>() as f64 / lengths.len().max(1) as f64])
    };
    let mut entrants = [
        Entrant::new("Ramet", Ok((&durable, INTERVAL_SECONDS.into()))),
        Entrant::new("never checkpointed", Ok((&plain, Value::Null))),
    ];
    Ok(race(lab.runs_or(DEFAULT_RUNS), &mut entrants, trial))
}

fn compile(daemon: &Daemon, vm: &VmId, count: usize) -> Result<Duration> {
    let script = format!(
        "for n in $(seq {count}); do chroot /build /usr/bin/gcc -nostdinc -O2 -g -c /$((n % {SOURCES})).c -o /$n.o || exit; done"
    );
    let start = Instant::now();
    daemon.exec(vm, &["sh", "-c", &script]).map(|_| start.elapsed())
}

/// The host's own compiler and assembler, with their libraries, and sources that need no headers.
fn stage(root: &Path) -> Result<()> {
    let programs =
        ["/usr/bin/gcc".to_owned(), "/usr/bin/as".to_owned(), output("gcc", "-print-prog-name=cc1")?];
    for program in &programs {
        let libraries = output("ldd", program)?;
        let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        for file in libraries.chain([program.as_str()]) {
            let copy = root.join(file.trim_start_matches('/'));
            fs::create_dir_all(copy.parent().unwrap_or(root))?;
            fs::copy(file, copy).with_context(|| format!("cannot copy {file}"))?;
        }
    }
    fs::create_dir(root.join("tmp"))?;
    (0..SOURCES).try_for_each(|index| Ok(fs::write(root.join(format!("{index}.c")), source(index))?))
}

fn output(program: &str, argument: &str) -> Result<String> {
    let output =
        Command::new(program).arg(argument).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} {argument} failed");
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn source(seed: usize) -> String {
    let mut text = "struct node { struct node *left, *right; long key, sums[8]; };\n".to_owned();
    for n in (0..FUNCTIONS).map(|n| seed * FUNCTIONS + n + 3) {
        let _ = writeln!(
            text,
            "long walk{n}(struct node *at, long key, long *out, int size) {{
                 long total = {n};
                 for (; at; at = key < at->key ? at->left : at->right)
                     for (int i = 0; i < size; i++)
                         switch ((at->key + i) % 4) {{
                         case 0: total += at->sums[i & 7] * {n}; break;
                         case 1: out[i] = total / {n} ^ key; break;
                         case 2: at->sums[total & 7] -= out[i] >> 3; break;
                         default: if (total > key) total = out[size - i - 1] % {n};
                         }}
                 return total;
             }}"
        );
    }
    text
}
