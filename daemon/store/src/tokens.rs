//! Tokens, of which only hashes are kept. One that has expired can only be revoked.

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Grant, Identity};
use ramet_protocol::limits::MAX_TOKENS;
use rusqlite::{Connection, Row};

use crate::database::Database;
use crate::identities;
use crate::revocations::revoke;

#[derive(Clone, Debug)]
pub struct TokenRecord {
    pub id: String,
    pub identity: String,
    pub hash: String,
    pub created_at: String,
    /// In Unix ms.
    pub expires_at: Option<u64>,
}

impl Database {
    /// With `own_grants`, its identity is made too.
    pub fn add_token(&self, token: &TokenRecord, own_grants: Option<&[Grant]>) -> Result<()> {
        self.write(|connection| {
            set_expired_aside(connection)?;
            // What an earlier try of this request made has reached nobody.
            connection.execute("DELETE FROM tokens WHERE id = ?", [&token.id])?;
            let count: usize = connection.query_row("SELECT count(*) FROM tokens", [], |row| row.get(0))?;
            if count >= MAX_TOKENS {
                return Err(Error::bad_request(format!("there can be at most {MAX_TOKENS} tokens")));
            }
            if let Some(grants) = own_grants {
                identities::add(connection, &Identity { id: token.identity.clone(), managed: true })?;
                grants.iter().try_for_each(|grant| identities::set_grant(connection, grant).map(drop))?;
            }
            identities::check(connection, &token.identity)?;
            connection.execute(
                "INSERT INTO tokens (id, identity, hash, created_at, expires_at) VALUES (?, ?, ?, ?, ?)",
                (&token.id, &token.identity, &token.hash, &token.created_at, token.expires_at),
            )?;
            Ok(())
        })
    }

    pub fn token(&self, hash: &str) -> Result<Option<TokenRecord>> {
        let query = "SELECT * FROM tokens WHERE hash = ? AND coalesce(expires_at > ?, 1)";
        Ok(self.rows(query, (hash, unix_millis()), read)?.pop())
    }

    /// Of one identity, or of all.
    pub fn tokens(&self, identity: Option<&str>) -> Result<Vec<TokenRecord>> {
        let query = "SELECT * FROM tokens WHERE coalesce(identity = ?, 1) AND coalesce(expires_at > ?, 1)
                     ORDER BY position";
        self.rows(query, (identity, unix_millis()), read)
    }

    /// The one with this id or hash. Returns whether there was one.
    pub fn delete_token(&self, id: &str, hash: &str, identity: Option<&str>) -> Result<bool> {
        let condition = "(id = ? OR hash = ?) AND coalesce(identity = ?, 1)";
        let params = (id, hash, identity);
        self.write_urgently(|connection| {
            Ok(revoke(connection, "tokens", condition, params)?
                || revoke(connection, "expired_tokens", condition, params)?)
        })
    }
}

/// As many of them are remembered as there can be tokens.
fn set_expired_aside(connection: &Connection) -> Result<()> {
    let now = unix_millis();
    let copy = "INSERT INTO expired_tokens (id, identity, hash) SELECT id, identity, hash FROM tokens WHERE expires_at <= ?";
    connection.execute(copy, [now])?;
    connection.execute("DELETE FROM tokens WHERE expires_at <= ?", [now])?;
    let trim = "DELETE FROM expired_tokens WHERE position <= (SELECT max(position) FROM expired_tokens) - ?";
    connection.execute(trim, [MAX_TOKENS])?;
    Ok(())
}

fn read(row: &Row) -> rusqlite::Result<TokenRecord> {
    Ok(TokenRecord {
        id: row.get("id")?,
        identity: row.get("identity")?,
        hash: row.get("hash")?,
        created_at: row.get("created_at")?,
        expires_at: row.get("expires_at")?,
    })
}
