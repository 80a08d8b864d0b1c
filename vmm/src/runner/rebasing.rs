//! When the steps of a rebase are taken.
//!
//! A guest faults on each remapped page again, and copies it at its next write. A busy guest may
//! soon take back what was freed, so a rebase that can wait does so until the guest is quiet.

use std::time::{Duration, Instant};

use ramet_snapshot::memory::Rebase;

/// How long the guest runs between two pauses.
const STEP_GAP: Duration = Duration::from_millis(2);
/// A VM is busy if it used `BUSY_CPU_TIME` in this time.
const WATCH_TIME: Duration = Duration::from_millis(500);
const BUSY_CPU_TIME: Duration = Duration::from_millis(100);

pub struct Rebasing {
    pub rest: Rebase,
    /// Set until the first step may be taken.
    watch: Option<Watch>,
}

struct Watch {
    ends: Instant,
    cpu_time_before: Duration,
    was_busy: bool,
}

impl Rebasing {
    pub fn new(rest: Rebase) -> Self {
        Self { watch: rest.can_wait().then(|| Watch::start(false)), rest }
    }

    pub fn under_way(rest: Rebase) -> Self {
        Self { rest, watch: None }
    }

    /// How long to wait for an order before the next step.
    pub fn gap(&self) -> Duration {
        self.watch.as_ref().map_or(STEP_GAP, |watch| watch.ends.saturating_duration_since(Instant::now()))
    }

    /// To be asked once the gap has passed. If the answer is no, a new gap begins.
    pub fn may_step(&mut self) -> bool {
        self.watch = self.watch.take().filter(Watch::saw_work).map(|_| Watch::start(true));
        self.watch.is_none()
    }

    pub fn is_put_off(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.was_busy)
    }
}

impl Watch {
    fn start(was_busy: bool) -> Self {
        Self { ends: Instant::now() + WATCH_TIME, cpu_time_before: cpu_time(), was_busy }
    }

    fn saw_work(&self) -> bool {
        cpu_time().saturating_sub(self.cpu_time_before) >= BUSY_CPU_TIME
    }
}

/// Of all threads, so of the vCPUs and the devices. Not by rustix, whose first reading of a clock
/// looks for the vDSO with a call that seccomp forbids.
#[allow(unsafe_code)]
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
