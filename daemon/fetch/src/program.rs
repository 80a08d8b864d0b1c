//! Runs the host's programs: one at a time, with a time limit, and never for longer than we run.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process_group};

const MAX_OUTPUT_BYTES: u64 = 4 << 20;
const MAX_LINE_BYTES: u64 = 4096;
const KEPT_LINES: usize = 50;
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);

/// The process groups that run now.
static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

fn with_running<T>(work: impl FnOnce(&mut Vec<Pid>) -> T) -> T {
    work(&mut RUNNING.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Ends this process, and the programs that it started.
pub fn give_up() -> ! {
    with_running(|groups| {
        for group in groups {
            let _ = kill_process_group(*group, Signal::TERM);
        }
        std::process::exit(1)
    })
}

/// Gives `input`, which must fit a pipe, and returns the standard output.
pub fn output(command: &mut Command, input: &[u8], limit: Duration) -> Result<String> {
    run(command, input, limit, |_| (), read_text)
}

pub fn read_text(output: &mut dyn Read) -> Result<String> {
    let mut bytes = Vec::new();
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives each line of the standard error to `on_line`, and the standard output to `consume`.
pub fn run<T>(
    command: &mut Command,
    input: &[u8],
    limit: Duration,
    mut on_line: impl FnMut(&str) + Send,
    consume: impl FnOnce(&mut dyn Read) -> Result<T>,
) -> Result<T> {
    let name = command.get_program().to_string_lossy().into_owned();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let spawned = with_running(|groups| command.spawn().inspect(|child| groups.push(Pid::from_child(child))));
    let mut child = spawned.map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("{name} is not installed on the host"),
        _ => anyhow!("cannot run {name}: {error}"),
    })?;
    let group = Pid::from_child(&child);
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    let (mut stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;

    let (finished, wait) = mpsc::channel::<()>();
    let (result, has_ended, status, lines, is_late) = thread::scope(|scope| {
        let watchdog = scope.spawn(move || {
            let expired = [(limit, Signal::TERM), (GRACE, Signal::KILL)]
                .into_iter()
                .take_while(|(time, _)| wait.recv_timeout(*time) == Err(RecvTimeoutError::Timeout));
            expired.map(|(_, signal)| kill_process_group(group, signal)).fold(false, |_, _| true)
        });
        let reader = scope.spawn(move || last_lines(stderr, &mut on_line));
        let result = consume(&mut stdout);
        let has_ended = matches!(stdout.read(&mut [0]), Ok(0));
        drop(stdout);
        let lines = reader.join().unwrap_or_default();
        let status = child.wait();
        drop(finished);
        (result, has_ended, status, lines, watchdog.join().unwrap_or(false))
    });
    with_running(|groups| groups.retain(|other| *other != group));
    let status = status?;
    if is_late {
        bail!("{name} took over {} s", limit.as_secs());
    }
    // A program whose output we stopped reading fails for that reason.
    if status.success() || (result.is_err() && !has_ended) {
        return result;
    }
    bail!(cause(&lines).unwrap_or_else(|| format!("{name} ended with {status}")))
}

fn last_lines(stream: impl Read, on_line: &mut impl FnMut(&str)) -> Vec<String> {
    let mut stream = BufReader::new(stream);
    let mut lines = VecDeque::new();
    loop {
        let mut bytes = Vec::new();
        if let Ok(0) | Err(_) = (&mut stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes) {
            return lines.into();
        }
        let line = String::from_utf8_lossy(&bytes).trim().to_owned();
        if !line.is_empty() {
            on_line(&line);
            lines.push_back(line);
            lines.drain(..lines.len().saturating_sub(KEPT_LINES));
        }
    }
}

/// The first line that git or apt marks as an error, with the one before it, which often says why.
fn cause(lines: &[String]) -> Option<String> {
    let is_error = |line: &String| ["fatal: ", "error: ", "E: "].iter().any(|mark| line.starts_with(mark));
    let at = lines.iter().position(is_error).or(lines.len().checked_sub(1))?;
    Some(lines[at.saturating_sub(1)..=at].join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> Result<String> {
        output(Command::new("sh").args(["-c", script]), b"in", limit)
    }

    #[test]
    fn a_late_program_is_ended_with_its_children() {
        let error = shell("sleep 600 & wait", Duration::from_millis(50)).unwrap_err();
        assert!(error.to_string().starts_with("sh took over"), "{error}");
    }

    #[test]
    fn a_failure_gives_the_line_that_says_why() {
        assert_eq!(shell("cat", Duration::from_secs(600)).unwrap(), "in");
        let error = shell("printf 'a\nb\nE: c\nd\n' >&2; exit 1", Duration::from_secs(600)).unwrap_err();
        assert_eq!(error.to_string(), "b; E: c");
    }
}
