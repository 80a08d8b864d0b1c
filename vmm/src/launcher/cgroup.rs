//! The cgroup that limits a runner's memory, CPU and threads.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::ptr;

use ramet_protocol::limits::{
    RUNNER_MEMORY_FACTOR, RUNNER_SPARE_CPUS, RUNNER_SPARE_MEMORY, RUNNER_SPARE_THREADS,
};
use ramet_protocol::vmm::CGROUP_LIMIT_ATTRIBUTE;
use ramet_snapshot::{Context, Machine, PAGE_SIZE};
use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::Result;

/// A group's name is this and its launcher's pid.
const PREFIX: &str = "vm-";
const CPU_PERIOD_MICROS: u32 = 100_000;
/// From linux/sched.h; the libc crate's constant is too narrow for it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

#[derive(Clone)]
pub struct Cgroup {
    parent: PathBuf,
    path: PathBuf,
}

impl Cgroup {
    pub fn create(parent: &Path) -> Result<Self> {
        let path = parent.join(format!("{PREFIX}{}", std::process::id()));
        // An earlier launcher may have had this pid.
        let _ = fs::remove_dir(&path);
        let create = || {
            let enabled = fs::read_to_string(parent.join("cgroup.subtree_control"))?;
            match ["cpu", "memory", "pids"]
                .into_iter()
                .find(|name| !enabled.split_whitespace().any(|on| on == *name))
            {
                Some(name) => Err(io::Error::other(format!("its cgroup.subtree_control lacks {name}"))),
                None => fs::create_dir(&path),
            }
        };
        create().doing(format_args!("create a cgroup in {}", parent.display()))?;
        Ok(Self { parent: parent.to_owned(), path })
    }

    pub fn parent(&self) -> &Path {
        &self.parent
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn limit(&self, machine: &Machine) -> Result<()> {
        let quota = (machine.cpus + RUNNER_SPARE_CPUS) * CPU_PERIOD_MICROS;
        self.set_limit("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
        self.set_limit("pids.max", machine.cpus + RUNNER_SPARE_THREADS)?;
        self.limit_memory(machine)
    }

    /// Must come before each seal too. A layer in RAM stays charged to the runner that filled it for as
    /// long as any fork uses it, so those come on top of the limit.
    pub fn limit_memory(&self, machine: &Machine) -> Result<()> {
        let stat = match fs::read_to_string(self.path.join("memory.stat")) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            stat => stat.doing("read the cgroup's memory.stat")?,
        };
        let layers = stat.lines().find_map(|line| line.strip_prefix("shmem ")?.parse::<u64>().ok());
        let own = machine.memory_pages * PAGE_SIZE * RUNNER_MEMORY_FACTOR + RUNNER_SPARE_MEMORY.0;
        self.set_limit("memory.max", own + layers.unwrap_or(0))
    }

    /// Starts a program inside the group. Moving it there afterwards would wait for an RCU grace period,
    /// which takes longer than a whole resume. Returns `None` where that call is not to be had.
    pub fn spawn(
        &self,
        program: &[&str],
        variable: &str,
        streams: [BorrowedFd<'_>; 3],
    ) -> io::Result<Option<Pid>> {
        let group = File::open(&self.path)?;
        let strings = program.iter().chain([&variable]).map(|text| CString::new(*text));
        let strings = strings.collect::<std::result::Result<Vec<_>, _>>()?;
        let list = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        let (arguments, environment): (Vec<*const c_char>, Vec<_>) =
            (list(&strings[..program.len()]), list(&strings[program.len()..]));
        // A `struct clone_args`, of which only the flags, the exit signal and the cgroup are set.
        let mut request = [0u64; 11];
        (request[0], request[4], request[10]) =
            (CLONE_INTO_CGROUP, libc::SIGCHLD as u64, group.as_raw_fd() as u64);
        // SAFETY: the child has a copy of this memory, as after `fork`, and until it executes it only
        // makes system calls. Each list ends in a null pointer. The streams are none of the standard three.
        let result = unsafe {
            let result = libc::syscall(libc::SYS_clone3, request.as_ptr(), size_of_val(&request));
            if result == 0 {
                if streams
                    .iter()
                    .zip(0..)
                    .all(|(stream, standard)| libc::dup2(stream.as_raw_fd(), standard) >= 0)
                {
                    libc::execve(c"/proc/self/exe".as_ptr(), arguments.as_ptr(), environment.as_ptr());
                }
                libc::_exit(127);
            }
            result
        };
        match io::Error::last_os_error() {
            _ if result > 0 => Ok(Pid::from_raw(result as i32)),
            // Before Linux 5.7, or under a container's filter.
            error if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::ArgumentListTooLong) => {
                Ok(None)
            }
            error => Err(error),
        }
    }

    pub fn admit(&self, pid: Pid) -> Result<()> {
        self.write("cgroup.procs", pid.as_raw_pid())
    }

    /// A group cannot go while its runner is still ending, and no launcher waits for that. So each
    /// removes those that others have left.
    pub fn sweep(&self) {
        let _ = fs::remove_dir(&self.path);
        for entry in fs::read_dir(&self.parent).into_iter().flatten().flatten() {
            let owner = entry.file_name().to_str().and_then(|name| {
                Pid::from_raw(name.strip_prefix(PREFIX)?.parse::<u32>().ok()?.try_into().ok()?)
            });
            if owner.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    /// While the cgroup's controller is off, the limit is only recorded, for the next daemon to apply.
    fn set_limit(&self, name: &str, value: impl ToString) -> Result<()> {
        let attribute = format!("{CGROUP_LIMIT_ATTRIBUTE}{name}");
        let value = value.to_string();
        let is_noted = setxattr(&self.path, attribute, value.as_bytes(), XattrFlags::empty()).is_ok();
        if is_noted && !self.path.join(name).exists() { Ok(()) } else { self.write(name, value) }
    }

    fn write(&self, name: &str, value: impl ToString) -> Result<()> {
        let path = self.path.join(name);
        Ok(fs::write(&path, value.to_string()).doing(format_args!("write {}", path.display()))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_that_is_no_cgroup_or_lacks_a_controller_is_refused_and_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let refusal = || Cgroup::create(parent.path()).err().unwrap().to_string();
        assert!(refusal().contains("cannot create a cgroup in"), "{}", refusal());
        fs::write(parent.path().join("cgroup.subtree_control"), "cpuset memory pids\n").unwrap();
        assert!(refusal().contains("lacks cpu"), "{}", refusal());
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
    }
}
