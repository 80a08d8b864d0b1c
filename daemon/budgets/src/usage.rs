//! Charging one process to its VM's budget.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_machine::Vmm;
use ramet_machine::meter::Budgeted;
use ramet_protocol::agent::CallId;
use ramet_protocol::amount::Money;
use ramet_protocol::api::{BudgetKind, Event, VmId};
use ramet_protocol::net::counter;
use ramet_protocol::vmm::{EARLIER_NETWORK_BYTES, Status};
use ramet_store::VmRecord;
use ramet_store::ledger::{Consumption, Mark, Reached, Reading};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::account::{Account, Reservation, Save, refusal};
use crate::network::allot_to_ports;

pub struct ProcessUsage {
    pub(crate) account: Arc<Account>,
    pub(crate) vm: VmId,
    label: String,
    folder: String,
    pid: u32,
    size: Consumption,
    charged: Mutex<Charged>,
}

/// How far running time and port traffic have been charged. No later daemon could read these from the
/// process.
struct Charged {
    until: Instant,
    port_bytes: u64,
}

impl ProcessUsage {
    /// A process that is older than its budget is charged from now on, and any other from its start.
    pub fn open(account: Arc<Account>, vm: &VmRecord, vmm: &Vmm, is_older: bool) -> Arc<Self> {
        let pid = vmm.pid;
        let port_bytes = vmm.meter.port_bytes();
        let now = unix_millis();
        account.write(Save::Now, |state| {
            let reading = (!is_older).then(Reading::default);
            let mut mark = Mark { vm: vm.id.clone(), pid, unix_millis: now, reading, paused: false };
            // It ran on while no daemon did.
            if let Some(old) = state.ledger.marks.remove(&vm.folder).filter(|old| old.pid == pid) {
                state.ledger.charge(time_since(&old, now, vm), &account.budgets.rates);
                mark = Mark { unix_millis: now, ..old };
            }
            state.ledger.marks.insert(vm.folder.clone(), mark);
        });
        locked(&account.shares).enter(pid);
        let usage = Arc::new(Self {
            account,
            vm: vm.id.clone(),
            label: vm.label().to_owned(),
            folder: vm.folder.clone(),
            pid,
            size: size(vm),
            charged: Mutex::new(Charged { until: Instant::now(), port_bytes }),
        });
        vmm.meter.budget.get_or_init(|| usage.clone());
        allot_to_ports(vmm, &usage);
        usage
    }

    fn charge_reading(&self, reading: Option<Reading>, port_bytes: u64) {
        let mut charged = locked(&self.charged);
        let millis = charged.until.elapsed().as_millis() as u64;
        charged.until += Duration::from_millis(millis);
        let through_ports = port_bytes.saturating_sub(charged.port_bytes);
        charged.port_bytes += through_ports;
        self.account.write(if through_ports > 0 { Save::Now } else { Save::Soon }, |state| {
            let Some(mark) = state.ledger.marks.get_mut(&self.folder).filter(|mark| mark.pid == self.pid)
            else {
                return;
            };
            mark.unix_millis = unix_millis();
            let (cpu_millis, through_device) = reading.map_or((0, 0), |reading| mark.advance(reading));
            let running_millis = if mark.paused { 0 } else { millis };
            let network_bytes = through_device.saturating_add(through_ports);
            let used = Consumption { running_millis, cpu_millis, network_bytes, ..self.size };
            state.ledger.charge(used, &self.account.budgets.rates);
        });
    }

    /// For a process that has ended. Call it before its VM can have another.
    pub fn close(&self, port_bytes: u64) {
        self.charge_reading(None, port_bytes);
        self.account.write(Save::Now, |state| state.ledger.marks.retain(|_, mark| mark.pid != self.pid));
        locked(&self.account.shares).leave(self.pid);
    }

    pub(crate) fn charged_port_bytes(&self) -> u64 {
        locked(&self.charged).port_bytes
    }

    /// Record it before the guest is paused, so that no daemon's death leaves that paused for good.
    pub fn set_paused(&self, paused: bool) {
        self.account.write(Save::Now, |state| {
            if let Some(mark) = state.ledger.marks.get_mut(&self.folder) {
                mark.paused = paused;
            }
        });
    }

    pub fn spend(&self, call: CallId, amount: Money, event: Option<Event>) {
        self.account.spend(&self.vm, call, amount, event);
    }

    /// Goes on reading the process's use, and handing it shares of the network, for as long as it is awaited.
    pub async fn follow(&self, vmm: &Arc<Vmm>) {
        crate::network::count(vmm, self).await
    }

    /// Subscribes to the limit that has been reached, if any.
    pub fn reached(&self) -> watch::Receiver<Option<Reached>> {
        self.account.reached.subscribe()
    }

    /// If the budget is used up, says so in this VM's history, once.
    pub fn announce_if_reached(&self) {
        self.account.announce_if_reached(&self.vm);
    }

    pub async fn save_durably(&self) -> Result<()> {
        self.account.save_durably().await
    }

    pub fn reserve_command(&self) -> Result<Reservation> {
        if let Some(refusal) = self.overdue() {
            return Err(refusal);
        }
        self.account.reserve(&self.vm, &self.label, BudgetKind::Commands, 1)
    }
}

impl Budgeted for ProcessUsage {
    fn charge(&self, runner: Option<(&Status, u64)>, port_bytes: u64) {
        let reading = runner.and_then(|(status, cpu_millis)| {
            let earlier_bytes = status.counters.get(EARLIER_NETWORK_BYTES).copied().unwrap_or(0);
            Some(Reading {
                runner: status.runner_pid?,
                cpu_millis,
                network_bytes: device_bytes(status),
                earlier_bytes,
            })
        });
        self.charge_reading(reading, port_bytes);
    }

    fn charge_last(&self, network_bytes: Option<u64>, port_bytes: u64) {
        self.charge_reading(
            network_bytes.map(|earlier_bytes| Reading { earlier_bytes, ..Reading::default() }),
            0,
        );
        self.close(port_bytes);
    }

    fn is_paused(&self) -> bool {
        self.account.read(|ledger| ledger.marks.get(&self.folder).is_some_and(|mark| mark.paused))
    }

    fn overdue(&self) -> Option<Error> {
        let reached = (*self.account.reached.borrow())?;
        let is_over = reached.deadline <= unix_millis() || self.is_paused();
        is_over.then(|| refusal(&reached.reason(), &self.label, reached.kind))
    }
}

fn size(vm: &VmRecord) -> Consumption {
    Consumption { cpus: vm.settings.cpus, memory_bytes: vm.settings.memory_bytes, ..Consumption::default() }
}

pub(crate) fn time_since(mark: &Mark, now: u64, vm: &VmRecord) -> Consumption {
    Consumption {
        running_millis: if mark.paused { 0 } else { now.saturating_sub(mark.unix_millis) },
        ..size(vm)
    }
}

pub(crate) fn device_bytes(status: &Status) -> u64 {
    let counts = [counter::SENT_BYTES, counter::RECEIVED_BYTES].map(|name| status.counters.get(name));
    counts.into_iter().flatten().fold(0, |sum, count| sum.saturating_add(*count))
}
