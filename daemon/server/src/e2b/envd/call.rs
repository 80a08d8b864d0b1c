//! A request to one sandbox: who sent it, whom it acts as, and how long it may go on.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_access::{ActiveGrant, Caller};
use ramet_base::actor::Actor;
use ramet_base::error::Error;
use ramet_machine::guest::Guest;
use ramet_protocol::api::{Code, VmId, VmState};
use ramet_protocol::limits::DEFAULT_SANDBOX_SECONDS;

use super::watchers::Watchers;

use crate::e2b::fault::{Fault, Result};
use crate::e2b::sandbox::{Sandbox, Sandboxes};
use crate::e2b::token::Tokens;
use crate::state::Server;

pub const TOKEN_HEADER: &str = "X-Access-Token";
const SANDBOX_HEADER: &str = "E2b-Sandbox-Id";
const PORT_HEADER: &str = "E2b-Sandbox-Port";
const TIMEOUT_HEADER: &str = "Connect-Timeout-Ms";
const ENVD_PORT: &str = "49983";
/// Whom a sandbox acts as, unless its template or the request names another.
const DEFAULT_USER: &str = "user";

#[derive(Clone)]
pub struct Call {
    pub server: Arc<Server>,
    pub vm: VmId,
    pub user: String,
    pub timeout: Option<Duration>,
    pub watchers: Watchers,
    /// Absent for the sandbox's own token, which may be any user and lasts as long as the sandbox.
    scope: Option<Arc<(Caller, ActiveGrant)>>,
}

impl FromRequestParts<Arc<Server>> for Call {
    type Rejection = Fault;

    async fn from_request_parts(head: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let (id, caller) = authenticate(server, &head.headers).await?;
        Self::new(server, head, id, caller, basic_user(&head.headers)?).await
    }
}

/// The sandbox that the headers name, and the caller unless it has that sandbox's own token.
pub async fn authenticate<'a>(server: &Server, headers: &'a HeaderMap) -> Result<(&'a str, Option<Caller>)> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let id = text(SANDBOX_HEADER);
    let token = text(TOKEN_HEADER);
    if Tokens::of(server).is_right(id, token) {
        return Ok((id, None));
    }
    match server.authenticator.authenticate(token).await? {
        Caller::Operator => Err(server.authenticator.refuse().await.into()),
        caller => Ok((id, Some(caller))),
    }
}

/// The packages name the user as in HTTP's basic authentication, with no password.
fn basic_user(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(value) = headers.get(AUTHORIZATION) else { return Ok(None) };
    let decoded = value.as_bytes().strip_prefix(b"Basic ").and_then(|text| BASE64_STANDARD.decode(text).ok());
    let user = decoded.and_then(|bytes| Some(String::from_utf8(bytes).ok()?.strip_suffix(':')?.to_owned()));
    user.map(Some).ok_or_else(|| Fault::invalid("Authorization is not Basic, with a user and no password"))
}

impl Call {
    pub async fn new(
        server: &Arc<Server>,
        head: &Parts,
        id: &str,
        caller: Option<Caller>,
        user: Option<String>,
    ) -> Result<Self> {
        // With a colon, one signed text could be read as two different requests.
        if let Some(user) = user.as_ref().filter(|user| user.is_empty() || user.contains(':')) {
            return Err(Fault::invalid(format!("{user:?} is not the name of a user")));
        }
        // Before anything that would tell whether the sandbox exists.
        let grant =
            caller.as_ref().map(|caller| caller.admit(&server.access, id, user.as_deref())).transpose()?;
        let vm = find(server, id)?.vm;
        let wanted = user.or(vm.settings.user.clone()).unwrap_or(DEFAULT_USER.into());
        let (user, scope) = match caller.zip(grant) {
            None => (wanted, None),
            Some((caller, default_grant)) => {
                let grant = caller.admit(&server.access, id, Some(&wanted)).unwrap_or(default_grant);
                (grant.user.clone().unwrap_or(wanted), Some(Arc::new((caller, grant))))
            }
        };
        if head.headers.get(PORT_HEADER).is_some_and(|port| port != ENVD_PORT) {
            return Err(Fault::invalid(format!(
                "{PORT_HEADER} must be {ENVD_PORT}; the gateway has the others"
            )));
        }
        let timeout = head.headers.get(TIMEOUT_HEADER).map(|value| {
            let millis =
                value.to_str().ok().filter(|text| text.len() <= 10).and_then(|text| text.parse().ok());
            millis
                .ok_or_else(|| Fault::invalid(format!("{TIMEOUT_HEADER} is not a number of up to 10 digits")))
        });
        let timeout = timeout.transpose()?.filter(|millis| *millis > 0).map(Duration::from_millis);
        let watchers = head.extensions.get().cloned().unwrap_or_default();
        Ok(Self { server: server.clone(), vm: vm.id, user, timeout, watchers, scope })
    }

    /// The same call as another user, if its caller may be that one.
    pub fn as_user(&self, user: &str) -> Result<Self> {
        let admit = |scope: &Arc<(Caller, ActiveGrant)>| -> Result<_> {
            Ok(Arc::new((scope.0.clone(), scope.0.admit(&self.server.access, self.vm.as_str(), Some(user))?)))
        };
        Ok(Self { user: user.into(), scope: self.scope.as_ref().map(admit).transpose()?, ..self.clone() })
    }

    /// Gives `work` up when the call's time is over, or its token no longer holds.
    pub async fn limit<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let revoked = async {
            match &self.scope {
                Some(scope) => scope.1.revoked().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            error = revoked => Err(error.into()),
            () = tokio::time::sleep(self.timeout.unwrap_or_default()), if self.timeout.is_some() => Err(too_late()),
            result = work => result,
        }
    }

    pub fn sandbox(&self) -> Result<Sandbox> {
        find(&self.server, self.vm.as_str())
    }

    /// Wakes a VM that Ramet suspended, but a paused sandbox only if it asked for that.
    pub async fn guest(&self) -> Result<Guest> {
        // A sandbox's own token is given only to the holder of the API key.
        let actor = self.scope.as_ref().map_or(Actor::Operator, |scope| scope.1.actor());
        let starter = self.scope.as_ref().and_then(|scope| scope.1.starter.clone());
        Ok(actor.scope(self.wake()).await?.on_behalf_of(starter))
    }

    async fn wake(&self) -> Result<Guest> {
        let sandboxes = &self.server.sandboxes;
        let sandbox = self.sandbox()?;
        let terms = &sandbox.record.terms;
        if sandbox.is_paused() && terms.auto_resume && sandbox.vm.state != VmState::Stopped {
            let seconds = terms.timeout_seconds.max(DEFAULT_SANDBOX_SECONDS);
            let resume = move |sandboxes: Sandboxes, sandbox| async move {
                sandboxes.resume(sandbox, seconds, false).await
            };
            sandboxes.change(self.vm.to_string(), resume).await.map_err(if_absent)?;
        }
        // Without the lock, a pause could come between the check and the wake.
        let _no_pause = sandboxes.lock_shared(&self.vm).await;
        check_runs(&self.sandbox()?)?;
        self.server.engine.guest(self.vm.as_str(), "reach").await.map_err(if_absent)
    }

    /// As [`Guest::resolve`], in the tidy form that E2B's replies have.
    pub async fn resolve(&self, guest: &Guest, path: &str) -> Result<String> {
        let path = guest.resolve(Some(&self.user), path).await?;
        let parts = path.split('/');
        Ok(format!("/{}", parts.filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/")))
    }
}

fn find(server: &Server, id: &str) -> Result<Sandbox> {
    server.sandboxes.find(id)?.ok_or_else(|| Fault::not_running(format!("there is no sandbox {id:?}")))
}

pub fn check_runs(sandbox: &Sandbox) -> Result<()> {
    let id = &sandbox.vm.id;
    if sandbox.is_paused() {
        Err(Fault::not_running(format!("{id} is paused; connect to resume it")))
    } else if sandbox.vm.state == VmState::Stopped && !sandbox.vm.is_asleep() {
        Err(Fault::not_running(format!("the guest of {id} has stopped; connect to boot it")))
    } else {
        Ok(())
    }
}

/// A 404 would say that a file or a process is missing.
fn if_absent(error: Error) -> Fault {
    match error.code {
        Code::VmNotFound | Code::Evicted | Code::WrongState => Fault::not_running(error),
        _ => error.into(),
    }
}

pub fn too_late() -> Fault {
    Fault::new(StatusCode::GATEWAY_TIMEOUT, "the time that the call was given is over")
}
