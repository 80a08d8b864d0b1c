//! The ids of the tokens, SSH keys, identities and grants that were revoked.
//!
//! They are kept for good, since a snapshot of any age may hold processes that one of them started.

use ramet_base::error::Result;
use rusqlite::{Connection, Params};

use crate::database::Database;

impl Database {
    pub fn is_any_revoked(&self, ids: [&str; 3]) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM revocations WHERE id IN (?, ?, ?)", ids, |_| Ok(()))?.is_empty())
    }
}

/// Deletes the rows of `table` that meet `condition`, and records their ids. Returns whether there were any.
pub(crate) fn revoke(
    connection: &Connection,
    table: &str,
    condition: &str,
    params: impl Params + Copy,
) -> Result<bool> {
    connection.execute(
        &format!("INSERT OR IGNORE INTO revocations SELECT id FROM {table} WHERE {condition}"),
        params,
    )?;
    Ok(connection.execute(&format!("DELETE FROM {table} WHERE {condition}"), params)? > 0)
}

#[cfg(test)]
mod tests {
    use ramet_protocol::api::Identity;

    use super::*;

    #[test]
    fn a_revocation_may_use_the_last_of_the_reserve() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let id = "identity";
        database.add_identity(&Identity { id: id.into(), managed: false }).unwrap();
        // So that the revocation is one of those that need a new page.
        let grow = "CREATE TABLE padding (bytes);
                    CREATE TRIGGER pad AFTER INSERT ON revocations
                    BEGIN INSERT INTO padding VALUES (zeroblob(100000)); END";
        database.lock().execute_batch(grow).unwrap();
        (0..8).for_each(|_| database.give_up_some_reserve());
        database.delete_identity(id).unwrap();
        assert!(database.is_any_revoked([id; 3]).unwrap());
    }
}
