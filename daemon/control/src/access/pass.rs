//! A caller's right to enter one VM, for as long as that holds.

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::api::{Code, VmId};

use super::{Caller, Credential, Starter, refusal};
use crate::Daemon;
use crate::database::unix_millis;
use crate::error::{Error, Result};

/// An expiry is a time on the wall clock, which can jump while a timer runs.
const LONGEST_NAP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Pass {
    pub vm: VmId,
    /// Who to act as. Nothing is the VM's default, and comes only where every user is allowed.
    pub user: Option<String>,
    /// Absent for the operator.
    pub starter: Option<Starter>,
    daemon: Arc<Daemon>,
    credential: Option<Credential>,
    /// Nothing allows all.
    allowed_users: Option<Vec<String>>,
}

impl Caller {
    /// Wakes nothing. A scoped caller does not learn whether a VM that is not its own exists.
    pub fn admit(&self, daemon: &Arc<Daemon>, vm: &str, user: Option<&str>) -> Result<Pass> {
        let (id, user) = (daemon.vm_id(vm), user.map(str::to_owned));
        let Self::Scoped(credential) = self else {
            return Ok(Pass {
                vm: id?,
                user,
                starter: None,
                daemon: daemon.clone(),
                credential: None,
                allowed_users: None,
            });
        };
        credential.check(daemon)?;
        let grant = id.ok().map(|id| daemon.database.grant(&credential.identity, id.as_str())).transpose()?;
        let Some(grant) = grant.flatten() else {
            return Err(Error::new(Code::Forbidden, format!("this token is not for the VM {vm:?}")));
        };
        let user = match (user, &grant.allowed_users) {
            (None, Some(allowed)) => {
                let own = daemon.database.vm(grant.vm_id.as_str())?.and_then(|vm| vm.settings.user);
                let own = own.unwrap_or_else(|| "root".into());
                Some(allowed.first().filter(|_| !allowed.contains(&own)).cloned().unwrap_or(own))
            }
            (user, _) => user,
        };
        let starter = Some(Starter::new(daemon, credential.id(), &credential.identity, &grant.id));
        let (daemon, credential) = (daemon.clone(), Some(credential.clone()));
        let pass =
            Pass { vm: grant.vm_id, user, starter, daemon, credential, allowed_users: grant.allowed_users };
        pass.user.as_deref().map_or(Ok(()), |user| pass.check_user(user))?;
        Ok(pass)
    }
}

impl Pass {
    /// Of a scoped caller.
    pub fn identity(&self) -> Option<&str> {
        self.credential.as_ref().map(|credential| credential.identity.as_str())
    }

    pub fn allows_all_users(&self) -> bool {
        self.allowed_users.is_none()
    }

    /// Names are compared as text: only the guest knows its accounts, and `ann:root` is not `ann`.
    pub fn check_user(&self, user: &str) -> Result<()> {
        if self.allowed_users.as_ref().is_none_or(|allowed| allowed.iter().any(|name| name == user)) {
            return Ok(());
        }
        Err(Error::new(Code::Forbidden, format!("this token may not act as the user {user:?}")))
    }

    /// Completes when the credential has expired or been revoked, or its grant is gone or has lost a user.
    pub async fn revoked(&self) -> Error {
        let Some(credential) = &self.credential else { return std::future::pending().await };
        let mut changes = self.daemon.doorkeeper.changes.subscribe();
        loop {
            if let Err(error) = self.check(credential) {
                return error;
            }
            let left =
                credential.expires_at().map(|at| Duration::from_millis(at.saturating_sub(unix_millis())));
            let nap = left.map_or(Duration::MAX, |left| left.min(LONGEST_NAP));
            // The sender lives as long as `self.daemon`.
            let _ = tokio::time::timeout(nap, changes.changed()).await;
        }
    }

    fn check(&self, credential: &Credential) -> Result<()> {
        credential.check(&self.daemon)?;
        let grant =
            self.daemon.database.grant(&credential.identity, self.vm.as_str())?.ok_or_else(refusal)?;
        let is_whole = grant.allowed_users.is_none_or(|now| {
            self.allowed_users.as_ref().is_some_and(|then| then.iter().all(|user| now.contains(user)))
        });
        if is_whole { Ok(()) } else { Err(refusal()) }
    }
}
