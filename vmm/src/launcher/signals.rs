//! Waiting for the runner to end, or for a signal to end it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use ramet_protocol::vmm::{Boot, Exit};
use ramet_snapshot::Context;
use rustix::process::{WaitOptions, wait};
use vmm_sys_util::signal::create_sigset;

use super::Launcher;
use crate::orders::Ending;
use crate::{Result, lock};

pub struct Signals(libc::sigset_t);

/// Must come before the first thread starts, so that every thread has them blocked.
pub fn block() -> Result<Signals> {
    let set =
        create_sigset(&[libc::SIGCHLD, libc::SIGHUP, libc::SIGINT, libc::SIGTERM]).doing("set signals up")?;
    // SAFETY: the set is initialised, and the default action is no handler. If our starter ignored
    // SIGCHLD, the runner's status would be thrown away.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
    Ok(Signals(set))
}

impl Launcher {
    pub(super) fn watch(&self, signals: Signals) -> ! {
        loop {
            let mut signal = 0;
            // SAFETY: both pointers are to live values of the right type.
            if unsafe { libc::sigwait(&signals.0, &mut signal) } != 0 {
                continue;
            }
            let mut vm = self.vm();
            if signal != libc::SIGCHLD {
                self.end_process(&mut vm, &Exit::Killed);
            }
            // The launchers of this VM's forks are reaped here too.
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                lock(&self.spare_runner).iter_mut().for_each(|runner| drop(runner.note_reaped(pid, status)));
                lock(&self.standby).iter_mut().for_each(|standby| standby.note_reaped(pid, status));
                let ending = vm.as_mut().and_then(|vm| vm.runner.note_reaped(pid, status));
                if let Some(bytes) =
                    vm.as_ref().filter(|_| ending.is_some()).and_then(|vm| vm.runner.last_network_bytes())
                {
                    let mut earlier = lock(&self.earlier_network_bytes);
                    *earlier = Some(earlier.unwrap_or(0).saturating_add(bytes));
                }
                let exit = match ending {
                    None => continue,
                    Some(_) if self.is_killed.load(Ordering::SeqCst) => continue,
                    Some(Ok(Ending::PoweredOff)) => Exit::PoweredOff,
                    Some(Ok(Ending::Panicked)) => Exit::Panicked,
                    Some(Ok(Ending::Rebooted)) => {
                        // A folder that is up to date is not written, so a guest can reboot on a full disk.
                        let unsettled = vm.take().filter(|vm| vm.schedule.settle.is_some());
                        let stopped = match unsettled {
                            Some(old) => old.commit(&self.home.folder),
                            None => Ok(()),
                        };
                        match stopped.and_then(|()| self.boot_into(&mut vm, &Boot::default())) {
                            Ok(()) => continue,
                            Err(error) => Exit::Crashed { message: error.during("reboot").to_string() },
                        }
                    }
                    Some(Err(crash)) => crash,
                };
                self.end_process(&mut vm, &exit);
            }
        }
    }
}
