//! Judges whether the processes that a command has left behind are about to write more of its output.
//!
//! After `exec > >(tee log)`, the shell's last words are still on their way through `tee` when it exits.
//! After `server &`, the server holds the output open for ever. What tells them apart is the standard input:
//! a filter reads a pipe, and once that pipe has no writer left, the filter is about to finish.

use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};
use rustix::io::ioctl_fionread;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Process;

/// The CPU time, in hundredths of a second, that a process gets to show what it is. One that was just
/// forked may not even have its input yet. This is not measured on the clock, as a guest can be very slow.
const STARTING_TICKS: u64 = 10;
/// A shell without job control makes what it starts with `&` ignore SIGINT and SIGQUIT.
const BACKGROUND_SIGNALS: u64 = 1 << (libc::SIGINT - 1) | 1 << (libc::SIGQUIT - 1);

/// How likely more output is. The variants are ordered from least to most likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expectation {
    /// Whatever holds the output is a background job, or has passed on all that it was given.
    Nothing,
    /// Something may still write, but may also go on for ever.
    Possible,
    /// A filter's input has ended, and it has yet to finish.
    Filter,
    /// A filter whose input has ended, and which is running or has taken input since the last check.
    WorkingFilter,
}

pub struct Leftovers {
    /// The inode of the command's own input, which is a pipe too.
    own_input: Option<u64>,
    /// Those that have been runnable ever since the command's exit, with the CPU time that they had then.
    starting: Option<HashMap<Pid, u64>>,
    /// How much input each reader of a pipe had yet to take.
    unread: HashMap<Pid, u64>,
}

struct Status {
    parent: Option<Pid>,
    is_runnable: bool,
    cpu_ticks: u64,
    /// It was started with `&`, or has left the command's process group.
    is_background: bool,
}

/// The pipe that is a process's standard input.
struct Input {
    unread: u64,
    has_writer: bool,
    is_named: bool,
}

impl Leftovers {
    pub fn new(own_input: Option<u64>) -> Self {
        Self { own_input, starting: None, unread: HashMap::new() }
    }

    /// Checks the processes that `process` has left behind. Call it repeatedly, from the exit of `process`
    /// on.
    pub fn check(&mut self, process: &Process) -> Expectation {
        let earlier = self.starting.take();
        let mut starting = HashMap::new();
        let mut expectation = Expectation::Nothing;
        let read = |pid| Some((pid, Status::read(pid, process.pid)?));
        let all: HashMap<Pid, Status> = descendants(process).into_iter().filter_map(read).collect();
        for (&pid, status) in &all {
            let at_exit =
                earlier.as_ref().map_or(Some(status.cpu_ticks), |earlier| earlier.get(&pid).copied());
            if let Some(ticks) =
                at_exit.filter(|at_exit| status.is_runnable && status.cpu_ticks < at_exit + STARTING_TICKS)
            {
                starting.insert(pid, ticks);
                expectation = expectation.max(Expectation::Possible);
            }
            if let Some(input) = Input::of(pid, self.own_input) {
                // A filter on a named pipe has to be started with `&`.
                let is_job = !input.is_named && is_in_background(status, &all);
                expectation = expectation.max(self.judge_reader(pid, status, &input, is_job));
            }
        }
        self.starting = Some(starting);
        expectation
    }

    fn judge_reader(&mut self, pid: Pid, status: &Status, input: &Input, is_job: bool) -> Expectation {
        let has_read = self.unread.insert(pid, input.unread) != Some(input.unread);
        if input.has_writer {
            // A background job keeps the pipe open, so this reader is done once it waits for more.
            let is_busy = input.unread > 0 || status.is_runnable || is_on_timer(pid);
            if is_busy && !is_job { Expectation::Possible } else { Expectation::Nothing }
        } else if input.unread == 0 && !status.is_runnable && has_socket(pid) {
            // A server that was given its script or a password on its input.
            Expectation::Nothing
        } else if is_job {
            Expectation::Possible
        } else if has_read || status.is_runnable {
            Expectation::WorkingFilter
        } else {
            Expectation::Filter
        }
    }
}

/// Bash restores the signals in the children of a background subshell, so the ancestors count too.
fn is_in_background(status: &Status, all: &HashMap<Pid, Status>) -> bool {
    let lineage = std::iter::successors(Some(status), |status| all.get(&status.parent?));
    // A pid that was reused during the scan could make the chain of parents a loop.
    lineage.take(all.len()).any(|status| status.is_background)
}

/// Without a cgroup, those that are still in the command's session.
fn descendants(process: &Process) -> Vec<Pid> {
    let mut pids = match &process.cgroup {
        Some(cgroup) => cgroup.pids(),
        None => {
            let session = process.leader.unwrap_or(process.pid);
            let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
            let all = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
            all.filter(|pid| {
                stat_fields(*pid)
                    .is_some_and(|fields| fields.get(3) == Some(&session.as_raw_pid().to_string()))
            })
            .collect()
        }
    };
    pids.retain(|pid| Some(*pid) != process.leader);
    pids
}

fn path(pid: Pid, name: &str) -> String {
    format!("/proc/{}/{name}", pid.as_raw_pid())
}

/// The fields of proc_pid_stat(5) from the third on, which follow the name.
fn stat_fields(pid: Pid) -> Option<Vec<String>> {
    let text = fs::read(path(pid, "stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    Some(text.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

impl Status {
    fn read(pid: Pid, command_group: Pid) -> Option<Self> {
        let fields = stat_fields(pid)?;
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let has_left_group = number(5)? != u64::from(command_group.as_raw_pid().unsigned_abs());
        Some(Self {
            parent: Pid::from_raw(number(4)?.try_into().ok()?),
            is_runnable: matches!(fields.first()?.as_str(), "R" | "D"),
            cpu_ticks: number(14)? + number(15)?,
            is_background: has_left_group || number(33)? & BACKGROUND_SIGNALS == BACKGROUND_SIGNALS,
        })
    }
}

impl Input {
    fn of(pid: Pid, own_input: Option<u64>) -> Option<Self> {
        let link = path(pid, "fd/0");
        // With this flag it waits for no file system that a user serves.
        let found = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO).ok()?;
        if FileType::from_raw_mode(found.stx_mode.into()) != FileType::Fifo {
            return None;
        }
        let is_named = fs::read_link(link).ok()?.is_absolute();
        if !is_named && Some(found.stx_ino) == own_input {
            return None;
        }
        // A named pipe that is opened anew does not report that its writers have gone.
        let pipe: OwnedFd =
            pidfd_getfd(pidfd_open(pid, PidfdFlags::empty()).ok()?, 0, PidfdGetfdFlags::empty()).ok()?;
        let mut polled = [PollFd::new(&pipe, PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default())).ok()?;
        let has_writer = !polled[0].revents().contains(PollFlags::HUP);
        Some(Self { unread: ioctl_fionread(&pipe).ok()?, has_writer, is_named })
    }
}

fn is_on_timer(pid: Pid) -> bool {
    fs::read_to_string(path(pid, "wchan")).is_ok_and(|function| function.contains("nanosleep"))
}

fn has_socket(pid: Pid) -> bool {
    let open = fs::read_dir(path(pid, "fd")).into_iter().flatten().flatten();
    open.filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(|target| target.as_os_str().as_encoded_bytes().starts_with(b"socket:"))
}
