//! What the queries about VMs and about snapshots share.

use ramet_base::error::{Error, Result};
use ramet_protocol::limits::{MAX_LABELS, MAX_PAGE_ENTRIES};
use ramet_store::Wanted;
use serde::Deserialize;
use utoipa::IntoParams;

/// Few enough for SQLite to join.
const MAX_LABEL_FILTERS: usize = MAX_LABELS / 4;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Deletion {
    /// Never rebuild it, even if it asked to be recreated.
    pub forget: Option<bool>,
}

pub fn wanted(limit: Option<u32>, cursor: Option<&str>, labels: &[String]) -> Result<Wanted> {
    if let Some(limit) = limit.filter(|limit| !(1..=MAX_PAGE_ENTRIES).contains(limit)) {
        return Err(Error::bad_request(format!("a limit is 1 to {MAX_PAGE_ENTRIES}, not {limit}")));
    }
    if labels.len() > MAX_LABEL_FILTERS {
        return Err(Error::bad_request(format!("a list is filtered by at most {MAX_LABEL_FILTERS} labels")));
    }
    let after = cursor.map_or(Ok(0), str::parse);
    let split = |label: &String| match label.split_once('=') {
        Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
        None => Err(Error::bad_request(format!("write the label {label:?} as NAME=VALUE"))),
    };
    Ok(Wanted {
        after: after
            .map_err(|_| Error::bad_request("the cursor is not one that a list gave as nextCursor"))?,
        limit,
        labels: labels.iter().map(split).collect::<Result<_>>()?,
    })
}
