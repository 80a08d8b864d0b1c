//! What each branch or tag was last found to be.

use ramet_base::error::Result;
use ramet_protocol::fetch::Revision;

use crate::columns::{from_json, to_json};
use crate::database::Database;

impl Database {
    /// With when its lookup began, in Unix seconds. An empty `rev` is the default branch.
    pub fn revision(&self, url: &str, rev: &str) -> Result<Option<(Revision, u64)>> {
        let query = "SELECT revision, resolved_at FROM revisions WHERE url = ? AND rev = ?";
        Ok(self.rows(query, [url, rev], |row| Ok((from_json(row, "revision")?, row.get(1)?)))?.pop())
    }

    pub fn record_revision(&self, url: &str, rev: &str, revision: &Revision, at: u64) -> Result<()> {
        let row = (url, rev, to_json(revision)?, at);
        self.write(|connection| {
            Ok(connection.execute("REPLACE INTO revisions VALUES (?, ?, ?, ?)", row).map(drop)?)
        })
    }
}
