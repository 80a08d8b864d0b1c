//! The secrets' values.

use ramet_protocol::api::Secret;
use ramet_protocol::limits::{MAX_FORMER_SECRET_HASHES, MAX_SECRETS};
use rusqlite::{Connection, OptionalExtension};

use super::{Database, now, to_json};
use crate::error::{Error, Result};
use crate::mask::spellings;

/// Enough to recognize a value that is no longer stored.
#[derive(Clone, PartialEq, Eq)]
pub struct FormerValue {
    pub bytes: usize,
    /// Of its bytes. It rules out most of a text without a hash.
    pub sum: u8,
    hash: [u8; 32],
}

impl FormerValue {
    pub fn of(value: &str) -> Self {
        let sum = value.bytes().fold(0, u8::wrapping_add);
        Self { bytes: value.len(), sum, hash: blake3::hash(value.as_bytes()).into() }
    }
}

impl Database {
    pub fn secrets(&self) -> Result<Vec<Secret>> {
        self.rows("SELECT name, updated_at FROM secrets ORDER BY name", [], |row| {
            Ok(Secret { name: row.get(0)?, updated_at: row.get(1)? })
        })
    }

    pub fn secret_value(&self, name: &str) -> Result<Option<String>> {
        Ok(self.rows("SELECT value FROM secrets WHERE name = ?", [name], |row| row.get(0))?.pop())
    }

    /// Of all these secrets, the shortest first.
    pub fn former_values(&self, names: &[String]) -> Result<Vec<FormerValue>> {
        let query =
            "SELECT bytes, sum, hash FROM former_secrets WHERE name IN (SELECT value FROM json_each(?))
                     ORDER BY bytes";
        self.rows(query, [to_json(&names)?], |row| {
            Ok(FormerValue { bytes: row.get(0)?, sum: row.get(1)?, hash: row.get(2)? })
        })
    }

    pub fn set_secret(&self, name: &str, value: &str) -> Result<Secret> {
        self.write(|connection| {
            let count = "SELECT count(*) FROM secrets WHERE name != ?";
            if connection.query_row(count, [name], |row| row.get::<_, usize>(0))? >= MAX_SECRETS {
                return Err(Error::bad_request(format!("there can be at most {MAX_SECRETS} secrets")));
            }
            retire(connection, name)?;
            let updated_at = now();
            connection.execute("INSERT INTO secrets VALUES (?, ?, ?)", [name, value, &updated_at])?;
            Ok(Secret { name: name.to_owned(), updated_at })
        })
    }

    /// Returns whether there was one.
    pub fn delete_secret(&self, name: &str) -> Result<bool> {
        self.write_urgently(|connection| retire(connection, name))
    }
}

/// Removes a secret, and keeps the hashes of its value. Returns whether there was one.
fn retire(connection: &Connection, name: &str) -> Result<bool> {
    let remove = "DELETE FROM secrets WHERE name = ? RETURNING value";
    let Some(value) = connection.query_row(remove, [name], |row| row.get::<_, String>(0)).optional()? else {
        return Ok(false);
    };
    let add = "REPLACE INTO former_secrets (name, bytes, sum, hash) VALUES (?, ?, ?, ?)";
    for FormerValue { bytes, sum, hash } in spellings(&value).iter().map(|spelling| FormerValue::of(spelling))
    {
        connection.prepare_cached(add)?.execute((name, bytes, sum, hash))?;
    }
    let forget = "DELETE FROM former_secrets WHERE position IN
                  (SELECT position FROM former_secrets WHERE name = ? ORDER BY position DESC LIMIT -1 OFFSET ?)";
    connection.execute(forget, (name, MAX_FORMER_SECRET_HASHES))?;
    Ok(true)
}
