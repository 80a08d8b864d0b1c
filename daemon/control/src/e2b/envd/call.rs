//! A request to one sandbox: who sent it, whom it acts as, and how long it may go on.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_protocol::api::{Code, VmId, VmState};
use ramet_protocol::limits::DEFAULT_SANDBOX_SECONDS;

use super::watchers::Watchers;
use crate::Daemon;
use crate::access::{Caller, Pass};
use crate::actor::Actor;
use crate::agent::{link, paths};
use crate::e2b::DEFAULT_USER;
use crate::e2b::fault::{Fault, Result};
use crate::e2b::sandbox::{Sandbox, queue};
use crate::e2b::token::Tokens;
use crate::error::Error;
use crate::guest::Guest;

pub const TOKEN_HEADER: &str = "X-Access-Token";
const SANDBOX_HEADER: &str = "E2b-Sandbox-Id";
const PORT_HEADER: &str = "E2b-Sandbox-Port";
const TIMEOUT_HEADER: &str = "Connect-Timeout-Ms";
const ENVD_PORT: &str = "49983";

#[derive(Clone)]
pub struct Call {
    pub daemon: Arc<Daemon>,
    pub vm: VmId,
    pub user: String,
    pub timeout: Option<Duration>,
    pub watchers: Watchers,
    /// Absent for the sandbox's own token, which may be any user and lasts as long as the sandbox.
    scope: Option<Arc<(Caller, Pass)>>,
}

impl FromRequestParts<Arc<Daemon>> for Call {
    type Rejection = Fault;

    async fn from_request_parts(head: &mut Parts, daemon: &Arc<Daemon>) -> Result<Self> {
        let (id, caller) = authenticate(daemon, &head.headers).await?;
        Self::new(daemon, head, id, caller, basic_user(&head.headers)?).await
    }
}

/// The sandbox that the headers name, and the caller unless it has that sandbox's own token.
pub async fn authenticate<'a>(daemon: &Daemon, headers: &'a HeaderMap) -> Result<(&'a str, Option<Caller>)> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (id, token) = (text(SANDBOX_HEADER), text(TOKEN_HEADER));
    if Tokens::of(daemon).is_right(id, token) {
        return Ok((id, None));
    }
    match daemon.authenticate(token).await? {
        Caller::Operator => Err(daemon.refuse().await.into()),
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
        daemon: &Arc<Daemon>,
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
        let pass = caller.as_ref().map(|caller| caller.admit(daemon, id, user.as_deref())).transpose()?;
        let vm = find(daemon, id)?.vm;
        let wanted = user.or(vm.settings.user.clone()).unwrap_or(DEFAULT_USER.into());
        let (user, scope) = match caller.zip(pass) {
            None => (wanted, None),
            Some((caller, its_first)) => {
                let pass = caller.admit(daemon, id, Some(&wanted)).unwrap_or(its_first);
                (pass.user.clone().unwrap_or(wanted), Some(Arc::new((caller, pass))))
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
        Ok(Self { daemon: daemon.clone(), vm: vm.id, user, timeout, watchers, scope })
    }

    /// The same call as another user, if its caller may be that one.
    pub fn as_user(&self, user: &str) -> Result<Self> {
        let admit = |scope: &Arc<(Caller, Pass)>| -> Result<_> {
            Ok(Arc::new((scope.0.clone(), scope.0.admit(&self.daemon, self.vm.as_str(), Some(user))?)))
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
        find(&self.daemon, self.vm.as_str())
    }

    /// Wakes a VM that Ramet suspended, but a paused sandbox only if it asked for that.
    pub async fn guest(&self) -> Result<Guest> {
        // A sandbox's own token is given only to the holder of the API key.
        let actor = self.scope.as_ref().map_or(Actor::Operator, |scope| Actor::holding(&scope.1));
        let starter = self.scope.as_ref().and_then(|scope| scope.1.starter.clone());
        Ok(actor.does(self.wake()).await?.on_behalf_of(starter))
    }

    async fn wake(&self) -> Result<Guest> {
        let (daemon, id, sandbox) = (&self.daemon, self.vm.as_str(), self.sandbox()?);
        let terms = &sandbox.record.terms;
        if sandbox.is_paused() && terms.auto_resume && sandbox.vm.state != VmState::Stopped {
            let seconds = terms.timeout_seconds.max(DEFAULT_SANDBOX_SECONDS);
            let resume = move |daemon, sandbox: Sandbox| sandbox.resume(daemon, seconds, false);
            Sandbox::change(daemon, id.into(), resume).await.map_err(if_absent)?;
        }
        // Or a pause could come between the check and the wake.
        let _no_pause = daemon.queues.shared(&queue(id)).await;
        check_runs(&self.sandbox()?)?;
        let guest = daemon.guest(id, "reach").await.map_err(if_absent)?;
        link::require_terminals(&guest).map_err(Fault::invalid)?;
        Ok(guest)
    }

    /// As [`paths::resolve`], in the tidy form that E2B's replies have.
    pub async fn resolve(&self, guest: &Guest, path: &str) -> Result<String> {
        let path = paths::resolve(guest, Some(&self.user), path).await?;
        let parts = path.split('/');
        Ok(format!("/{}", parts.filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/")))
    }
}

fn find(daemon: &Daemon, id: &str) -> Result<Sandbox> {
    Sandbox::find(daemon, id)?.ok_or_else(|| Fault::not_running(format!("there is no sandbox {id:?}")))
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
