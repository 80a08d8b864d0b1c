//! The runner's process, as its launcher sees it.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;

use ramet_protocol::vmm::Exit;
use ramet_snapshot::Context;
use rustix::fs::Mode;
use rustix::process::{
    Pid, Resource, Signal, WaitOptions, WaitStatus, getrlimit, kill_process, setrlimit, waitpid,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cgroup::Cgroup;
use crate::channel::{Channel, own_program};
use crate::orders::{Ending, Prepare};
use crate::{Error, Result, lock, runner};

/// The runner whose answer the holder of the VM's lock is waiting for.
static AWAITED: Mutex<Option<Pid>> = Mutex::new(None);

pub fn awaited_runner() -> Option<Pid> {
    *lock(&AWAITED)
}

pub fn kill_awaited_runner() {
    if let Some(pid) = *lock(&AWAITED) {
        let _ = kill_process(pid, Signal::KILL);
    }
}

/// Has the kernel kill the runner when this pipe loses its reader, which is the launcher. A runner that
/// is stopped or stuck would never notice that itself. `PR_SET_PDEATHSIG` would follow the thread that
/// started it, which ends with its request.
#[allow(unsafe_code)]
fn end_with_launcher(runner: Pid, its_end: &PipeWriter) -> io::Result<()> {
    /// From asm-generic/fcntl.h.
    const F_SETSIG: i32 = 10;
    for (command, value) in
        [(libc::F_SETOWN, runner.as_raw_pid()), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: each command takes a number.
        if unsafe { libc::fcntl(its_end.as_raw_fd(), command, value) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Sets up this process. The runner inherits these settings.
pub fn prepare_self() {
    // Access to a socket or a layer is control of the guest, so only the owner gets any.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    let _ = setrlimit(Resource::Nofile, files);
}

/// Detaches this process from its parent's session and terminal, which it will outlive.
pub fn leave_session() {
    let _ = rustix::process::setsid();
}

/// Dropping it kills the process. Only the holder of the VM's lock reaps, so the pid is never stale.
pub struct Runner {
    channel: Channel,
    pid: Pid,
    errors: Option<PipeReader>,
    /// The runner's standard output, to which it may write its network byte count as it ends.
    output: PipeReader,
    reaped: bool,
}

impl Runner {
    pub fn spawn(cgroup: Option<&Cgroup>) -> Result<Self> {
        let kvm = File::options().read(true).write(true).open("/dev/kvm");
        let kvm = kvm.map_err(|error| {
            Error::internal(format_args!("cannot open /dev/kvm: {error}; run `ramet doctor`"))
        })?;
        let (channel, input) = Channel::pair()?;
        let (last_count, output) = io::pipe().doing("start the VM's process")?;
        let start = || -> io::Result<_> {
            let (errors, error_end) = io::pipe()?;
            if let Some(cgroup) = cgroup {
                let streams = [input.as_fd(), output.as_fd(), error_end.as_fd()];
                let variable = format!("{}={}", runner::ONE_HEAP.0, runner::ONE_HEAP.1);
                if let Some(pid) = cgroup.spawn(&["ramet-vmm", runner::FLAG], &variable, streams)? {
                    return Ok((pid, errors, error_end, None));
                }
            }
            let mut command = own_program(input);
            command
                .arg(runner::FLAG)
                .env_clear()
                .envs([runner::ONE_HEAP])
                .stdout(output)
                .stderr(error_end.try_clone()?);
            Ok((Pid::from_child(&command.spawn()?), errors, error_end, cgroup))
        };
        let (pid, errors, error_end, to_enter) = start().doing("start the VM's process")?;
        let runner = Self { channel, pid, errors: Some(errors), output: last_count, reaped: false };
        end_with_launcher(pid, &error_end).doing("start the VM's process")?;
        if let Some(cgroup) = to_enter {
            cgroup.admit(pid)?;
        }
        runner.channel.send(&Prepare, &[kvm.as_fd()]).map(|()| runner)
    }

    /// Whether a runner that has not been given a VM is still alive and waiting for one.
    pub fn is_waiting(&self) -> bool {
        !self.reaped && self.channel.is_quiet()
    }

    /// Returns once the process is gone.
    pub fn end(mut self) {
        self.kill();
        self.reaped = self.reaped || waitpid(Some(self.pid), WaitOptions::empty()).is_ok();
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<T> {
        *lock(&AWAITED) = Some(self.pid).filter(|_| !self.reaped);
        let answer = self.channel.send(message, descriptors).and_then(|()| self.channel.answer());
        *lock(&AWAITED) = None;
        answer
    }

    pub fn kill(&self) {
        if !self.reaped {
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }

    /// Records that `pid` was reaped. If that was this runner, returns how the VM ended: `Ok` if the guest
    /// ended itself.
    pub fn note_reaped(&mut self, pid: Pid, status: WaitStatus) -> Option<std::result::Result<Ending, Exit>> {
        self.reaped |= pid == self.pid;
        (pid == self.pid)
            .then(|| status.exit_status().and_then(Ending::from_status).ok_or_else(|| self.crash(status)))
    }

    /// For a runner that has been reaped: what its guest sent and received, if that is charged.
    pub fn last_network_bytes(&self) -> Option<u64> {
        io::read_to_string((&self.output).take(64)).ok()?.lines().next()?.parse().ok()
    }

    fn crash(&mut self, status: WaitStatus) -> Exit {
        let mut said = Vec::new();
        let _ = self.errors.take().map(|errors| errors.take(1024).read_to_end(&mut said));
        let said = String::from_utf8_lossy(&said).split_whitespace().collect::<Vec<_>>().join(" ");
        let message = match status.terminating_signal() {
            _ if !said.is_empty() => said,
            Some(libc::SIGSYS) => "the VM's process made a system call that its filter forbids".to_owned(),
            Some(libc::SIGKILL) => "the VM's process was killed, perhaps for lack of memory".to_owned(),
            Some(libc::SIGBUS) => "a file under the VM's memory was cut or could not be read".to_owned(),
            Some(signal) => format!("the VM's process ended on signal {signal}"),
            None => "the VM's process ended".to_owned(),
        };
        Exit::Crashed { message }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.kill();
    }
}
