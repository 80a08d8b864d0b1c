//! The thread that works on the guest's memory beside it: it warms a restored guest up, gives a growing one
//! huge pages, and shares the copying of a seal.
#![allow(unsafe_code)]

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ramet_snapshot::memory::{Growth, Handle};
use vmm_sys_util::signal::{Killable, SIGRTMIN};

use super::confine::{Role, Spawner};
use crate::Result;

pub const NAME: &str = "memory";

/// How much CPU time the VM uses between two checks of its memory's growth. An idle VM uses none, so it is
/// never woken for a check.
const CHECK_CPU_TIME: Duration = Duration::from_millis(16);
/// For `GROWING_TIME` after the guest has grown, the checks are this far apart in real time.
const GROWING_CHECK_INTERVAL: Duration = Duration::from_micros(500);
const GROWING_TIME: Duration = Duration::from_millis(250);

pub struct Helper(JoinHandle<()>);

impl Helper {
    pub fn spawn(
        spawner: &mut Spawner,
        memory: Handle,
        warm_up: impl FnOnce(&Handle) + Send + 'static,
    ) -> Result<Self> {
        let work = move || {
            warm_up(&memory);
            let mut growth = Growth::default();
            let mut grew_at = None::<Instant>;
            loop {
                let is_growing = grew_at.is_some_and(|time| time.elapsed() < GROWING_TIME);
                match is_growing {
                    true => sleep(libc::CLOCK_MONOTONIC, GROWING_CHECK_INTERVAL),
                    false => sleep(libc::CLOCK_PROCESS_CPUTIME_ID, CHECK_CPU_TIME),
                }
                memory.help();
                if growth.follow(&memory, is_growing).unwrap_or(false) {
                    grew_at = Some(Instant::now());
                }
            }
        };
        spawner.spawn(Role::Helper, NAME, work).map(Self)
    }

    /// Cuts its sleep short. If it is just about to sleep, the seal's own CPU time soon ends that.
    pub fn wake(&self) {
        // The thread never ends, so this cannot fail.
        let _ = self.0.kill(SIGRTMIN());
    }
}

/// Sleeps on `clock`. Unlike the standard library's sleep, a signal ends it.
fn sleep(clock: libc::clockid_t, time: Duration) {
    let time = libc::timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
    // SAFETY: the call reads one `timespec`, and is given none to write.
    unsafe { libc::clock_nanosleep(clock, 0, &time, std::ptr::null_mut()) };
}
