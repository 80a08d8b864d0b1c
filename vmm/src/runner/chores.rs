//! When a runner does the work on its memory that no order waits for.
//!
//! A VM that has forked will probably fork again, and write much the same pages before that. So for a while
//! it keeps the pages that the seal copied, and copies its changes ahead whenever the guest is quiet, as when
//! an agent waits for its model.
//!
//! After a rebase the guest faults on each page again, and copies it at its next write. So a rebase that can
//! wait does so until no fork is expected and the guest is quiet.

use std::time::{Duration, Instant};

use ramet_protocol::limits::NEXT_FORK_SECONDS;
use ramet_snapshot::memory::Rebase;

/// How long the guest runs between two pauses of a rebase.
const REBASE_GAP: Duration = Duration::from_millis(2);
/// Keeps copying ahead to a pace at which the daemon notices that memory runs short.
const COPY_GAP: Duration = Duration::from_millis(50);
/// A VM is busy if it used `BUSY_CPU_TIME` in this time.
const WATCH_TIME: Duration = Duration::from_millis(250);
const BUSY_CPU_TIME: Duration = Duration::from_millis(50);
/// A guest that has run for less since the last copy has changed little.
const CPU_TIME_TO_COPY: Duration = Duration::from_millis(20);

pub enum Chore {
    Rebase(Rebase),
    CopyAhead,
    /// See `Memory::rest`.
    Rest,
}

#[derive(Default)]
pub struct Chores {
    rebase: Option<Rebase>,
    /// When the next step of a rebase, or of a copy, follows on the last.
    next_step: Option<Instant>,
    expects_fork_until: Option<Instant>,
    is_rest_due: bool,
    /// When the current sample of the guest's activity ends, and the CPU time at its start.
    watch: Option<(Instant, Duration)>,
    was_busy: bool,
    cpu_time_at_copy: Duration,
}

impl Chores {
    /// A seal cancels any rebase that is under way.
    pub fn before_seal(&mut self, is_for_fork: bool) {
        let expects_fork_until = is_for_fork.then(|| Instant::now() + Duration::from_secs(NEXT_FORK_SECONDS));
        *self = Self { expects_fork_until, cpu_time_at_copy: cpu_time(), ..Self::default() };
    }

    pub fn begin_rebase(&mut self, rebase: Option<Rebase>) {
        let at_once = rebase.as_ref().is_some_and(|rebase| !rebase.can_wait());
        self.next_step = at_once.then(|| Instant::now() + REBASE_GAP);
        self.is_rest_due = rebase.is_none();
        self.rebase = rebase;
    }

    pub fn after_rebase_step(&mut self, rest: Option<Rebase>) {
        self.next_step = rest.is_some().then(|| Instant::now() + REBASE_GAP);
        self.is_rest_due = rest.is_none();
        self.rebase = rest;
    }

    pub fn after_copy(&mut self, has_more: bool) {
        self.next_step = has_more.then(|| Instant::now() + COPY_GAP);
        if !has_more {
            self.cpu_time_at_copy = cpu_time();
        }
    }

    /// How long to wait for an order before calling [`Self::next`]. `None` if there is no chore.
    pub fn gap(&mut self) -> Option<Duration> {
        let time = match self.next_step {
            Some(time) => time,
            None if self.expects_fork_until.is_some() || self.rebase.is_some() => {
                self.watch.get_or_insert_with(|| (Instant::now() + WATCH_TIME, cpu_time())).0
            }
            None => self.is_rest_due.then(Instant::now)?,
        };
        Some(time.saturating_duration_since(Instant::now()))
    }

    pub fn next(&mut self) -> Option<Chore> {
        let watch = self.watch.take();
        if self.next_step.take().is_some() {
            return Some(match self.rebase.take_if(|rebase| !rebase.can_wait()) {
                Some(rebase) => Chore::Rebase(rebase),
                None => Chore::CopyAhead,
            });
        }
        let Some((_, before)) = watch else {
            return std::mem::take(&mut self.is_rest_due).then_some(Chore::Rest);
        };
        let now = cpu_time();
        self.was_busy = now.saturating_sub(before) >= BUSY_CPU_TIME;
        if self.expects_fork_until.take_if(|time| *time <= Instant::now()).is_some() {
            return Some(Chore::Rest);
        }
        match self.expects_fork_until {
            _ if self.was_busy => None,
            Some(_) => {
                (now.saturating_sub(self.cpu_time_at_copy) >= CPU_TIME_TO_COPY).then_some(Chore::CopyAhead)
            }
            None => self.rebase.take().map(Chore::Rebase),
        }
    }

    /// Whether the rebase is postponed. `None` if there is no rebase.
    pub fn is_rebase_put_off(&self) -> Option<bool> {
        let waits = self.was_busy || self.expects_fork_until.is_some();
        self.rebase.as_ref().map(|rebase| rebase.can_wait() && waits)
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
