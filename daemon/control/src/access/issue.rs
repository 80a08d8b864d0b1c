//! Giving access, and taking it away. Each change is on disk before its reply.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use ramet_protocol::api::{Code, CreateToken, Grant, Identity, NewToken, Token};
use ramet_protocol::limits::{MAX_GRANT_USERS, MAX_TOKEN_SECONDS, MAX_TOKEN_VMS, MAX_USER_BYTES};

use super::{OPERATOR, TOKEN_PREFIX, hash};
use crate::attempt::Attempt;
use crate::database::{TokenRecord, now, unix_millis};
use crate::error::{Error, Result};
use crate::{Daemon, random};

pub async fn identity(daemon: &Daemon, attempt: &Attempt) -> Result<Identity> {
    let identity = Identity { id: attempt.id("identity"), managed: false };
    daemon.database.add_identity(&identity)?;
    daemon.database.sync().await.map(|()| identity)
}

pub async fn grant(daemon: &Daemon, identity: &str, vm: &str, users: Option<Vec<String>>) -> Result<Grant> {
    let grant = daemon.database.set_grant(&new_grant(daemon, identity, vm, users)?)?;
    take_effect(daemon).await.map(|()| grant)
}

/// One more for an identity.
pub async fn token(
    daemon: &Daemon,
    attempt: &Attempt,
    identity: &str,
    seconds: Option<u64>,
) -> Result<NewToken> {
    add_token(daemon, attempt, identity, seconds, None).await
}

pub async fn token_alone(daemon: &Daemon, attempt: &Attempt, asked: CreateToken) -> Result<NewToken> {
    if !(1..=MAX_TOKEN_VMS).contains(&asked.vms.len()) {
        return Err(Error::bad_request(format!("vms: a token is for 1 to {MAX_TOKEN_VMS} VMs")));
    }
    let identity = attempt.id("identity");
    let grants = asked.vms.iter().map(|vm| new_grant(daemon, &identity, vm, asked.users.clone()));
    let grants = grants.collect::<Result<Vec<_>>>()?;
    add_token(daemon, attempt, &identity, asked.expires_in_seconds, Some(&grants)).await
}

pub fn tokens(daemon: &Daemon, identity: Option<&str>) -> Result<Vec<Token>> {
    daemon.database.tokens(identity)?.into_iter().map(|token| describe(daemon, token)).collect()
}

/// By its id, or by its secret, which may be all that whoever finds a leak has.
pub async fn revoke_token(daemon: &Daemon, token: &str, identity: Option<&str>) -> Result<()> {
    if !daemon.database.delete_token(token, &hash(token), identity)? {
        let name =
            if token.starts_with(TOKEN_PREFIX) { "such token".into() } else { format!("token {token:?}") };
        return Err(Error::new(Code::NotFound, format!("there is no {name}")));
    }
    take_effect(daemon).await
}

/// After anything that may have taken a right away. Returns once that has taken effect in the running guests.
pub async fn take_effect(daemon: &Daemon) -> Result<()> {
    let change = daemon.access_changed();
    let synced = daemon.database.sync();
    join_all(daemon.running().iter().map(|(_, vmm)| vmm.until_enforced(change))).await;
    synced.await
}

async fn add_token(
    daemon: &Daemon,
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
    daemon.database.add_token(&record, own_grants)?;
    daemon.database.sync().await?;
    Ok(NewToken { token: secret, details: describe(daemon, record)? })
}

fn describe(daemon: &Daemon, token: TokenRecord) -> Result<Token> {
    let time = |ms| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ms)).to_string();
    Ok(Token {
        grants: daemon.database.grants(&token.identity, None, 0)?.permissions,
        id: token.id,
        identity_id: token.identity,
        created_at: token.created_at,
        expires_at: token.expires_at.map(time),
    })
}

pub fn new_grant(daemon: &Daemon, identity: &str, vm: &str, users: Option<Vec<String>>) -> Result<Grant> {
    users.as_deref().map_or(Ok(()), check_users)?;
    Ok(Grant {
        id: Attempt::fresh()?.id("grant"),
        identity_id: identity.into(),
        vm_id: daemon.vm_id(vm)?,
        allowed_users: users,
        granted_at: now(),
        granted_by: OPERATOR.into(),
    })
}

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
