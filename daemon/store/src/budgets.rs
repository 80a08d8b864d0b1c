//! Budgets, and which VMs share each. Triggers add forks and take deleted VMs out.

use ramet_base::error::Result;
use ramet_protocol::api::VmId;

use crate::columns::{from_json, parsed, to_json};
use crate::database::Database;
use crate::ledger::Ledger;

impl Database {
    /// The id of the budget that a VM shares.
    pub fn budget_of(&self, vm: &VmId) -> Result<Option<VmId>> {
        let query = "SELECT budget FROM budget_members WHERE vm = ?";
        Ok(self.rows(query, [vm.as_str()], |row| parsed(row, "budget"))?.pop())
    }

    pub fn ledger(&self, budget: &VmId) -> Result<Option<Ledger>> {
        let query = "SELECT book FROM budgets WHERE id = ?";
        Ok(self.rows(query, [budget.as_str()], |row| from_json(row, "book"))?.pop())
    }

    /// Gives a budget to a VM that exists and has none, and to those of its forks, and of theirs, that
    /// have none. Returns the VMs that got it.
    pub fn add_budget(&self, vm: &VmId, ledger: &Ledger) -> Result<Vec<VmId>> {
        let enrol = "WITH RECURSIVE family (id) AS (
                         SELECT id FROM vms WHERE id = ?1 AND id NOT IN (SELECT vm FROM budget_members)
                         UNION SELECT vms.id FROM vms JOIN family ON vms.parent_id = family.id
                         WHERE vms.id NOT IN (SELECT vm FROM budget_members))
                     INSERT INTO budget_members (vm, budget) SELECT id, ?1 FROM family RETURNING vm";
        self.write(|connection| {
            let mut statement = connection.prepare_cached(enrol)?;
            let members: Vec<VmId> =
                statement.query_map([vm.as_str()], |row| parsed(row, "vm"))?.collect::<Result<_, _>>()?;
            if !members.is_empty() {
                connection.execute(
                    "INSERT OR IGNORE INTO budgets VALUES (?, ?)",
                    [vm.as_str(), &to_json(ledger)?],
                )?;
            }
            Ok(members)
        })
    }

    /// Makes a VM that has no budget share this one, which is begun if need be. Returns how many share
    /// the VM's budget.
    pub fn join_budget(&self, vm: &VmId, budget: &VmId) -> Result<u64> {
        let count = "SELECT count(*) FROM budget_members
                     WHERE budget = (SELECT budget FROM budget_members WHERE vm = ?)";
        self.write(|connection| {
            let join = "INSERT OR IGNORE INTO budget_members (vm, budget) VALUES (?, ?)";
            if connection.execute(join, [vm.as_str(), budget.as_str()])? > 0 {
                connection.execute("INSERT OR IGNORE INTO budgets VALUES (?, '{}')", [budget.as_str()])?;
            }
            Ok(connection.query_row(count, [vm.as_str()], |row| row.get(0))?)
        })
    }

    pub fn save_ledger(&self, budget: &VmId, ledger: &Ledger) -> Result<()> {
        let update = "UPDATE budgets SET book = ? WHERE id = ?";
        let ledger = to_json(ledger)?;
        self.write(|connection| {
            Ok(connection.prepare_cached(update)?.execute([&ledger, budget.as_str()]).map(drop)?)
        })
    }

    /// A VM that is held sleeps only because its budget is used up, and is not evicted.
    pub fn set_held(&self, vm: &VmId, held: bool) -> Result<()> {
        let update = "UPDATE budget_members SET held = ?1 WHERE vm = ?2 AND held != ?1";
        self.write(|connection| {
            Ok(connection.prepare_cached(update)?.execute((held, vm.as_str())).map(drop)?)
        })
    }

    pub fn is_held(&self, vm: &VmId) -> Result<bool> {
        let query = "SELECT 1 FROM budget_members WHERE vm = ? AND held";
        Ok(!self.rows(query, [vm.as_str()], |_| Ok(()))?.is_empty())
    }

    pub fn held_vms(&self, budget: &VmId) -> Result<Vec<VmId>> {
        let query = "SELECT vm FROM budget_members WHERE budget = ? AND held = 1";
        self.rows(query, [budget.as_str()], |row| parsed(row, "vm"))
    }
}
