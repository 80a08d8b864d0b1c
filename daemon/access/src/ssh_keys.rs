//! The public keys that the SSH gateway lets in. Parsing them is the gateway's job.

use ramet_base::clock::now;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{AddSshKey, Code, SshKey};
use ramet_protocol::limits::MAX_TOKEN_VMS;
use ramet_store::Attempt;

use crate::caller::{Caller, Credential, Proof};
use crate::changes::Access;

impl Access {
    pub fn ssh_keys(&self) -> Result<Vec<SshKey>> {
        self.database.ssh_keys()?.into_iter().map(|key| self.with_grants(key)).collect()
    }

    pub async fn delete_ssh_key(&self, name: &str) -> Result<()> {
        if !self.database.delete_ssh_key(name)? {
            return Err(Error::new(Code::NotFound, format!("there is no SSH key {name:?}")));
        }
        self.take_effect().await
    }

    /// The callers that have this key. The operator comes with the key's id, so that its deletion can be
    /// watched for.
    pub fn ssh_key_holders(&self, fingerprint: &str) -> Result<Vec<(Caller, Option<String>)>> {
        let holder = |SshKey { id, identity_id, .. }| match identity_id {
            Some(identity) => (Caller::Scoped(Credential { identity, proof: Proof::SshKey { id } }), None),
            None => (Caller::Operator, Some(id)),
        };
        Ok(self.database.ssh_keys_with(fingerprint)?.into_iter().map(holder).collect())
    }

    /// Completes when there is no longer a key with this id. With no id, never.
    pub async fn until_ssh_key_is_deleted(&self, id: Option<&str>) {
        let Some(id) = id else { return std::future::pending().await };
        let mut changes = self.changes();
        while self.database.has_ssh_key(id).unwrap_or(false) && changes.changed().await.is_ok() {}
    }

    fn with_grants(&self, key: SshKey) -> Result<SshKey> {
        let grants = key.identity_id.as_ref().map(|identity| self.database.grants(identity, None, 0));
        Ok(SshKey { grants: grants.transpose()?.map(|list| list.permissions), ..key })
    }

    /// `asked.public_key` has been checked, and is in OpenSSH's own spelling.
    pub async fn add_ssh_key(
        &self,
        attempt: &Attempt,
        asked: AddSshKey,
        fingerprint: String,
    ) -> Result<SshKey> {
        let (identity_id, own_grants) = match (asked.identity_id, asked.vms, asked.users) {
            (identity, None, None) => (identity, None),
            (None, Some(vms), users) if (1..=MAX_TOKEN_VMS).contains(&vms.len()) => {
                let identity = attempt.id("identity");
                let grants = vms.iter().map(|vm| self.new_grant(&identity, vm, users.clone()));
                let grants = grants.collect::<Result<Vec<_>>>()?;
                (Some(identity), Some(grants))
            }
            (None, ..) => {
                return Err(Error::bad_request(format!("vms: a scoped key is for 1 to {MAX_TOKEN_VMS} VMs")));
            }
            (Some(_), ..) => {
                return Err(Error::bad_request("a key of an identity has that one's vms and users"));
            }
        };
        let key = SshKey {
            id: attempt.id("key"),
            public_key: asked.public_key,
            fingerprint,
            identity_id,
            grants: None,
            created_at: now(),
        };
        let key = self.database.add_ssh_key(key, own_grants.as_deref())?;
        self.database.sync().await?;
        self.with_grants(key)
    }
}
