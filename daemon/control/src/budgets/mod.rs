//! Budgets: what a VM and its forks may use together.
//!
//! A budget is no part of a VM's record or settings, so no rollback or snapshot carries it. A VM
//! without one costs a look-up at each start, and nothing while it runs.

mod account;
mod book;
mod change;
mod shares;
mod tab;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use ramet_protocol::api::{Budget, BudgetKind, VmId};
use ramet_protocol::vmm::Allowance;

pub use account::{Budgets, Reservation};
pub use book::{Book, Rates, Statement};
pub use change::{change, give, take_in};
pub use tab::{Tab, close_unseen};

use crate::database::VmRecord;
use crate::error::Result;
use crate::vmm::Vmm;
use crate::{Daemon, log};

impl Daemon {
    pub(crate) fn describe_budget(&self, vm: &VmId) -> Option<Budget> {
        self.read_book(vm, |id, book| book.describe(id)).inspect_err(|error| log(error)).ok()?
    }

    pub(crate) fn budget_statement(&self, vm: &VmId) -> Result<Option<Statement>> {
        self.read_book(vm, |id, book| book.statement(id))
    }
}

/// Refuses a VM whose budget is used up.
pub fn check(daemon: &Daemon, vm: &VmRecord) -> Result<()> {
    match daemon.read_book(&vm.id, |_, book| book.reached())?.flatten() {
        Some(reached) => Err(account::refusal(&reached.reason(), vm.label(), reached.kind)),
        None => Ok(()),
    }
}

/// Nothing if the parent has no budget.
pub fn reserve_forks(daemon: &Arc<Daemon>, parent: &VmRecord, count: u32) -> Result<Option<Reservation>> {
    check(daemon, parent)?;
    let account = daemon.account(&parent.id)?;
    account
        .map(|account| account.reserve(&parent.id, parent.label(), BudgetKind::Forks, count.into()))
        .transpose()
}

/// For a process that holds no VM yet: its guest is to move no byte before it has its share.
pub async fn prepare(daemon: &Daemon, vm: &VmId, vmm: &Vmm) -> Result<()> {
    match daemon.read_book(vm, |_, book| book.network_left(&daemon.config.rates))?.flatten() {
        Some(_) => vmm.allow(Allowance { network_bytes: Some(0), runner_pid: None }).await,
        None => Ok(()),
    }
}

/// Charges a VM's new or adopted process to its budget, if it has one.
pub fn follow(daemon: &Arc<Daemon>, vm: &VmRecord, vmm: &Arc<Vmm>) {
    if let Err(error) = open_tab(daemon, vm, vmm, false) {
        log(format_args!("cannot read the budget of {}: {error}", vm.label()));
    }
}

fn open_tab(daemon: &Arc<Daemon>, vm: &VmRecord, vmm: &Arc<Vmm>, is_older: bool) -> Result<()> {
    let Some(account) = daemon.account(&vm.id)? else { return Ok(()) };
    let mut is_new = false;
    let tab = vmm.meter.tab.get_or_init(|| {
        is_new = true;
        Tab::open(account, vm, vmm.pid, vmm.meter.port_bytes(), is_older)
    });
    if is_new {
        watch::allot_to_ports(vmm, tab);
        tokio::spawn(watch::watch(vmm.clone()));
    }
    daemon.database.set_held(&vm.id, false)
}
