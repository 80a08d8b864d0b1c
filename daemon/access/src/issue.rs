//! Giving access, and taking it away. Each change is on disk before its reply.

use std::time::Duration;

use ramet_base::actor::OPERATOR;
use ramet_base::clock::{now, rfc3339, unix_millis};
use ramet_base::error::{Error, Result};
use ramet_base::random;
use ramet_protocol::api::{Code, CreateToken, Grant, GrantList, Identity, IdentityList, NewToken, Token};
use ramet_protocol::limits::{MAX_GRANT_USERS, MAX_TOKEN_SECONDS, MAX_TOKEN_VMS, MAX_USER_BYTES};
use ramet_store::{Attempt, TokenRecord};

use crate::caller::{TOKEN_PREFIX, hash};
use crate::changes::Access;

fn check_users(users: &[String]) -> Result<()> {
    if !(1..=MAX_GRANT_USERS).contains(&users.len()) {
        return Err(Error::bad_request(format!(
            "name 1 to {MAX_GRANT_USERS} users, or leave the list out to allow all"
        )));
    }
    let is_name = |user: &str| {
        (1..=MAX_USER_BYTES).contains(&user.len()) && user.bytes().all(|byte| byte.is_ascii_graphic())
    };
    match users.iter().find(|user| !is_name(user)) {
        Some(user) => Err(Error::bad_request(format!("{user:?} is not the name of a Linux user"))),
        None => Ok(()),
    }
}

impl Access {
    pub async fn create_identity(&self, attempt: &Attempt) -> Result<Identity> {
        let identity = Identity { id: attempt.id("identity"), managed: false };
        self.database.add_identity(&identity)?;
        self.database.sync().await.map(|()| identity)
    }

    /// With `include_managed`, also those that were made for one token or key.
    pub fn identities(&self, include_managed: bool, limit: Option<u32>, offset: u32) -> Result<IdentityList> {
        self.database.identities(include_managed, limit, offset)
    }

    /// Its grants, tokens and keys go with it.
    pub async fn delete_identity(&self, identity: &str) -> Result<()> {
        self.database.delete_identity(identity)?;
        self.take_effect().await
    }

    pub fn grants(&self, identity: &str, limit: Option<u32>, offset: u32) -> Result<GrantList> {
        self.database.check_identity(identity)?;
        self.database.grants(identity, limit, offset)
    }

    pub fn grant(&self, identity: &str, vm: &str) -> Result<Grant> {
        self.database.check_identity(identity)?;
        let grant = self.database.grant(identity, self.database.vm_id(vm)?.as_str())?;
        grant.ok_or_else(|| Error::new(Code::NotFound, format!("{identity} has no grant for {vm}")))
    }

    pub async fn delete_grant(&self, identity: &str, vm: &str) -> Result<()> {
        self.database.delete_grant(&self.grant(identity, vm)?)?;
        self.take_effect().await
    }

    /// Makes a grant, or replaces the users of the one that there is. With no `users`, it allows all.
    pub async fn set_grant(&self, identity: &str, vm: &str, users: Option<Vec<String>>) -> Result<Grant> {
        let grant = self.database.set_grant(&self.new_grant(identity, vm, users)?)?;
        self.take_effect().await.map(|()| grant)
    }

    /// Makes one more token for an identity.
    pub async fn create_token_for(
        &self,
        attempt: &Attempt,
        identity: &str,
        seconds: Option<u64>,
    ) -> Result<NewToken> {
        self.add_token(attempt, identity, seconds, None).await
    }

    /// Makes a token with an identity of its own.
    pub async fn create_token(&self, attempt: &Attempt, asked: CreateToken) -> Result<NewToken> {
        if !(1..=MAX_TOKEN_VMS).contains(&asked.vms.len()) {
            return Err(Error::bad_request(format!("vms: a token is for 1 to {MAX_TOKEN_VMS} VMs")));
        }
        let identity = attempt.id("identity");
        let grants = asked.vms.iter().map(|vm| self.new_grant(&identity, vm, asked.users.clone()));
        let grants = grants.collect::<Result<Vec<_>>>()?;
        self.add_token(attempt, &identity, asked.expires_in_seconds, Some(&grants)).await
    }

    /// Those of one identity, or of all.
    pub fn tokens(&self, identity: Option<&str>) -> Result<Vec<Token>> {
        if let Some(identity) = identity {
            self.database.check_identity(identity)?;
        }
        self.database.tokens(identity)?.into_iter().map(|token| self.describe(token)).collect()
    }

    /// By its id, or by its secret, which may be all that whoever finds a leak has.
    pub async fn revoke_token(&self, token: &str, identity: Option<&str>) -> Result<()> {
        if !self.database.delete_token(token, &hash(token), identity)? {
            let name = if token.starts_with(TOKEN_PREFIX) {
                "such token".into()
            } else {
                format!("token {token:?}")
            };
            return Err(Error::new(Code::NotFound, format!("there is no {name}")));
        }
        self.take_effect().await
    }

    async fn add_token(
        &self,
        attempt: &Attempt,
        identity: &str,
        seconds: Option<u64>,
        own_grants: Option<&[Grant]>,
    ) -> Result<NewToken> {
        if seconds.is_some_and(|seconds| !(1..=MAX_TOKEN_SECONDS).contains(&seconds)) {
            return Err(Error::bad_request("a token expires after 1 second to 10 years, or never"));
        }
        // Not from `attempt`, whose seed is stored.
        let secret =
            random::<20>()?.iter().fold(TOKEN_PREFIX.to_owned(), |text, byte| format!("{text}{byte:02x}"));
        let record = TokenRecord {
            id: attempt.id("token"),
            identity: identity.into(),
            hash: hash(&secret),
            created_at: now(),
            expires_at: seconds.map(|seconds| unix_millis() + seconds * 1000),
        };
        self.database.add_token(&record, own_grants)?;
        self.database.sync().await?;
        Ok(NewToken { token: secret, details: self.describe(record)? })
    }

    fn describe(&self, token: TokenRecord) -> Result<Token> {
        let time = |ms| rfc3339(Duration::from_millis(ms));
        Ok(Token {
            grants: self.database.grants(&token.identity, None, 0)?.permissions,
            id: token.id,
            identity_id: token.identity,
            created_at: token.created_at,
            expires_at: token.expires_at.map(time),
        })
    }

    pub(crate) fn new_grant(&self, identity: &str, vm: &str, users: Option<Vec<String>>) -> Result<Grant> {
        if let Some(users) = &users {
            check_users(users)?;
        }
        Ok(Grant {
            id: Attempt::fresh()?.id("grant"),
            identity_id: identity.into(),
            vm_id: self.database.vm_id(vm)?,
            allowed_users: users,
            granted_at: now(),
            granted_by: OPERATOR.into(),
        })
    }
}
