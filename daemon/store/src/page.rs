//! One page of a list. It costs the same however many rows come before it.

use ramet_base::error::Result;
use rusqlite::types::Value;
use rusqlite::{Connection, Row, params_from_iter};

use crate::database::Database;

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// The position that the page before ended at.
    pub after: i64,
    /// Nothing for all.
    pub limit: Option<u32>,
    /// It has every one of these.
    pub labels: Vec<(String, String)>,
}

pub struct Page<T> {
    pub entries: Vec<T>,
    /// What to pass as [`Wanted::after`], if more follow.
    pub next: Option<i64>,
}

impl Wanted {
    pub(crate) fn label_params(&self) -> impl Iterator<Item = Value> {
        self.labels.iter().flat_map(|(key, value)| [key.clone().into(), value.clone().into()])
    }
}

impl Database {
    /// `query` ends within its `WHERE`, and `position` is the column to go by.
    pub(crate) fn page<T>(
        &self,
        query: &str,
        position: &str,
        params: impl Iterator<Item = Value>,
        wanted: &Wanted,
        read: fn(&Row) -> rusqlite::Result<T>,
    ) -> Result<Page<T>> {
        let query = format!("{query} AND {position} > ? ORDER BY {position} LIMIT ?");
        let one_more = wanted.limit.map_or(-1, |limit| i64::from(limit) + 1);
        let params = params_from_iter(params.chain([wanted.after.into(), one_more.into()]));
        let mut rows = self.rows(&query, params, |row| Ok((row.get("position")?, read(row)?)))?;
        let has_more = rows.len() as i64 == one_more && rows.pop().is_some();
        let next = rows.last().filter(|_| has_more).map(|(position, _)| *position);
        Ok(Page { entries: rows.into_iter().map(|(_, entry)| entry).collect(), next })
    }
}

pub(crate) fn next_position(connection: &Connection, table: &str) -> Result<i64> {
    let update = "UPDATE positions SET last = last + 1 WHERE name = ? RETURNING last";
    Ok(connection.prepare_cached(update)?.query_row([table], |row| row.get(0))?)
}
