//! The public keys that the gateway lets in.

use ramet_protocol::api::{AddSshKey, Code, SshKey};
use ramet_protocol::limits::{MAX_SSH_KEY_BYTES, MAX_TOKEN_VMS, MIN_SSH_RSA_BITS};
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{HashAlg, PublicKey};

use crate::Daemon;
use crate::access::{Caller, Credential, Proof, issue};
use crate::attempt::Attempt;
use crate::database::now;
use crate::error::{Error, Result};

pub async fn add(daemon: &Daemon, attempt: &Attempt, asked: AddSshKey) -> Result<SshKey> {
    let key = parse(&asked.public_key)?;
    let (identity_id, own_grants) = match (asked.identity_id, asked.vms, asked.users) {
        (identity, None, None) => (identity, None),
        (None, Some(vms), users) if (1..=MAX_TOKEN_VMS).contains(&vms.len()) => {
            let identity = attempt.id("identity");
            let grants = vms.iter().map(|vm| issue::new_grant(daemon, &identity, vm, users.clone()));
            let grants = grants.collect::<Result<Vec<_>>>()?;
            (Some(identity), Some(grants))
        }
        (None, ..) => {
            return Err(Error::bad_request(format!("vms: a scoped key is for 1 to {MAX_TOKEN_VMS} VMs")));
        }
        (Some(_), ..) => return Err(Error::bad_request("a key of an identity has that one's vms and users")),
    };
    let key = SshKey {
        id: attempt.id("key"),
        public_key: key.to_openssh().map_err(Error::bad_request)?,
        fingerprint: fingerprint(&key),
        identity_id,
        grants: None,
        created_at: now(),
    };
    let key = daemon.database.add_ssh_key(key, own_grants.as_deref())?;
    daemon.database.sync().await?;
    with_grants(daemon, key)
}

pub fn list(daemon: &Daemon) -> Result<Vec<SshKey>> {
    daemon.database.ssh_keys()?.into_iter().map(|key| with_grants(daemon, key)).collect()
}

pub async fn delete(daemon: &Daemon, name: &str) -> Result<()> {
    if !daemon.database.delete_ssh_key(name)? {
        return Err(Error::new(Code::NotFound, format!("there is no SSH key {name:?}")));
    }
    issue::take_effect(daemon).await
}

/// Who this key may be. The operator comes with the key's id.
pub(super) fn holders(daemon: &Daemon, key: &PublicKey) -> Result<Vec<(Caller, Option<String>)>> {
    let holder = |SshKey { id, identity_id, .. }| match identity_id {
        Some(identity) => (Caller::Scoped(Credential { identity, proof: Proof::SshKey { id } }), None),
        None => (Caller::Operator, Some(id)),
    };
    Ok(daemon.database.ssh_keys_with(&fingerprint(key))?.into_iter().map(holder).collect())
}

/// Completes when there is no longer a key with this id. With no id, never.
pub(super) async fn removed(daemon: &Daemon, id: Option<&str>) {
    let Some(id) = id else { return std::future::pending().await };
    let mut changes = daemon.access_changes();
    while daemon.database.has_ssh_key(id).unwrap_or(false) && changes.changed().await.is_ok() {}
}

fn with_grants(daemon: &Daemon, key: SshKey) -> Result<SshKey> {
    let grants = key.identity_id.as_ref().map(|identity| daemon.database.grants(identity, None, 0));
    Ok(SshKey { grants: grants.transpose()?.map(|list| list.permissions), ..key })
}

fn fingerprint(key: &PublicKey) -> String {
    key.fingerprint(HashAlg::Sha256).to_string()
}

/// No error quotes the text, which may be a private key.
fn parse(text: &str) -> Result<PublicKey> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let refuse = |why: &str| Err(Error::bad_request(format!("publicKey: {why}")));
    if text.contains("PRIVATE KEY") {
        return refuse("this is a private key; give the .pub file beside it");
    }
    if text.len() > MAX_SSH_KEY_BYTES || text.contains(char::is_control) {
        return refuse(&format!("a key is one line of at most {MAX_SSH_KEY_BYTES} bytes"));
    }
    let Ok(key) = PublicKey::from_openssh(text) else {
        return refuse(
            "expected a line like \"ssh-ed25519 AAAA... comment\", with no options and no certificate",
        );
    };
    match key.key_data() {
        KeyData::Rsa(rsa) if rsa.key_size() < MIN_SSH_RSA_BITS => {
            refuse(&format!("an RSA key needs at least {MIN_SSH_RSA_BITS} bits"))
        }
        KeyData::Ed25519(_) | KeyData::Ecdsa(_) | KeyData::Rsa(_) => Ok(key),
        _ => Err(Error::new(
            Code::UnsupportedOption,
            format!(
                "a key of type {:.64} is not supported; use Ed25519, ECDSA or RSA",
                key.algorithm().as_str()
            ),
        )),
    }
}
