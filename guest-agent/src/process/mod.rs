//! Starts the process of a command, and ends it with all that it started.

mod apart;
mod cgroup;
mod leftovers;
mod login;
mod long_script;
mod stdio;
mod user;
mod vfork;

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use ramet_protocol::agent::{ENTRYPOINT_ID, Exec, Failure, FailureCode, GUEST_PROGRAM, Program};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};
use rustix::termios::tcgetpgrp;

use crate::{cannot, log};
pub use apart::run_apart;
pub use cgroup::end_commands;
use cgroup::{Cgroup, Cgroups, Events};
pub use leftovers::{Expectation, Leftovers};
use login::Login;
pub use stdio::{Streams, resize};
pub use user::{Accounts, Credentials, User};
use vfork::{Plan, Started, Step};

/// A stopped process acts on TERM only once it continues; an interactive shell ends only on HUP.
pub const ENDING_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::HUP, Signal::CONT];

/// A server takes its pid file for stale if it names the server itself, as it always does in a
/// container. An ordinary pid could be that of some command after a power cut, and keep it from starting.
const ENTRYPOINT_PID: libc::pid_t = 32_000;

/// The argument with which `ramet-guest` does nothing but lead a terminal's session.
pub const LEAD_SESSION: &str = "lead-session";

pub struct Process {
    pid: Pid,
    pidfd: OwnedFd,
    /// See [`Spawner::with_session_leader`].
    leader: Option<Pid>,
    cgroup: Option<Cgroup>,
    /// After a kill, the process counts as ended only once its cgroup is empty.
    dying: Option<Events>,
}

pub enum Spawned {
    Running(Process, Streams),
    /// The program is missing or cannot be run. As in a shell, that is the command's own failure.
    NotRun {
        exit_code: i32,
        message: String,
    },
}

/// The default uses no cgroups and needs no privilege.
#[derive(Default)]
pub struct Spawner {
    cgroups: Option<Cgroups>,
    /// This process's `oom_score_adj`.
    oom_score: Option<File>,
    leader_program: Option<String>,
}

impl Spawner {
    /// Also shields this process from the out-of-memory killer.
    pub fn in_guest() -> Self {
        let cgroups = Cgroups::create().map_err(cannot("use cgroups, so a timeout may miss processes"));
        let oom_score = File::options().write(true).open("/proc/self/oom_score_adj");
        let spawner = Self {
            cgroups: cgroups.map_err(log).ok(),
            oom_score: oom_score.map_err(log).ok(),
            leader_program: None,
        };
        spawner.set_shielded(true);
        spawner.with_session_leader(GUEST_PROGRAM)
    }

    /// When the leader of a terminal's session exits, the kernel sends SIGHUP to the foreground processes,
    /// which would kill a `tee` before it has passed on the command's last output. So a process of
    /// `program`, which is `ramet-guest`, leads the session until the command is retired.
    pub fn with_session_leader(self, program: &str) -> Self {
        Self { leader_program: Some(program.into()), ..self }
    }

    /// The owners of commands that still have a process.
    pub fn owners(&self) -> io::Result<BTreeSet<String>> {
        self.cgroups.as_ref().map_or_else(|| Ok(BTreeSet::new()), Cgroups::owners)
    }

    pub fn kill_owned(&self, owners: &[String]) -> io::Result<()> {
        match &self.cgroups {
            Some(cgroups) => cgroups.kill_owned(owners),
            None => Ok(()),
        }
    }

    fn set_shielded(&self, shielded: bool) {
        if let Some(mut score) = self.oom_score.as_ref() {
            let _ = score.write(if shielded { b"-1000" } else { b"0" });
        }
    }

    pub fn spawn(&mut self, exec: &Exec, vm_id: &str) -> Result<Spawned, Failure> {
        let user = User::find(exec.user.as_deref())?;
        let Login { argv, environment } = Login::new(exec, &user, vm_id)?;
        let program = argv.first().ok_or_else(|| bad_request("the command names no program"))?;
        let (streams, child_ends) = stdio::open(exec, &user).map_err(cannot("make the command's streams"))?;
        let leader =
            self.leader_program.as_deref().filter(|path| exec.tty.is_some() && Path::new(path).exists());
        let plan = Plan {
            leader: leader.map(|path| c_strings([path, LEAD_SESSION])).transpose()?,
            programs: c_strings(candidates(program, &environment["PATH"]))?,
            argv: c_strings(argv.iter().map(String::as_str))?,
            environment: c_strings(environment.iter().map(|(name, value)| format!("{name}={value}")))?,
            home: c_string(user.home.as_str())?,
            workdir: exec.workdir.as_deref().map(c_string).transpose()?,
            credentials: user.credentials.as_ref(),
            stdio: child_ends.each_ref().map(AsFd::as_fd),
            tty: exec.tty.is_some(),
        };

        let cgroup = match self.cgroups.as_mut().map(|cgroups| cgroups.take(exec.owner.as_deref())) {
            // A command with an owner needs a cgroup, or its processes could not be ended when the owner is
            // revoked.
            Some(Err(error)) if exec.owner.is_some() => return Err(error.into()),
            // A command without a cgroup is better than none: it may be the one that repairs the guest.
            taken => taken.and_then(|taken| taken.map_err(log).ok()),
        };
        // A child inherits the score. Changing ours twice is cheaper than a lookup of its own in /proc.
        self.set_shielded(false);
        let spawn = |pid| vfork::spawn(&plan, cgroup.as_ref().map(AsFd::as_fd), pid);
        let pid = (exec.id.as_deref() == Some(ENTRYPOINT_ID)).then_some(ENTRYPOINT_PID);
        let result = match spawn(pid) {
            Err((Step::Clone, _)) if pid.is_some() => spawn(None),
            result => result,
        };
        self.set_shielded(true);
        match result {
            Ok(Started { pid, pidfd, leader }) => {
                Ok(Spawned::Running(Process { pid, pidfd, leader, cgroup, dying: None }, streams))
            }
            Err((step, errno)) => {
                self.release(cgroup);
                explain(step, errno, program, exec)
            }
        }
    }

    /// Takes back what a process that has ended was given.
    pub fn retire(&mut self, process: Process) {
        if let Some(leader) = process.leader {
            vfork::kill_child(leader);
        }
        self.release(process.cgroup);
    }

    fn release(&mut self, cgroup: Option<Cgroup>) {
        if let Some((cgroups, cgroup)) = self.cgroups.as_mut().zip(cgroup) {
            cgroups.release(cgroup);
        }
    }
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    /// Signals its process group.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(kill_process_group(self.pid, signal)?)
    }

    /// Call it before closing the terminal. The kernel then sends SIGHUP to the session's leader and to the
    /// foreground processes, and a shell that runs a job is neither.
    pub fn hang_up(&self, terminal: impl AsFd) {
        if self.leader.is_some() && tcgetpgrp(terminal) != Ok(self.pid) {
            let _ = kill_process(self.pid, Signal::HUP).and(kill_process(self.pid, Signal::CONT));
        }
    }

    /// With a cgroup, this reaches the descendants that left the process group too.
    pub fn kill_tree(&mut self) {
        if let Some(cgroup) = &mut self.cgroup {
            self.dying = cgroup.kill().map_err(cannot("kill a command's cgroup")).map_err(log).ok();
        }
        let _ = self.signal(Signal::KILL);
    }

    /// For descendants that are stuck in the kernel and cannot die.
    pub fn stop_waiting_for_tree(&mut self) {
        self.dying = None;
    }

    fn dying(&self) -> Option<&Events> {
        self.dying.as_ref().filter(|events| events.is_populated())
    }

    /// What to poll for before trying [`Self::reap`].
    pub fn end(&self) -> (BorrowedFd<'_>, PollFlags) {
        self.dying().map_or((self.pidfd.as_fd(), PollFlags::IN), |events| (events.0.as_fd(), PollFlags::PRI))
    }

    /// The exit code, as a shell reports it, once the process has ended.
    pub fn reap(&self) -> Option<i32> {
        if self.dying().is_some() {
            return None;
        }
        let (_, status) = waitpid(Some(self.pid), WaitOptions::NOHANG).ok()??;
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    }
}

/// kill(2), for the real-time signals and the target -1, which the safe wrappers lack.
#[allow(unsafe_code)]
pub fn send_signal(target: libc::pid_t, signal: libc::c_int) -> io::Result<()> {
    // SAFETY: it takes no pointers.
    if unsafe { libc::kill(target, signal) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn explain(step: Step, errno: Errno, program: &str, exec: &Exec) -> Result<Spawned, Failure> {
    let error = io::Error::from(errno);
    match (step, errno) {
        (Step::Clone, Errno::AGAIN) => Err(Failure::new(
            FailureCode::Exhausted,
            "cannot start the command: the guest has run out of processes",
        )),
        (Step::Clone | Step::Prepare, _) => Err(cannot("start the command")(error).into()),
        (Step::Workdir, _) => {
            let workdir = exec.workdir.as_deref().unwrap_or_default();
            Err(bad_request(format!("cannot enter the directory {workdir:?}: {error}")))
        }
        (Step::Execute, Errno::NOENT) if matches!(exec.command, Program::Shell(_)) => Ok(Spawned::NotRun {
            exit_code: 127,
            message: "the guest has no shell; give a program and its arguments instead\n".into(),
        }),
        (Step::Execute, Errno::NOENT) => {
            Ok(Spawned::NotRun { exit_code: 127, message: format!("{program}: not found\n") })
        }
        (Step::Execute, Errno::TOOBIG) => Ok(Spawned::NotRun {
            exit_code: 126,
            message: format!(
                "{program}: a command and its variables have at most 2 MiB together, and each variable or \
                 argument other than a script 128 KiB; put the text in a file\n"
            ),
        }),
        (Step::Execute, _) => {
            Ok(Spawned::NotRun { exit_code: 126, message: format!("{program}: {error}\n") })
        }
    }
}

/// The files to try, in order.
fn candidates(program: &str, path: &str) -> Vec<String> {
    if program.is_empty() || program.contains('/') {
        return vec![program.to_owned()];
    }
    let in_directory =
        |directory: &str| format!("{}/{program}", if directory.is_empty() { "." } else { directory });
    path.split(':').map(in_directory).collect()
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString, Failure> {
    CString::new(text)
        .map_err(|_| bad_request("a command, its directory and its environment cannot hold a zero byte"))
}

fn c_strings(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Vec<CString>, Failure> {
    texts.into_iter().map(c_string).collect()
}

fn bad_request(message: impl Into<String>) -> Failure {
    Failure::new(FailureCode::BadRequest, message)
}
