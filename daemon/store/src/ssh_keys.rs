//! Public keys for SSH. Each comes without its grants.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Grant, Identity, SshKey};
use ramet_protocol::limits::MAX_SSH_KEYS;
use rusqlite::{OptionalExtension, Row};

use crate::database::Database;
use crate::identities;
use crate::revocations::revoke;

impl Database {
    /// With `own_grants`, its identity is made too. If its holder has it already, that one is returned.
    pub fn add_ssh_key(&self, key: SshKey, own_grants: Option<&[Grant]>) -> Result<SshKey> {
        self.write(|connection| {
            let same = "SELECT * FROM ssh_keys WHERE fingerprint = ? AND identity IS ?";
            if let Some(same) = connection.query_row(same, (&key.fingerprint, &key.identity_id), read).optional()? {
                return Ok(same);
            }
            let count: usize = connection.query_row("SELECT count(*) FROM ssh_keys", [], |row| row.get(0))?;
            if count >= MAX_SSH_KEYS {
                return Err(Error::bad_request(format!("there can be at most {MAX_SSH_KEYS} SSH keys")));
            }
            if let Some((id, grants)) = key.identity_id.clone().zip(own_grants) {
                identities::add(connection, &Identity { id, managed: true })?;
                grants.iter().try_for_each(|grant| identities::set_grant(connection, grant).map(drop))?;
            }
            if let Some(id) = &key.identity_id {
                identities::check(connection, id)?;
            }
            connection.execute(
                "INSERT INTO ssh_keys (id, identity, fingerprint, public_key, created_at) VALUES (?, ?, ?, ?, ?)",
                (&key.id, &key.identity_id, &key.fingerprint, &key.public_key, &key.created_at),
            )?;
            Ok(key)
        })
    }

    pub fn ssh_keys(&self) -> Result<Vec<SshKey>> {
        self.rows("SELECT * FROM ssh_keys ORDER BY position", [], read)
    }

    /// The operator's comes first.
    pub fn ssh_keys_with(&self, fingerprint: &str) -> Result<Vec<SshKey>> {
        let query = "SELECT * FROM ssh_keys WHERE fingerprint = ? ORDER BY identity IS NOT NULL, position";
        self.rows(query, [fingerprint], read)
    }

    pub fn has_ssh_key(&self, id: &str) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM ssh_keys WHERE id = ?", [id], |_| Ok(()))?.is_empty())
    }

    /// The one with this id, or all with this fingerprint. Returns whether there were any.
    pub fn delete_ssh_key(&self, name: &str) -> Result<bool> {
        self.write_urgently(|connection| {
            revoke(connection, "ssh_keys", "id = ?1 OR fingerprint = ?1", [name])
        })
    }
}

fn read(row: &Row) -> rusqlite::Result<SshKey> {
    Ok(SshKey {
        id: row.get("id")?,
        public_key: row.get("public_key")?,
        fingerprint: row.get("fingerprint")?,
        identity_id: row.get("identity")?,
        grants: None,
        created_at: row.get("created_at")?,
    })
}
