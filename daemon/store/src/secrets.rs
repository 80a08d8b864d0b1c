//! Secrets. A VM's record holds only their names; the values are looked up for each command.

use std::collections::BTreeMap;

use ramet_base::clock::now;
use ramet_base::error::{Error, Result};
use ramet_base::mask::{FormerValue, spellings};
use ramet_protocol::api::{Code, Secret};
use ramet_protocol::limits::{
    MAX_FORMER_SECRET_HASHES, MAX_SECRET_BYTES, MAX_SECRET_NAME_BYTES, MAX_SECRETS,
};
use rusqlite::{Connection, OptionalExtension};

use crate::columns::to_json;
use crate::database::Database;

impl Database {
    /// One that was deleted is left out, so that its VMs go on working.
    pub fn secret_values(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        let mut values = BTreeMap::new();
        for name in names {
            values.extend(self.secret_value(name)?.map(|value| (name.clone(), value)));
        }
        Ok(values)
    }

    pub fn require_secret(&self, name: &str) -> Result<String> {
        check_name(name)?;
        self.secret_value(name)?.ok_or_else(|| {
            Error::bad_request(format!("there is no secret {name}; store it with `ramet secret set {name}`"))
        })
    }

    pub async fn store_secret(&self, name: &str, value: &str) -> Result<Secret> {
        check_name(name)?;
        if value.is_empty() || value.len() > MAX_SECRET_BYTES || value.contains('\0') {
            return Err(Error::bad_request(format!(
                "cannot set {name}: a secret has 1 to {MAX_SECRET_BYTES} bytes, and none of them is zero"
            )));
        }
        let secret = self.set_secret(name, value)?;
        self.sync().await?;
        Ok(secret)
    }

    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        check_name(name)?;
        if !self.delete_secret(name)? {
            let message = format!("there is no secret {name}; `ramet secret list` shows them");
            return Err(Error::new(Code::NotFound, message));
        }
        self.sync().await
    }

    pub fn secrets(&self) -> Result<Vec<Secret>> {
        self.rows("SELECT name, updated_at FROM secrets ORDER BY name", [], |row| {
            Ok(Secret { name: row.get(0)?, updated_at: row.get(1)? })
        })
    }

    fn secret_value(&self, name: &str) -> Result<Option<String>> {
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

    fn set_secret(&self, name: &str, value: &str) -> Result<Secret> {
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
    fn delete_secret(&self, name: &str) -> Result<bool> {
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

/// The error does not quote the name: a bad one is often `NAME=VALUE`, or the value itself.
fn check_name(name: &str) -> Result<()> {
    let is_variable = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_variable || name.len() > MAX_SECRET_NAME_BYTES {
        return Err(Error::bad_request(format!(
            "a secret's name is that of a variable: up to {MAX_SECRET_NAME_BYTES} letters, digits and \
             underscores, with no digit first"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_vm_gets_the_latest_value_and_outlives_the_secret() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let names = ["TOKEN".to_owned()];
        database.store_secret("TOKEN", "old").await.unwrap();
        database.store_secret("TOKEN", "new\nline").await.unwrap();
        assert_eq!(database.secret_values(&names).unwrap()["TOKEN"], "new\nline");
        database.remove_secret("TOKEN").await.unwrap();
        assert!(database.secret_values(&names).unwrap().is_empty());
        assert!(database.require_secret("TOKEN").unwrap_err().message.contains("no secret TOKEN"));
    }

    #[tokio::test]
    async fn a_refusal_never_repeats_what_may_be_a_value() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let long = "hunter2".repeat(MAX_SECRET_BYTES);
        for (name, value) in
            [("A=hunter2", "b"), ("1A", "b"), ("", "b"), ("A", ""), ("A", "hunter2\0"), ("A", &long)]
        {
            assert!(!database.store_secret(name, value).await.unwrap_err().message.contains("hunter2"));
        }
        assert_eq!(database.secrets().unwrap(), []);
    }
}
