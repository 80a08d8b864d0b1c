//! Finding a VM's budget, changing it, and asking what it allows.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use ramet_base::clock::unix_millis;
use ramet_base::config::Rates;
use ramet_base::error::Result;
use ramet_base::locked;
use ramet_journal::Journal;
use ramet_machine::Vmm;
use ramet_protocol::api::{Budget, BudgetKind, ChangeBudget, Event, VmId};
use ramet_protocol::vmm::{Allowance, EXIT_FILE};
use ramet_store::ledger::{Ledger, Statement};
use ramet_store::{Database, Urgency, VmRecord};
use tracing::warn;

use crate::account::{Account, Reservation, Save, refusal};
use crate::usage::time_since;

pub struct Budgets {
    pub(crate) database: Arc<Database>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) rates: Rates,
    open: Mutex<HashMap<VmId, Weak<Account>>>,
    /// The accounts that could not be stored. They are kept open, since their use is recorded nowhere else.
    pub(crate) unsaved: Mutex<HashMap<VmId, Arc<Account>>>,
}

impl Budgets {
    pub fn new(database: Arc<Database>, journal: Arc<Journal>, rates: Rates) -> Arc<Self> {
        Arc::new(Self { database, journal, rates, open: Mutex::default(), unsaved: Mutex::default() })
    }

    pub fn describe(&self, vm: &VmId) -> Option<Budget> {
        self.read_ledger(vm, |id, ledger| ledger.describe(id)).inspect_err(|error| warn!("{error}")).ok()?
    }

    /// What goes with the VM to another host.
    pub fn statement(&self, vm: &VmId) -> Result<Option<Statement>> {
        self.read_ledger(vm, |id, ledger| ledger.statement(id))
    }

    /// Refuses a VM whose budget is used up.
    pub fn check(&self, vm: &VmRecord) -> Result<()> {
        match self.read_ledger(&vm.id, |_, ledger| ledger.reached())?.flatten() {
            Some(reached) => Err(refusal(&reached.reason(), vm.label(), reached.kind)),
            None => Ok(()),
        }
    }

    /// Nothing if the parent has no budget.
    pub fn reserve_forks(self: &Arc<Self>, parent: &VmRecord, count: u32) -> Result<Option<Reservation>> {
        self.check(parent)?;
        let Some(account) = self.account(&parent.id)? else { return Ok(None) };
        account.reserve(&parent.id, parent.label(), BudgetKind::Forks, count.into()).map(Some)
    }

    /// For a process that holds no VM yet: its guest is to move no byte before it has its share.
    pub async fn prepare(&self, vm: &VmId, vmm: &Vmm) -> Result<()> {
        match self.read_ledger(vm, |_, ledger| ledger.network_left(&self.rates))?.flatten() {
            Some(_) => vmm.allow(Allowance { network_bytes: Some(0), runner_pid: None }).await,
            None => Ok(()),
        }
    }

    /// Gives a budget to a VM that has none, and stores `events` with it. Returns the VMs that now share it, which
    /// are none if the VM had one already or `limits` sets nothing.
    pub fn create(&self, vm: &VmId, limits: &ChangeBudget, events: &[Event]) -> Result<Vec<VmId>> {
        if !limits.sets_anything() {
            return Ok(Vec::new());
        }
        let mut ledger = Ledger::default();
        ledger.change(limits);
        ledger.settle(unix_millis());
        self.database.transaction(Urgency::Ordinary, || {
            let members = self.database.add_budget(vm, &ledger)?;
            self.journal.record(if members.is_empty() { &[] } else { events }, || Ok(members))
        })
    }

    /// Changes the VM's budget, if it has one, and stores `event` with that. Returns once it is on disk, with the
    /// VMs that the budget had put to sleep and that may now run again.
    pub async fn change(
        self: &Arc<Self>,
        vm: &VmId,
        change: &ChangeBudget,
        event: Option<Event>,
    ) -> Result<Vec<VmId>> {
        let Some(account) = self.account(vm)? else { return Ok(Vec::new()) };
        account.write_with(Save::Now, |state| (state.ledger.change(change), event));
        account.changed.send_replace(());
        account.announce_if_reached(vm);
        account.save_durably().await?;
        if account.reached.borrow().is_some() {
            return Ok(Vec::new());
        }
        self.database.held_vms(&account.id)
    }

    /// For a VM at rest that has come from another host. Where others here share its budget, their limits hold for
    /// it too.
    pub fn import(self: &Arc<Self>, vm: &VmId, theirs: &Statement) -> Result<()> {
        let is_only_member = self.database.join_budget(vm, &theirs.id)? == 1;
        if let Some(account) = self.account(vm)? {
            account.write(Save::Now, |state| state.ledger.take_in(theirs, is_only_member));
            account.changed.send_replace(());
        }
        Ok(())
    }

    /// For a process that ended while no daemon ran. Only how long it ran is known, and only if it said in its
    /// folder `dir` when it ended.
    pub fn close_unseen(self: &Arc<Self>, vm: &VmRecord, dir: &Path) -> Result<()> {
        let Some(account) = self.account(&vm.id)? else { return Ok(()) };
        let ended = fs::metadata(dir.join(EXIT_FILE)).ok().filter(|file| file.len() > 0);
        let ended = ended.and_then(|file| file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok());
        account.write(Save::Now, |state| {
            if let Some((mark, ended)) = state.ledger.marks.remove(&vm.folder).zip(ended) {
                state.ledger.charge(time_since(&mark, ended.as_millis() as u64, vm), &self.rates);
            }
        });
        Ok(())
    }

    /// Nothing if the VM has no budget.
    pub fn account(self: &Arc<Self>, vm: &VmId) -> Result<Option<Arc<Account>>> {
        let Some(id) = self.database.budget_of(vm)? else { return Ok(None) };
        let mut open = locked(&self.open);
        if let Some(account) = open.get(&id).and_then(Weak::upgrade) {
            return Ok(Some(account));
        }
        let Some(mut ledger) = self.database.ledger(&id)? else { return Ok(None) };
        // Drop the marks of folders that their VM no longer has. A daemon that died in a fork, a rollback or
        // a delete leaves those.
        ledger.marks.retain(|folder, mark| {
            self.database.vm(mark.vm.as_str()).map_or(true, |vm| vm.is_some_and(|vm| vm.folder == *folder))
        });
        let account = Account::new(id.clone(), self.clone(), ledger);
        open.retain(|_, account| account.strong_count() > 0);
        open.insert(id, Arc::downgrade(&account));
        Ok(Some(account))
    }

    /// Reads a VM's ledger without opening an account.
    fn read_ledger<T>(&self, vm: &VmId, read: impl FnOnce(&VmId, &Ledger) -> T) -> Result<Option<T>> {
        let Some(id) = self.database.budget_of(vm)? else { return Ok(None) };
        let open = locked(&self.open).get(&id).and_then(Weak::upgrade);
        Ok(match open {
            Some(account) => Some(account.read(|ledger| read(&id, ledger))),
            None => self.database.ledger(&id)?.map(|ledger| read(&id, &ledger)),
        })
    }
}
