//! The guest's first process: it prepares the system, and becomes systemd if the image has that.
//! Otherwise it keeps the agent alive, reaps orphans and shuts down. It sleeps on signals alone, so
//! an idle guest never wakes for it.
#![allow(unsafe_code)]

mod network;
mod root;
mod signals;
mod system;

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ramet_protocol::limits::PROCESS_STOP_SECONDS;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::system::{RebootCommand, reboot};

use crate::process::{ENDING_SIGNALS, send_signal};
use crate::server::stop_entrypoint;
use crate::{RUN_DIRECTORY, cannot, listen, log, systemd};
use signals::Signals;

/// How long processes get to end, after each of the two signals of a shutdown.
const GRACE: Duration = Duration::from_secs(PROCESS_STOP_SECONDS);
/// The least time between two starts of the agent.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);

/// Returns only on failure, which makes the kernel panic and so ends the VM.
pub fn run() -> io::Result<()> {
    root::enter()?;
    system::prepare()?;
    if let Some(program) = systemd::find() {
        // systemd would start two processes for this.
        system::mount_message_queues().unwrap_or_else(log);
        log(systemd::boot(program));
    }
    let signals = Signals::block();
    // Listening here makes the host's connection wait rather than fail while the agent starts again.
    let listener = listen::vsock()?;
    let command = supervise(&signals, &listener);
    shut_down(&signals, command)
}

pub(crate) fn request_power_off() -> io::Result<()> {
    Ok(kill_process(Pid::INIT, Signal::USR2)?)
}

/// Keeps an agent running until someone asks for a shutdown.
fn supervise(signals: &Signals, listener: &OwnedFd) -> RebootCommand {
    let mut agent = None;
    let mut next_start = Instant::now();
    loop {
        if agent.is_none() && Instant::now() >= next_start {
            next_start = Instant::now() + RESTART_INTERVAL;
            agent = start_agent(signals, listener).map_err(cannot("start the agent")).map_err(log).ok();
        }
        // BusyBox's `halt`, `poweroff` and `reboot` send USR1, USR2 and TERM.
        match signals.wait(agent.is_none().then_some(next_start)) {
            Some(libc::SIGUSR1 | libc::SIGUSR2) => return RebootCommand::PowerOff,
            Some(libc::SIGTERM) => return RebootCommand::Restart,
            _ => {}
        }
        while let Ok(Some((pid, _))) = wait(WaitOptions::NOHANG) {
            if agent.take_if(|agent| *agent == pid).is_some() {
                log("the agent ended; starting it again");
            }
        }
    }
}

fn start_agent(signals: &Signals, listener: &OwnedFd) -> io::Result<Pid> {
    // SAFETY: this process has one thread, so its child may do anything.
    let pid = unsafe { libc::fork() };
    if pid != 0 {
        return Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error);
    }
    signals.unblock();
    listener.try_clone().and_then(crate::agent::serve).unwrap_or_else(log);
    std::process::exit(1)
}

fn shut_down(signals: &Signals, command: RebootCommand) -> io::Result<()> {
    stop_entrypoint(RUN_DIRECTORY.as_ref());
    end_all(signals, &ENDING_SIGNALS);
    end_all(signals, &[Signal::KILL]);
    rustix::fs::sync();
    mount_remount("/", MountFlags::RDONLY, "").map_err(cannot("make the disk read-only")).unwrap_or_else(log);
    reboot(command).map_err(cannot("power off"))
}

fn end_all(signals: &Signals, with: &[Signal]) {
    for signal in with {
        let _ = send_signal(-1, signal.as_raw());
    }
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        match wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return,
            Ok(Some(_)) => {}
            _ => _ = signals.wait(Some(deadline)),
        }
    }
}
