//! Identities and their grants.

use ramet_base::actor::OPERATOR;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, Grant, GrantList, Identity, IdentityList};
use ramet_protocol::limits::MAX_IDENTITIES;
use rusqlite::{Connection, Row};

use crate::columns::{from_json, parsed, to_json};
use crate::database::Database;
use crate::revocations::revoke;

impl Database {
    pub fn add_identity(&self, identity: &Identity) -> Result<()> {
        self.write(|connection| add(connection, identity))
    }

    pub fn check_identity(&self, id: &str) -> Result<()> {
        self.write(|connection| check(connection, id))
    }

    pub fn identities(&self, managed_too: bool, limit: Option<u32>, offset: u32) -> Result<IdentityList> {
        let query = "SELECT * FROM identities WHERE ? OR NOT managed ORDER BY position LIMIT ? OFFSET ?";
        let identities = self.rows(query, (managed_too, limit.map_or(-1, i64::from), offset), |row| {
            Ok(Identity { id: row.get("id")?, managed: row.get("managed")? })
        })?;
        let count = "SELECT count(*) FROM identities WHERE ? OR NOT managed";
        let total = self.rows(count, [managed_too], |row| row.get(0))?.pop().unwrap_or(0);
        Ok(IdentityList { identities, offset, total })
    }

    /// Also deletes its grants, tokens and keys.
    pub fn delete_identity(&self, id: &str) -> Result<()> {
        self.write_urgently(|connection| {
            check(connection, id)?;
            revoke(connection, "identities", "id = ?", [id]).map(drop)
        })
    }

    /// Of a grant that is there already, this changes only the users.
    pub fn set_grant(&self, grant: &Grant) -> Result<Grant> {
        self.write(|connection| set_grant(connection, grant))
    }

    pub fn grant(&self, identity: &str, vm_id: &str) -> Result<Option<Grant>> {
        let query = "SELECT * FROM grants WHERE identity = ? AND vm_id = ?";
        Ok(self.rows(query, [identity, vm_id], read_grant)?.pop())
    }

    pub fn grant_by_id(&self, identity: &str, id: &str) -> Result<Option<Grant>> {
        Ok(self.rows("SELECT * FROM grants WHERE identity = ? AND id = ?", [identity, id], read_grant)?.pop())
    }

    pub fn grants(&self, identity: &str, limit: Option<u32>, offset: u32) -> Result<GrantList> {
        let query = "SELECT * FROM grants WHERE identity = ? ORDER BY position LIMIT ? OFFSET ?";
        let permissions = self.rows(query, (identity, limit.map_or(-1, i64::from), offset), read_grant)?;
        let count = "SELECT count(*) FROM grants WHERE identity = ?";
        let total = self.rows(count, [identity], |row| row.get(0))?.pop().unwrap_or(0);
        Ok(GrantList { permissions, offset, total })
    }

    pub fn delete_grant(&self, grant: &Grant) -> Result<()> {
        let key = [&grant.identity_id, grant.vm_id.as_str()];
        self.write_urgently(|connection| {
            revoke(connection, "grants", "identity = ? AND vm_id = ?", key).map(drop)
        })
    }
}

pub(crate) fn add(connection: &Connection, identity: &Identity) -> Result<()> {
    let count: usize = connection.query_row("SELECT count(*) FROM identities", [], |row| row.get(0))?;
    if count >= MAX_IDENTITIES {
        return Err(Error::bad_request(format!("there can be at most {MAX_IDENTITIES} identities")));
    }
    // A retried request brings the same id.
    let insert = "INSERT OR IGNORE INTO identities (id, managed) VALUES (?, ?)";
    Ok(connection.execute(insert, (&identity.id, identity.managed)).map(drop)?)
}

pub(crate) fn check(connection: &Connection, id: &str) -> Result<()> {
    if connection.prepare_cached("SELECT 1 FROM identities WHERE id = ?")?.exists([id])? {
        return Ok(());
    }
    Err(Error::new(Code::NotFound, format!("there is no identity {id:?}")))
}

pub(crate) fn set_grant(connection: &Connection, grant: &Grant) -> Result<Grant> {
    check(connection, &grant.identity_id)?;
    let upsert = "INSERT INTO grants (id, identity, vm_id, users, granted_at) VALUES (?, ?, ?, ?, ?)
                  ON CONFLICT DO UPDATE SET users = excluded.users RETURNING *";
    let users = to_json(&grant.allowed_users)?;
    let values = [&grant.id, &grant.identity_id, grant.vm_id.as_str(), &users, &grant.granted_at];
    Ok(connection.prepare_cached(upsert)?.query_row(values, read_grant)?)
}

fn read_grant(row: &Row) -> rusqlite::Result<Grant> {
    Ok(Grant {
        id: row.get("id")?,
        identity_id: row.get("identity")?,
        vm_id: parsed(row, "vm_id")?,
        allowed_users: from_json(row, "users")?,
        granted_at: row.get("granted_at")?,
        granted_by: OPERATOR.into(),
    })
}
