//! Secrets. A VM's record holds only their names; the values are looked up for each command.

use std::collections::BTreeMap;

use ramet_protocol::api::{Code, Secret};
use ramet_protocol::limits::{MAX_SECRET_BYTES, MAX_SECRET_NAME_BYTES, MAX_VM_SECRETS};

use crate::Daemon;
use crate::error::{Error, Result};

/// One that was deleted is left out, so that its VMs go on working.
pub fn values(daemon: &Daemon, names: &[String]) -> Result<BTreeMap<String, String>> {
    let mut values = BTreeMap::new();
    for name in names {
        values.extend(daemon.database.secret_value(name)?.map(|value| (name.clone(), value)));
    }
    Ok(values)
}

pub fn value(daemon: &Daemon, name: &str) -> Result<String> {
    check_name(name)?;
    daemon.database.secret_value(name)?.ok_or_else(|| {
        Error::bad_request(format!("there is no secret {name}; store it with `ramet secret set {name}`"))
    })
}

/// Adds to the names of a VM's secrets.
pub fn add(held: &mut Vec<String>, names: &[String]) -> Result<()> {
    for name in names {
        if !held.contains(name) {
            held.push(name.clone());
        }
        if held.len() > MAX_VM_SECRETS {
            return Err(Error::bad_request(format!("a VM has at most {MAX_VM_SECRETS} secrets")));
        }
    }
    Ok(())
}

pub async fn set(daemon: &Daemon, name: &str, value: &str) -> Result<Secret> {
    check_name(name)?;
    if value.is_empty() || value.len() > MAX_SECRET_BYTES || value.contains('\0') {
        return Err(Error::bad_request(format!(
            "cannot set {name}: a secret has 1 to {MAX_SECRET_BYTES} bytes, and none of them is zero"
        )));
    }
    let secret = daemon.database.set_secret(name, value)?;
    daemon.database.sync().await?;
    Ok(secret)
}

pub async fn delete(daemon: &Daemon, name: &str) -> Result<()> {
    check_name(name)?;
    if !daemon.database.delete_secret(name)? {
        let message = format!("there is no secret {name}; `ramet secret list` shows them");
        return Err(Error::new(Code::NotFound, message));
    }
    daemon.database.sync().await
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
    use crate::ports::tests::daemon;

    #[tokio::test]
    async fn a_vm_gets_the_latest_value_and_outlives_the_secret() {
        let home = tempfile::tempdir().unwrap();
        let (daemon, names) = (daemon(&home), ["TOKEN".to_owned()]);
        set(&daemon, "TOKEN", "old").await.unwrap();
        set(&daemon, "TOKEN", "new\nline").await.unwrap();
        assert_eq!(values(&daemon, &names).unwrap()["TOKEN"], "new\nline");
        delete(&daemon, "TOKEN").await.unwrap();
        assert!(values(&daemon, &names).unwrap().is_empty());
        assert!(value(&daemon, "TOKEN").unwrap_err().message.contains("no secret TOKEN"));
    }

    #[tokio::test]
    async fn a_refusal_never_repeats_what_may_be_a_value() {
        let home = tempfile::tempdir().unwrap();
        let (daemon, long) = (daemon(&home), "hunter2".repeat(MAX_SECRET_BYTES));
        for (name, value) in
            [("A=hunter2", "b"), ("1A", "b"), ("", "b"), ("A", ""), ("A", "hunter2\0"), ("A", &long)]
        {
            assert!(!set(&daemon, name, value).await.unwrap_err().message.contains("hunter2"));
        }
        assert_eq!(daemon.database.secrets().unwrap(), []);
    }
}
