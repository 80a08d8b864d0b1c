//! Processes that end with the value that holds them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};

use crate::wait;

pub struct Process {
    pid: u32,
    handle: OwnedFd,
    /// Its standard error.
    log: Option<PathBuf>,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        Ok(Self::start(command, log)?.0)
    }

    /// For a program that prints a line once it listens.
    pub fn spawn_until_ready(command: &mut Command, log: &Path) -> Result<Self> {
        let (process, child) = Self::start(command.stdin(Stdio::null()).stdout(Stdio::piped()), log)?;
        let mut output = BufReader::new(child.stdout.context("the process has no output")?);
        if wait::at_most(wait::timeout(), move || output.read_line(&mut String::new()))?? == 0 {
            bail!("{} ended at once: {}", command.get_program().display(), process.last_words());
        }
        Ok(process)
    }

    fn start(command: &mut Command, log: &Path) -> Result<(Self, Child)> {
        wait::check_interrupt()?;
        // In a group of its own, Ctrl-C reaches only this process, which ends the others in order.
        let child = command.stderr(File::create(log)?).process_group(0).spawn();
        let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut process = Self::adopt(child.id())?;
        process.log = Some(log.to_owned());
        Ok((process, child))
    }

    pub fn adopt(pid: u32) -> Result<Self> {
        let id = Pid::from_raw(pid.try_into()?).context("0 is not a process")?;
        Ok(Self { pid, handle: pidfd_open(id, PidfdFlags::empty())?, log: None })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the process has ended.
        let _ = pidfd_send_signal(&self.handle, signal);
    }

    pub fn ends_within(&self, time: Duration) -> bool {
        poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], time.try_into().ok().as_ref()) == Ok(1)
    }

    pub fn is_alive(&self) -> bool {
        !self.ends_within(Duration::ZERO)
    }

    pub fn last_words(&self) -> String {
        let log = self.log.as_ref().and_then(|log| fs::read_to_string(log).ok()).unwrap_or_default();
        log.lines().last().unwrap_or("it gave no reason").to_owned()
    }
}

/// Runs a program that must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let ended = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(ended.status.success(), "{program} failed: {}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(ended.stdout)
}

impl Drop for Process {
    /// Waits, so that the freeing of its memory is not on the next run's clock.
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.ends_within(wait::timeout());
        // One that was adopted is another's to reap.
        let _ = waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_ends_when_it_is_dropped() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let (process, child) = Process::start(Command::new("sleep").arg("600"), log.path()).unwrap();
        assert!(process.is_alive());
        drop(process);
        assert!(!Path::new(&format!("/proc/{}", child.id())).exists());
    }

    #[test]
    fn a_program_that_fails_to_start_is_quoted() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let result =
            Process::spawn_until_ready(Command::new("sh").args(["-c", "echo no KVM >&2"]), log.path());
        assert_eq!(result.err().unwrap().to_string(), "sh ended at once: no KVM");
    }
}
