//! Starting the local daemon when a command finds none.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ramet_base::home::{Home, open_log};
use ramet_base::logging::as_notice;
use ramet_base::process::detach;
use ramet_protocol::parts::{GUEST_DIR_VARIABLE, PAGE_DIR_VARIABLE};
use ramet_protocol::unix;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long a daemon may take to start or to end. An emulated host on a busy machine takes minutes.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(600);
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
        // If the daemon has ended, its last line is the cause, which is reported below and is no notice.
        let lines = notices.read();
        if daemon.try_wait()?.is_some() {
            notices.held = lines;
            break;
        }
        pass_on(&lines);
    }
    let is_ready = BufReader::new(stdout).read_line(&mut String::new())? > 0;
    if is_ready || daemon.wait()?.success() {
        pass_on(&notices.read());
        return Ok(is_ready);
    }
    let mut lines = notices.read();
    let cause = match lines.pop() {
        Some(line) => line.trim_start_matches("ramet: ").trim_end().to_owned(),
        None => daemon.wait()?.to_string(),
    };
    pass_on(&lines);
    Err(anyhow!("cannot start the daemon: {cause}"))
}

/// What is added to the daemon's log from now on.
struct Notices {
    log: BufReader<File>,
    held: Vec<String>,
    partial: Vec<u8>,
}

impl Notices {
    fn follow(home: &Home) -> io::Result<Self> {
        let mut log = File::open(home.daemon_log())?;
        log.seek(SeekFrom::End(0))?;
        Ok(Self { log: BufReader::new(log), held: Vec::new(), partial: Vec::new() })
    }

    /// The whole lines that have not been taken yet.
    fn read(&mut self) -> Vec<String> {
        let mut lines = std::mem::take(&mut self.held);
        while self.log.read_until(b'\n', &mut self.partial).is_ok() && self.partial.ends_with(b"\n") {
            lines.extend(as_notice(&String::from_utf8_lossy(&self.partial)));
            self.partial.clear();
        }
        lines
    }
}

fn pass_on(lines: &[String]) {
    // A closed standard error is no reason to fail the command.
    let _ = io::stderr().write_all(lines.concat().as_bytes());
}
