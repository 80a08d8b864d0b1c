//! A cgroup for each command, which holds all its descendants however they detach themselves.
//!
//! The command's owner is an attribute of its cgroup, where an agent that is started again finds it too.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use ramet_protocol::limits::{MAX_OWNER_BYTES, PROCESS_STOP_SECONDS};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{XattrFlags, fsetxattr, getxattr};
use rustix::process::{Pid, kill_process};

use super::ENDING_SIGNALS;
use crate::{cannot, systemd};

const ROOT: &str = "/sys/fs/cgroup";
/// Holds the cgroups of all commands.
const COMMANDS: &str = "commands";
/// How many empty cgroups are kept for the next commands, which then need not make one.
const MAX_IDLE: usize = 4;
/// Only root can read or change an attribute in this namespace.
const OWNER_ATTRIBUTE: &str = "trusted.ramet.owner";

pub struct Cgroup {
    path: String,
    directory: File,
    /// False once it has an owner or was killed. Some kernels kill whatever is later born into a cgroup
    /// that was killed once.
    is_reusable: bool,
}

impl Cgroup {
    fn open(path: String) -> io::Result<Self> {
        Ok(Self { directory: File::open(&path)?, path, is_reusable: true })
    }

    pub fn pids(&self) -> Vec<Pid> {
        let pids = fs::read_to_string(format!("{}/cgroup.procs", self.path)).unwrap_or_default();
        pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    fn owner(&self) -> Option<String> {
        let mut owner = [0; MAX_OWNER_BYTES];
        let length = getxattr(&self.path, OWNER_ATTRIBUTE, &mut owner).ok()?;
        String::from_utf8(owner[..length].into()).ok()
    }

    fn is_populated(&self) -> bool {
        self.events().is_ok_and(|events| events.is_populated())
    }

    /// The processes take a while to die, which the result lets the caller wait for.
    pub fn kill(&mut self) -> io::Result<Events> {
        self.is_reusable = false;
        fs::write(format!("{}/cgroup.kill", self.path), "1")?;
        self.events()
    }

    fn events(&self) -> io::Result<Events> {
        File::open(format!("{}/cgroup.events", self.path)).map(Events)
    }
}

/// A cgroup's `cgroup.events`. It polls as `PRI` once it has changed since it was last read.
pub struct Events(pub File);

impl Events {
    pub fn is_populated(&self) -> bool {
        let mut text = [0; 64];
        self.0.read_at(&mut text, 0).is_ok() && text.starts_with(b"populated 1")
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

pub struct Cgroups {
    next_number: u64,
    parent: String,
    max_pids_each: Option<u64>,
    idle: Vec<Cgroup>,
    /// Their commands have ended, and left processes behind.
    lingering: VecDeque<Cgroup>,
}

impl Cgroups {
    pub fn create() -> io::Result<Self> {
        let base = base();
        let parent = format!("{base}/{COMMANDS}");
        fs::create_dir_all(&parent)?;
        // Below the root, a cgroup with processes of its own cannot hand a controller down. systemd
        // puts the agent into one apart only from version 254 on.
        let can_limit = base == ROOT || fs::read(format!("{base}/cgroup.procs"))?.is_empty();
        let max_pids_each = can_limit.then(|| limit_pids(&base, &parent)).transpose()?;
        let mut cgroups =
            Self { next_number: 0, parent, max_pids_each, idle: Vec::new(), lingering: VecDeque::new() };
        let first = cgroups.make()?;
        cgroups.idle.push(first);
        Ok(cgroups)
    }

    pub fn take(&mut self, owner: Option<&str>) -> io::Result<Cgroup> {
        let mut cgroup = self.idle.pop().map_or_else(|| self.make().map_err(cannot("make a cgroup")), Ok)?;
        if let Some(owner) = owner {
            cgroup.is_reusable = false;
            fsetxattr(&cgroup.directory, OWNER_ATTRIBUTE, owner.as_bytes(), XattrFlags::empty())
                .map_err(cannot("record the command's owner"))?;
        }
        Ok(cgroup)
    }

    /// The owners that still have a process.
    pub fn owners(&self) -> io::Result<BTreeSet<String>> {
        let mut owners = BTreeSet::new();
        for cgroup in children(&self.parent)? {
            let cgroup = cgroup?;
            owners.extend(cgroup.owner().filter(|_| cgroup.is_populated()));
        }
        Ok(owners)
    }

    pub fn kill_owned(&self, owners: &[String]) -> io::Result<()> {
        for cgroup in children(&self.parent)? {
            let mut cgroup = cgroup?;
            if cgroup.owner().is_some_and(|owner| owners.contains(&owner)) {
                cgroup.kill()?;
            }
        }
        Ok(())
    }

    fn make(&mut self) -> io::Result<Cgroup> {
        loop {
            self.next_number += 1;
            let path = format!("{}/{}", self.parent, self.next_number);
            match fs::create_dir(&path) {
                // An earlier agent of this boot made it.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            if let Some(most) = self.max_pids_each {
                fs::write(format!("{path}/pids.max"), most.to_string())?;
            }
            return Cgroup::open(path);
        }
    }

    /// Also checks whether two of the lingering cgroups are empty, which keeps their number down at a fixed
    /// cost.
    pub fn release(&mut self, cgroup: Cgroup) {
        let older = [self.lingering.pop_front(), self.lingering.pop_front()];
        for cgroup in older.into_iter().flatten().chain([cgroup]) {
            if cgroup.is_populated() {
                self.lingering.push_back(cgroup);
            } else if cgroup.is_reusable && self.idle.len() < MAX_IDLE {
                self.idle.push(cgroup);
            } else {
                let _ = fs::remove_dir(&cgroup.path);
            }
        }
    }
}

fn children(parent: &str) -> io::Result<impl Iterator<Item = io::Result<Cgroup>>> {
    let directories =
        fs::read_dir(parent)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(directories.map(|entry| Cgroup::open(entry.path().display().to_string())))
}

/// The part of the tree that the agent may arrange.
fn base() -> String {
    if systemd::is_init() { format!("{ROOT}/{}", systemd::AGENT_CGROUP) } else { ROOT.into() }
}

/// All commands together leave processes for the agent, and each leaves some for the next. Returns
/// the limit of each.
fn limit_pids(base: &str, parent: &str) -> io::Result<u64> {
    let limit = |name| fs::read_to_string(name)?.trim().parse::<u64>().map_err(io::Error::other);
    let pids = limit("/proc/sys/kernel/threads-max")?.min(limit("/proc/sys/kernel/pid_max")?);
    fs::write(format!("{base}/cgroup.subtree_control"), "+pids")?;
    fs::write(format!("{parent}/cgroup.subtree_control"), "+pids")?;
    fs::write(format!("{parent}/pids.max"), (pids / 8 * 7).to_string())?;
    Ok(pids / 4 * 3)
}

/// Asks the processes of all commands to end, and kills those that do not.
pub fn end_commands() -> io::Result<()> {
    let mut all = Cgroup::open(format!("{}/{COMMANDS}", base()))?;
    let events = all.events()?;
    for command in children(&all.path)?.flatten() {
        for pid in command.pids() {
            ENDING_SIGNALS.into_iter().for_each(|signal| _ = kill_process(pid, signal));
        }
    }
    if events.is_populated() {
        let grace = Timespec { tv_sec: PROCESS_STOP_SECONDS as _, tv_nsec: 0 };
        poll(&mut [PollFd::new(&events.0, PollFlags::PRI)], Some(&grace))?;
    }
    all.kill().map(drop)
}
