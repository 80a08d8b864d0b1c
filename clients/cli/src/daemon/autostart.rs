//! Starting the local daemon when a command finds none.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ramet_base::home::{Home, open_log};
use ramet_base::logging::as_notice;
use ramet_base::process::detach;
use ramet_protocol::parts::{GUEST_DIR_VARIABLE, PAGE_DIR_VARIABLE};
use ramet_protocol::unix;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long a daemon may take to start or to end. An emulated host on a busy machine takes minutes.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(600);
/// Begins the line in which a daemon that was started on demand logs why it ends.
pub const HAS_FAILED: &str = "the daemon has failed";
const LOCK_POLL: Duration = Duration::from_millis(10);
const LOG_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Connects to the local daemon. If none runs, first starts one with `flags`.
pub fn connect(home: &Home, flags: &[&str]) -> Result<UnixStream> {
    let deadline = Instant::now() + DAEMON_TIMEOUT;
    let mut started = false;
    loop {
        if ramet_emulator::is_losing_power(home.path())
            && home.holder()?.is_some()
            && Instant::now() < deadline
        {
            sleep(LOCK_POLL);
            continue;
        }
        match unix::connect(&home.socket()) {
            Ok(stream) => return Ok(stream),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            Err(error) => bail!("cannot reach the daemon at {}: {error}", home.socket().display()),
        }
        let log = home.daemon_log();
        ensure!(!started && Instant::now() < deadline, "the daemon does not listen; see {}", log.display());
        if home.holder()?.is_some() || super::supervisor::is_present(home) {
            // That daemon is about to listen, or about to end.
            sleep(LOCK_POLL);
        } else {
            started = start(home, flags, deadline)?;
        }
    }
}

/// Returns false if another command's daemon took the directory first.
///
/// The daemon writes its notices to its log, and this passes them on from there, so it holds none
/// of this command's descriptors and does not care whether this command lives.
fn start(home: &Home, flags: &[&str], deadline: Instant) -> Result<bool> {
    home.create()?;
    let log = open_log(&home.daemon_log())?;
    let mut notices = Notices::follow(home).context("cannot read the daemon's log")?;
    let mut command = Command::new(env::current_exe().context("cannot find this program's file")?);
    command.args(["serve", "--on-demand"]).args(flags).env("RAMET_HOME", home.path());
    for variable in [GUEST_DIR_VARIABLE, PAGE_DIR_VARIABLE] {
        if let Some(directory) = env::var_os(variable).filter(|directory| !directory.is_empty()) {
            command.env(variable, std::path::absolute(directory)?);
        }
    }
    let mut daemon =
        detach(&mut command).stdout(Stdio::piped()).stderr(log).spawn().context("cannot start the daemon")?;
    let stdout = daemon.stdout.take().context("cannot hear from the daemon")?;

    while poll(&mut [PollFd::new(&stdout, PollFlags::IN)], Some(&LOG_POLL)).unwrap_or(0) == 0 {
        ensure!(
            Instant::now() < deadline,
            "the daemon is still starting; see {}",
            home.daemon_log().display()
        );
        pass_on(&notices.read());
    }
    let is_ready = BufReader::new(stdout).read_line(&mut String::new())? > 0;
    let status = if is_ready { None } else { Some(daemon.wait()?) };
    pass_on(&notices.read());
    match status {
        Some(status) if !status.success() => {
            bail!("cannot start the daemon: {}", notices.cause.unwrap_or_else(|| status.to_string()))
        }
        _ => Ok(is_ready),
    }
}

/// What is added to the daemon's log from now on.
struct Notices {
    log: BufReader<File>,
    partial: Vec<u8>,
    /// Why the daemon has failed. It logs that before it ends: seconds before, in an emulated host.
    cause: Option<String>,
}

impl Notices {
    fn follow(home: &Home) -> io::Result<Self> {
        let mut log = File::open(home.daemon_log())?;
        log.seek(SeekFrom::End(0))?;
        Ok(Self { log: BufReader::new(log), partial: Vec::new(), cause: None })
    }

    /// The whole lines that have not been taken yet, but for those that give the cause of a failure.
    fn read(&mut self) -> String {
        let mut lines = String::new();
        while self.log.read_until(b'\n', &mut self.partial).is_ok() && self.partial.ends_with(b"\n") {
            let line = as_notice(&String::from_utf8_lossy(&self.partial)).unwrap_or_default();
            self.partial.clear();
            match line.strip_prefix(&format!("ramet: {HAS_FAILED}: ")) {
                Some(cause) => _ = self.cause.get_or_insert_with(|| cause.trim_end().to_owned()),
                None => lines.push_str(&line),
            }
        }
        lines
    }
}

fn pass_on(lines: &str) {
    // A closed standard error is no reason to fail the command.
    let _ = io::stderr().write_all(lines.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_of_a_failure_is_no_notice_although_the_daemon_has_not_ended_yet() {
        let text = format!("ramet: {HAS_FAILED}: no room");
        let json = format!(r#"{{"level":"error","message":"{HAS_FAILED}: no room"}}"#);
        for failure in [text, json] {
            let root = tempfile::tempdir().unwrap();
            let home = Home::at(root.path()).unwrap();
            let mut log = open_log(&home.daemon_log()).unwrap();
            writeln!(log, "ramet: {HAS_FAILED}: an earlier daemon's fault").unwrap();
            let mut notices = Notices::follow(&home).unwrap();
            writeln!(log, "ramet: before\n{failure}").unwrap();
            assert_eq!(notices.read(), "ramet: before\n");
            writeln!(log, "ramet: after").unwrap();
            assert_eq!(notices.read(), "ramet: after\n");
            assert_eq!(notices.cause.as_deref(), Some("no room"));
        }
    }
}
