//! A caller's right to enter one VM, for as long as that holds.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, VmId};

use crate::caller::{Caller, Credential, refusal};
use crate::changes::Access;
use crate::owner::Starter;

/// An expiry is a time on the wall clock, which can jump while a timer runs, so it is checked at least this
/// often.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ActiveGrant {
    pub vm: VmId,
    /// The user to act as. `None` is the VM's default user, and occurs only if the grant allows every user.
    pub user: Option<String>,
    /// Absent for the operator.
    pub starter: Option<Starter>,
    access: Arc<Access>,
    credential: Option<Credential>,
    /// `None` allows every user.
    allowed_users: Option<Vec<String>>,
}

impl Caller {
    /// Checks that the caller may enter a VM, without waking it. A scoped caller does not learn whether a VM
    /// that it has no grant for exists.
    pub fn admit(&self, access: &Arc<Access>, vm: &str, user: Option<&str>) -> Result<ActiveGrant> {
        let id = access.database.vm_id(vm);
        let user = user.map(str::to_owned);
        let Self::Scoped(credential) = self else {
            return Ok(ActiveGrant {
                vm: id?,
                user,
                starter: None,
                access: access.clone(),
                credential: None,
                allowed_users: None,
            });
        };
        credential.check(&access.database)?;
        let grant = id.ok().map(|id| access.database.grant(&credential.identity, id.as_str())).transpose()?;
        let Some(grant) = grant.flatten() else {
            return Err(Error::new(Code::Forbidden, format!("this token is not for the VM {vm:?}")));
        };
        let user = match (user, &grant.allowed_users) {
            (None, Some(allowed)) => {
                let own = access.database.vm(grant.vm_id.as_str())?.and_then(|vm| vm.settings.user);
                let own = own.unwrap_or_else(|| "root".into());
                Some(allowed.first().filter(|_| !allowed.contains(&own)).cloned().unwrap_or(own))
            }
            (user, _) => user,
        };
        let starter = Some(Starter::new(access, credential.id(), &credential.identity, &grant.id));
        let access = access.clone();
        let credential = Some(credential.clone());
        let admitted = ActiveGrant {
            vm: grant.vm_id,
            user,
            starter,
            access,
            credential,
            allowed_users: grant.allowed_users,
        };
        if let Some(user) = &admitted.user {
            admitted.check_user(user)?;
        }
        Ok(admitted)
    }
}

impl ActiveGrant {
    /// Who the history names for what is done with this.
    pub fn actor(&self) -> Actor {
        self.identity().map_or(Actor::Operator, |id| Actor::Identity(id.into()))
    }

    /// Nothing for the operator.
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
        let mut changes = self.access.changes();
        loop {
            if let Err(error) = self.check(credential) {
                return error;
            }
            let left =
                credential.expires_at().map(|at| Duration::from_millis(at.saturating_sub(unix_millis())));
            let wait = left.map_or(Duration::MAX, |left| left.min(EXPIRY_CHECK_INTERVAL));
            // The sender lives as long as `self.access`.
            let _ = tokio::time::timeout(wait, changes.changed()).await;
        }
    }

    fn check(&self, credential: &Credential) -> Result<()> {
        credential.check(&self.access.database)?;
        let grant =
            self.access.database.grant(&credential.identity, self.vm.as_str())?.ok_or_else(refusal)?;
        let keeps_all_users = grant.allowed_users.is_none_or(|now| {
            self.allowed_users.as_ref().is_some_and(|then| then.iter().all(|user| now.contains(user)))
        });
        if keeps_all_users { Ok(()) } else { Err(refusal()) }
    }
}
