//! What guests' calls leave behind. A row is deleted with its VM, and none is added after that.

use ramet_base::error::Result;
use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::api::{VmId, VmProgress};
use ramet_protocol::limits::MAX_OPEN_CALLS;

use crate::columns::{from_json, to_json};
use crate::database::Database;

impl Database {
    pub fn answer(&self, vm: &VmId, call: CallId) -> Result<Option<Answer>> {
        let query = "SELECT answer FROM answers WHERE vm = ? AND call = ?";
        Ok(self.rows(query, (vm.as_str(), call.cast_signed()), |row| from_json(row, "answer"))?.pop())
    }

    pub fn add_answer(&self, vm: &VmId, call: CallId, answer: &Answer) -> Result<()> {
        let add = "INSERT INTO answers (vm, call, answer) SELECT id, ?2, ?3 FROM vms WHERE id = ?1";
        let forget = "DELETE FROM answers WHERE vm = ?1 AND position <=
                      (SELECT position FROM answers WHERE vm = ?1 ORDER BY position DESC LIMIT 1 OFFSET ?2)";
        self.write(|connection| {
            connection.prepare_cached(add)?.execute((vm.as_str(), call.cast_signed(), to_json(answer)?))?;
            Ok(connection.prepare_cached(forget)?.execute((vm.as_str(), MAX_OPEN_CALLS)).map(drop)?)
        })
    }

    pub fn progress(&self, vm: &VmId) -> Result<Option<VmProgress>> {
        let query = "SELECT report FROM progress WHERE vm = ?";
        Ok(self.rows(query, [vm.as_str()], |row| from_json(row, "report"))?.pop())
    }

    pub fn set_progress(&self, vm: &VmId, report: &VmProgress) -> Result<()> {
        let set = "INSERT OR REPLACE INTO progress (vm, report) SELECT id, ?2 FROM vms WHERE id = ?1";
        let values = (vm.as_str(), to_json(report)?);
        self.write(|connection| Ok(connection.prepare_cached(set)?.execute(values).map(drop)?))
    }
}
