//! The ids of the tokens, SSH keys, identities and grants that were revoked.
//!
//! They are kept for good, since a snapshot of any age may hold processes that one of them started.

use rusqlite::{Connection, Params};

use super::Database;
use crate::error::Result;

impl Database {
    pub fn is_any_revoked(&self, ids: [&str; 3]) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM revocations WHERE id IN (?, ?, ?)", ids, |_| Ok(()))?.is_empty())
    }
}

/// Deletes the rows of `table` that meet `condition`, and records their ids. Returns whether there were any.
pub(super) fn revoke(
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
