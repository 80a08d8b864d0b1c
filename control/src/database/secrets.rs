//! The secrets' values.

use ramet_protocol::api::Secret;
use ramet_protocol::limits::MAX_SECRETS;

use super::{Database, now};
use crate::error::{Error, Result};

impl Database {
    pub fn secrets(&self) -> Result<Vec<Secret>> {
        self.rows("SELECT name, updated_at FROM secrets ORDER BY name", [], |row| {
            Ok(Secret { name: row.get(0)?, updated_at: row.get(1)? })
        })
    }

    pub fn secret_value(&self, name: &str) -> Result<Option<String>> {
        Ok(self.rows("SELECT value FROM secrets WHERE name = ?", [name], |row| row.get(0))?.pop())
    }

    pub fn set_secret(&self, name: &str, value: &str) -> Result<Secret> {
        self.write(|connection| {
            let count = "SELECT count(*) FROM secrets WHERE name != ?";
            if connection.query_row(count, [name], |row| row.get::<_, usize>(0))? >= MAX_SECRETS {
                return Err(Error::bad_request(format!("there can be at most {MAX_SECRETS} secrets")));
            }
            let updated_at = now();
            connection.execute("REPLACE INTO secrets VALUES (?, ?, ?)", [name, value, &updated_at])?;
            Ok(Secret { name: name.to_owned(), updated_at })
        })
    }

    /// Returns whether there was one.
    pub fn delete_secret(&self, name: &str) -> Result<bool> {
        self.write(|connection| Ok(connection.execute("DELETE FROM secrets WHERE name = ?", [name])? > 0))
    }
}
