//! Runs the job's process, relays its output, and reaps every orphan.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use crate::command::{shell_status, spawn_failure_status};
use crate::error::{Context, Result};
use crate::job::{Job, Kind};
use crate::link::{Frame, Link, MAX_PAYLOAD_BYTES};

/// A daemon that dies this often in a row, each time within [`SHORT_LIFE`], will not get better. It is
/// still tried again for as long as any VM runs.
const MAX_SHORT_LIVES: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Runner(Mutex<State>);

#[derive(Default)]
struct State {
    process: Option<Pid>,
    stopping: bool,
}

impl Runner {
    /// Returns the job's exit status, once no other process is left and all output has been sent.
    pub fn run(&self, job: &Job, link: &Link) -> Result<u8> {
        let (stdout, job_stdout) = io::pipe().cannot("make a pipe")?;
        let (stderr, job_stderr) = io::pipe().cannot("make a pipe")?;
        // Room for the log of a shutdown that no supervisor is left to read.
        let _ = rustix::pipe::fcntl_setpipe_size(&stderr, 1 << 20);
        thread::scope(|scope| {
            scope.spawn(|| relay(stdout, link, Frame::Stdout));
            scope.spawn(|| relay(stderr, link, Frame::Stderr));
            let status = self.keep_running(job, job_stdout, job_stderr);
            self.state().stopping = true;
            end_all_processes();
            status
        })
    }

    pub fn stop(&self) {
        let mut state = self.state();
        if let (false, Some(process)) = (state.stopping, state.process) {
            let _ = kill_process(process, Signal::TERM);
        }
        state.stopping = true;
    }

    pub fn is_running(&self) -> bool {
        self.state().process.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.state().stopping
    }

    fn keep_running(&self, job: &Job, stdout: PipeWriter, mut stderr: PipeWriter) -> Result<u8> {
        std::env::set_current_dir(&job.workdir).cannot(format_args!("enter {}", job.workdir.display()))?;
        let mut command = Command::new(&job.program);
        command.args(&job.args).env_clear().envs(job.env.iter().cloned()).process_group(0);
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr.try_clone().cannot("share a pipe")?);
        let mut short_lives = 0;
        for life in 0.. {
            let start = Instant::now();
            let status = match self.run_once(&mut command) {
                Ok(Some(status)) => status,
                Ok(None) => break,
                Err(error) => {
                    let _ = writeln!(stderr, "ramet: cannot run {}: {error}", job.program.display());
                    return Ok(spawn_failure_status(&error));
                }
            };
            let short = start.elapsed() < SHORT_LIFE;
            short_lives = if short { short_lives + 1 } else { 0 };
            // A daemon that exits at its first start has printed the reason, and a restart would only repeat
            // it.
            let refused_to_start = life == 0 && status.code().is_some();
            let is_hopeless = short_lives >= MAX_SHORT_LIVES && !has_children();
            let gives_up = refused_to_start || is_hopeless || self.is_stopping();
            if job.kind == Kind::Command || status.success() || gives_up {
                return Ok(shell_status(status));
            }
            let _ = writeln!(stderr, "ramet: the daemon died ({status}); starting it again");
            if short_lives >= MAX_SHORT_LIVES {
                thread::sleep(Duration::from_secs(1));
            }
        }
        Ok(0)
    }

    /// `None` if the order to stop came first.
    fn run_once(&self, command: &mut Command) -> io::Result<Option<ExitStatus>> {
        let process = {
            let mut state = self.state();
            if state.stopping {
                return Ok(None);
            }
            *state.process.insert(Pid::from_child(&command.spawn()?))
        };
        loop {
            if let Some((ended, status)) = retry_on_intr(|| wait(WaitOptions::empty()))?
                && ended == process
            {
                self.state().process = None;
                return Ok(Some(ExitStatus::from_raw(status.as_raw())));
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Once the daemon is gone, its VMs' processes are this one's.
fn has_children() -> bool {
    !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD))
}

fn relay(mut pipe: PipeReader, link: &Link, frame: fn(Vec<u8>) -> Frame) {
    let mut buffer = [0; MAX_PAYLOAD_BYTES];
    while let Ok(count @ 1..) = pipe.read(&mut buffer) {
        let _ = link.send(&frame(buffer[..count].to_vec()));
    }
}

/// Only ever called in the emulated host, by its process 1, which the signal spares.
#[allow(unsafe_code)]
fn end_all_processes() {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-1, libc::SIGKILL) };
    while !matches!(wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
}
