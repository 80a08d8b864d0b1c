//! The checks of names, paths and variables that every part of a spec shares.

use std::collections::{BTreeMap, BTreeSet};

use ramet_protocol::limits::MAX_VM_ENV_BYTES;

use crate::{Error, Result};

const SUMMARY_CHARS: usize = 72;
/// Linux's limit on a path, including the final zero byte.
const PATH_MAX: usize = 4096;
/// What `useradd` takes.
const ACCOUNT_NAME_BYTES: usize = 32;

/// The start of the first line.
pub fn summary(text: &str) -> String {
    let text = text.trim();
    let start: String = text.chars().take_while(|c| !c.is_control()).take(SUMMARY_CHARS).collect();
    if start.len() < text.len() { format!("{start} ...") } else { start }
}

/// Whether it is ASCII letters, digits and `others`, and could not be taken for an option.
pub fn is_word(text: &str, others: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

/// The name or number of a user or group.
pub fn account(name: &str) -> Result<&str> {
    if is_word(name, "_.-") && !name.starts_with('.') && name.len() <= ACCOUNT_NAME_BYTES {
        return Ok(name);
    }
    Err(Error::bad(format!(
        "{name:?} cannot name a user or group: a name has 1 to {ACCOUNT_NAME_BYTES} ASCII letters, digits, or any of _.-"
    )))
}

/// The parts of `USER[:GROUP]`.
pub fn owner(text: &str) -> Result<(&str, Option<&str>)> {
    match text.split_once(':') {
        Some((user, group)) => Ok((account(user)?, Some(account(group)?))),
        None => Ok((account(text)?, None)),
    }
}

/// `USER[:GROUP]` as `chown` must be given it, so that a named user's own group is the default.
pub fn for_chown(text: &str) -> Result<String> {
    match owner(text)? {
        (user, None) if user.parse::<u32>().is_err() => Ok(format!("{user}:")),
        _ => Ok(text.to_owned()),
    }
}

/// The one spelling of a path in the guest. A relative one starts at `workdir`.
pub fn path(text: &str, workdir: Option<&str>) -> Result<String> {
    let bad = |fault: &str| Err(Error::bad(format!("the path {text:?} {fault}")));
    let start = match workdir {
        _ if text.is_empty() || text.contains('\0') => return bad("is empty or has a zero byte"),
        _ if text.len() >= PATH_MAX => {
            return Err(Error::bad(format!("the path {:?} is too long", summary(text))));
        }
        _ if text.starts_with('/') => "",
        _ if text.starts_with('~') => return bad("starts with ~; write the home directory out"),
        Some(workdir) => workdir,
        None => return bad("is relative, and there is no workdir for it to start at"),
    };
    let mut parts = Vec::new();
    for part in start.split('/').chain(text.split('/')).filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." {
            parts.push(part);
        } else if parts.pop().is_none() {
            return bad("leaves the root");
        }
    }
    let path = format!("/{}", parts.join("/"));
    if path.len() >= PATH_MAX { bad("is too long") } else { Ok(path) }
}

pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    if env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_VM_ENV_BYTES {
        return Err(Error::bad(format!("env is over {MAX_VM_ENV_BYTES} bytes")));
    }
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => Err(Error::bad(format!(
            "env cannot hold {name:?}: a name is not empty and has no '=', and nothing has a zero byte"
        ))),
        None => Ok(()),
    }
}

/// The first value that is there twice.
pub fn repeated<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = BTreeSet::new();
    values.into_iter().find(|value| !seen.insert(*value))
}
