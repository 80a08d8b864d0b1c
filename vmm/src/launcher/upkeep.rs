//! The work that follows a start or a seal, and that no request waits for. An idle VM has none.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ramet_protocol::limits::{FIRST_COMMAND_TIME, NEXT_FORK_SECONDS};
use ramet_snapshot::{Context, Runs};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::merging::Job;
use super::refusals::RefusalLog;
use super::vm::Vm;
use super::{Launcher, warn};
use crate::Result;
use crate::orders::Order;

/// Keeps the syncs out of the way of a fork's or a resume's first command. A flush ends the wait.
const SETTLE_DELAY: Duration = Duration::from_millis(200);
/// Seals and freed memory come in bursts, and one tidying serves a whole burst.
const TIDY_DELAY: Duration = Duration::from_secs(2);
/// How long until a chore that failed, or that waits for another VM, is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(3);
/// What a guest touches this soon after a resume is its working set.
const WORKING_SET_TIME: Duration = Duration::from_secs(30);

/// When each chore is due, if it is.
#[derive(Default)]
pub struct Schedule {
    /// Set while the folder's manifest is behind the VM.
    pub settle: Option<Instant>,
    pub working_set: Option<Instant>,
    tidy: Option<Instant>,
    tidying: bool,
    /// Set while RAM would be freed if only the other VMs that use a layer let go of it.
    recheck: Option<Instant>,
    start_child: Option<Instant>,
    dismiss_child: Option<Instant>,
}

impl Schedule {
    pub fn after_boot() -> Self {
        Self { settle: after(Duration::ZERO), tidy: after(TIDY_DELAY), ..Self::default() }
    }

    /// Schedules no tidying, since a hundred forks of one stack would each merge a copy of their own.
    pub fn after_restore() -> Self {
        Self { settle: after(SETTLE_DELAY), working_set: after(WORKING_SET_TIME), ..Self::default() }
    }

    pub fn after_seal(&mut self) {
        self.settle_soon();
        self.tidy = after(TIDY_DELAY);
    }

    pub fn after_fork(&mut self) {
        self.start_child = after(FIRST_COMMAND_TIME);
        self.dismiss_child = after(Duration::from_secs(NEXT_FORK_SECONDS));
    }

    pub fn settle_soon(&mut self) {
        self.settle = self.settle.or(after(SETTLE_DELAY));
    }

    pub fn is_busy(&self) -> bool {
        self.settle.is_some() || self.tidy.is_some() || self.tidying
    }

    fn next(&self) -> Option<Instant> {
        let tidy = self.tidy.filter(|_| !self.tidying);
        [self.settle, self.working_set, self.recheck, self.start_child, self.dismiss_child, tidy]
            .into_iter()
            .flatten()
            .min()
    }
}

fn after(delay: Duration) -> Option<Instant> {
    Some(Instant::now() + delay)
}

fn is_due(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time <= Instant::now())
}

impl Vm {
    fn schedule_recheck(&mut self) {
        let waits = self.dead_ram().next().is_some();
        self.schedule.recheck = after(RETRY_DELAY).filter(|_| waits);
    }
}

pub struct Upkeep {
    /// The runner signals this event when a guest's flush is waiting, or memory was freed.
    attention: OwnedFd,
    rescheduled: OwnedFd,
    pub refusals: RefusalLog,
}

impl Upkeep {
    pub fn new() -> Result<Self> {
        let event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).doing("create an event");
        Ok(Self { attention: event()?, rescheduled: event()?, refusals: RefusalLog::new()? })
    }

    pub fn attention(&self) -> BorrowedFd<'_> {
        self.attention.as_fd()
    }

    pub fn reschedule(&self) {
        // The write fails only if the counter is full, and then the event is signalled already.
        let _ = rustix::io::write(&self.rescheduled, &1u64.to_ne_bytes());
    }

    /// Sleeps until `time` or an event. Returns whether the runner has signalled.
    fn sleep_until(&self, time: Option<Instant>) -> bool {
        let timeout = time.and_then(|time| time.saturating_duration_since(Instant::now()).try_into().ok());
        let _ = poll(
            &mut [self.attention.as_fd(), self.rescheduled.as_fd(), self.refusals.event()]
                .map(|event| PollFd::from_borrowed_fd(event, PollFlags::IN)),
            timeout.as_ref(),
        );
        let _ = rustix::io::read(&self.rescheduled, &mut [0; 8]);
        rustix::io::read(&self.attention, &mut [0; 8]).is_ok()
    }
}

impl Launcher {
    pub(super) fn keep_up(self: Arc<Self>) {
        let mut next = None;
        loop {
            let called = self.upkeep.sleep_until(next);
            self.upkeep.refusals.write(self.home.folder.path());
            next = self.do_chores(called);
        }
    }

    /// Returns when the next chore is due.
    fn do_chores(self: &Arc<Self>, called: bool) -> Option<Instant> {
        let unsettled = self.vm().as_ref().map(|vm| (vm.schedule.settle, vm.without_memory()));
        let unsettled = unsettled.filter(|(time, _)| time.is_some() && (called || is_due(*time)));
        if let Some((_, capture)) = &unsettled {
            // The long part of settling, which needs no lock. A layer remembers its error for the commit.
            capture.layers().for_each(|layer| drop(layer.sync()));
        }
        let mut vm = self.vm();
        let vm = vm.as_mut()?;
        if unsettled.is_some()
            && let Err(error) = vm.settle(&self.home.folder)
        {
            warn(error);
            vm.prune(&self.home.folder);
            vm.schedule.settle = after(RETRY_DELAY);
        }
        if is_due(vm.schedule.working_set) {
            vm.record_working_set();
        }
        if is_due(vm.schedule.start_child) {
            // If it fails, the next fork tries again and says why.
            vm.next_child = self.take_child(&mut vm.next_child).ok();
            vm.schedule.start_child = None;
        }
        if is_due(vm.schedule.dismiss_child) {
            vm.next_child = None;
            vm.schedule.dismiss_child = None;
        }
        if is_due(vm.schedule.recheck) {
            vm.schedule_recheck();
            if vm.dead_ram().any(|layer| !layer.has_other_holders()) {
                vm.schedule.tidy = after(Duration::ZERO);
            }
        }
        if called {
            vm.schedule.tidy = vm.schedule.tidy.or(after(TIDY_DELAY));
        }
        if is_due(vm.schedule.tidy) && !vm.schedule.tidying {
            // On a thread of its own, since a flush may need this one during a long merge.
            let launcher = self.clone();
            let runner = vm.runner.pid();
            vm.schedule.tidy = None;
            vm.schedule.tidying = super::spawn("tidy", move || launcher.tidy(runner)).map_err(warn).is_ok();
        }
        vm.schedule.next()
    }

    /// Forgets freed pages, merges layers, and moves the runner onto the result.
    fn tidy(&self, runner: u32) {
        let folder = &self.home.folder;
        let planned = self.with_same_vm(runner, |vm| {
            let freed: Runs = vm.runner.ask(&Order::Trim, &[])?;
            vm.memory = vm.memory.with_zeros(&freed);
            let jobs = vm.plan_merges(folder)?;
            vm.merging = jobs.iter().map(Job::id).collect();
            Ok(jobs)
        });
        let Some(planned) = planned else { return };
        let merged = planned.and_then(|jobs| jobs.into_iter().map(Job::run).collect());
        let tidied = self.with_same_vm(runner, |vm| {
            vm.schedule.tidying = false;
            vm.merging.clear();
            let applied = merged.and_then(|merged| vm.apply_merges(merged)).inspect_err(|_| vm.prune(folder));
            vm.schedule_recheck();
            applied
        });
        tidied.unwrap_or(Ok(())).unwrap_or_else(warn);
    }

    /// Runs `action` only if the VM still has this runner. A reboot makes another VM, and removes this
    /// merge's files from the folder.
    fn with_same_vm<T>(&self, runner: u32, action: impl FnOnce(&mut Vm) -> T) -> Option<T> {
        self.with_vm(|vm| Ok((vm.runner.pid() == runner).then(|| action(vm)))).ok().flatten()
    }
}
