//! Charging one process to its VM's budget.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_protocol::agent::CallId;
use ramet_protocol::amount::Money;
use ramet_protocol::api::{BudgetKind, Event, VmId};
use ramet_protocol::net::counter;
use ramet_protocol::vmm::{EARLIER_NETWORK_BYTES, EXIT_FILE, Status};
use tokio::time::Instant;

use super::account::{Account, Reservation, Save, refusal};
use super::book::{Mark, Reading, Use};
use crate::database::{VmRecord, unix_millis};
use crate::error::{Error, Result};
use crate::locked;
use crate::turn::Turn;

pub struct Tab {
    pub(super) account: Arc<Account>,
    pub(super) vm: VmId,
    label: String,
    folder: String,
    pid: u32,
    size: Use,
    charged: Mutex<Charged>,
}

/// What no later daemon could read from the process.
struct Charged {
    until: Instant,
    port_bytes: u64,
}

impl Tab {
    /// A process that is older than its budget is charged from now on, and any other from its start.
    pub(super) fn open(
        account: Arc<Account>,
        vm: &VmRecord,
        pid: u32,
        port_bytes: u64,
        is_older: bool,
    ) -> Self {
        let now = unix_millis();
        account.write(Save::Now, |state| {
            let reading = (!is_older).then(Reading::default);
            let mut mark = Mark { vm: vm.id.clone(), pid, unix_millis: now, reading, paused: false };
            // It ran on while no daemon did.
            if let Some(old) = state.book.marks.remove(&vm.folder).filter(|old| old.pid == pid) {
                state.book.charge(time_since(&old, now, vm), &account.daemon.config.rates);
                mark = Mark { unix_millis: now, ..old };
            }
            state.book.marks.insert(vm.folder.clone(), mark);
        });
        locked(&account.shares).enter(pid);
        Self {
            account,
            vm: vm.id.clone(),
            label: vm.label().to_owned(),
            folder: vm.folder.clone(),
            pid,
            size: size(vm),
            charged: Mutex::new(Charged { until: Instant::now(), port_bytes }),
        }
    }

    /// Charges all that is new. Without a status, the rest of that follows with the next one.
    pub fn take_in(&self, status: Option<&Status>, port_bytes: u64) {
        self.charge(status.and_then(reading), port_bytes);
    }

    /// For a process that has ended, with all that it says its guest moved.
    pub fn take_in_last(&self, network_bytes: Option<u64>) {
        self.charge(network_bytes.map(|earlier_bytes| Reading { earlier_bytes, ..Reading::default() }), 0);
    }

    pub(super) fn charge(&self, reading: Option<Reading>, port_bytes: u64) {
        let mut charged = locked(&self.charged);
        let millis = charged.until.elapsed().as_millis() as u64;
        charged.until += Duration::from_millis(millis);
        let through_ports = port_bytes.saturating_sub(charged.port_bytes);
        charged.port_bytes += through_ports;
        self.account.write(if through_ports > 0 { Save::Now } else { Save::Soon }, |state| {
            let Some(mark) = state.book.marks.get_mut(&self.folder).filter(|mark| mark.pid == self.pid)
            else {
                return;
            };
            mark.unix_millis = unix_millis();
            let (cpu_millis, through_device) = reading.map_or((0, 0), |reading| mark.advance(reading));
            let running_millis = if mark.paused { 0 } else { millis };
            let network_bytes = through_device.saturating_add(through_ports);
            let used = Use { running_millis, cpu_millis, network_bytes, ..self.size };
            state.book.charge(used, &self.account.daemon.config.rates);
        });
    }

    /// For a process that has ended. Call it before its VM can have another.
    pub fn close(&self, port_bytes: u64) {
        self.charge(None, port_bytes);
        self.account.write(Save::Now, |state| state.book.marks.retain(|_, mark| mark.pid != self.pid));
        locked(&self.account.shares).leave(self.pid);
    }

    pub(super) fn charged_port_bytes(&self) -> u64 {
        locked(&self.charged).port_bytes
    }

    pub fn is_paused(&self) -> bool {
        self.account.read(|book| book.marks.get(&self.folder).is_some_and(|mark| mark.paused))
    }

    pub(super) fn set_paused(&self, paused: bool) {
        self.account.write(Save::Now, |state| {
            state.book.marks.get_mut(&self.folder).into_iter().for_each(|mark| mark.paused = paused);
        });
    }

    /// What a request is told once the grace period is over.
    pub fn overdue(&self) -> Option<Error> {
        let reached = (*self.account.reached.borrow())?;
        let is_over = reached.deadline <= unix_millis() || self.is_paused();
        is_over.then(|| refusal(&reached.reason(), &self.label, reached.kind))
    }

    pub fn spend(&self, call: CallId, amount: Money, event: Option<Event>) {
        self.account.spend(&self.vm, call, amount, event);
    }

    pub async fn save_durably(&self) -> Result<()> {
        self.account.save_durably().await
    }

    pub fn reserve_command(&self) -> Result<Reservation> {
        self.overdue().map_or(Ok(()), Err)?;
        self.account.reserve(&self.vm, &self.label, BudgetKind::Commands, 1)
    }
}

/// For a process that ended while no daemon ran. Only how long it ran is known, and only if it said
/// when it ended.
pub fn close_unseen(turn: &Turn) -> Result<()> {
    let Some(account) = turn.daemon.account(&turn.vm.id)? else { return Ok(()) };
    let ended = fs::metadata(turn.dir().join(EXIT_FILE)).ok().filter(|file| file.len() > 0);
    let ended = ended.and_then(|file| file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok());
    account.write(Save::Now, |state| {
        if let Some((mark, ended)) = state.book.marks.remove(&turn.vm.folder).zip(ended) {
            state
                .book
                .charge(time_since(&mark, ended.as_millis() as u64, &turn.vm), &turn.daemon.config.rates);
        }
    });
    Ok(())
}

fn size(vm: &VmRecord) -> Use {
    Use { cpus: vm.settings.cpus, memory_bytes: vm.settings.memory_bytes, ..Use::default() }
}

fn time_since(mark: &Mark, now: u64, vm: &VmRecord) -> Use {
    Use { running_millis: if mark.paused { 0 } else { now.saturating_sub(mark.unix_millis) }, ..size(vm) }
}

pub(super) fn device_bytes(status: &Status) -> u64 {
    let counts = [counter::SENT_BYTES, counter::RECEIVED_BYTES].map(|name| status.counters.get(name));
    counts.into_iter().flatten().fold(0, |sum, count| sum.saturating_add(*count))
}

/// Nothing for a runner that is gone, whose status is older than that of the one after it.
fn reading(status: &Status) -> Option<Reading> {
    let runner = status.runner_pid?;
    let earlier_bytes = status.counters.get(EARLIER_NETWORK_BYTES).copied().unwrap_or(0);
    Some(Reading {
        runner,
        cpu_millis: cpu_millis(runner)?,
        network_bytes: device_bytes(status),
        earlier_bytes,
    })
}

/// Of all the threads that a process has had, in its guest and out of it: fields 14 and 15 in proc_pid_stat(5).
pub(super) fn cpu_millis(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = fields.map(|field| field.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}
