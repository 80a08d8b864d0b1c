//! Running a command for a client that waits for it.

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use ramet_base::error::{Context, Error, Result};
use ramet_engine::{GuardRules, GuardedOutcome, RUN};
use ramet_machine::guest::{CollectedOutput, CommandSequence, Guest};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Code, ExecAwait, ExecResult, ExecStream};
use ramet_store::Attempt;
use utoipa_axum::routes;

use super::socket::Upgrade;
use super::stream::{first_message, relay_command};
use super::{guarded, terminals};
use crate::http::auth::Rights;
use crate::http::extract::{Body, CurrentAttempt, Params};
use crate::http::idempotency::HoldsSecret;
use crate::http::user::AsUser;
use crate::idempotency::KEY_HEADER;
use crate::state::{Routes, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(exec_await)).routes(routes!(exec_stream))
}

/// Run a command to its end
///
/// If the caller or the VM goes away first, the command is not ended.
#[utoipa::path(post, path = "/v1/vms/{id}/exec-await", params(AsUser), request_body = ExecAwait,
    responses((status = OK, body = ExecResult)))]
async fn exec_await(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(user): AsUser,
    rights: Rights,
    CurrentAttempt(attempt): CurrentAttempt,
    Body(asked): Body<ExecAwait>,
) -> Result<(Option<Extension<HoldsSecret>>, Json<ExecResult>)> {
    let asked = ExecAwait { user: rights.user(asked.user, user)?, ..asked };
    if let Some(name) = &asked.terminal {
        terminals::check_name(name)?;
    }
    let rules = guard_rules(&rights, asked.rollback_on_failure, asked.retries, asked.backoff_ms)?;
    let guest = server.engine.guest(&vm, RUN).await?.on_behalf_of(rights.starter());
    let (result, holds_secret) = match rules {
        None => run(&guest, attempt, asked).await?,
        Some(rules) => {
            let encoding = asked.encoding;
            let exec = exec_of(asked);
            let outcome = async {
                attempt.only_once().await?;
                server.engine.run_guarded(guest.id.clone(), exec, rules).await
            };
            let GuardedOutcome { output, started, exited, tries, rolled_back_to } =
                outcome.await.context(format!("cannot {RUN} {}", guest.label))?;
            let holds_secret = output.holds_secret(&guest.mask).then_some(HoldsSecret);
            let result = output.into_result(started, exited, encoding);
            (ExecResult { tries: Some(tries), rolled_back_to, ..result }, holds_secret)
        }
    };
    Ok((holds_secret.map(Extension), Json(result)))
}

pub(super) async fn run(
    guest: &Guest,
    attempt: Attempt,
    asked: ExecAwait,
) -> Result<(ExecResult, Option<HoldsSecret>)> {
    let encoding = asked.encoding;
    let exec = guest.with_defaults(exec_of(asked));
    let mut running = CommandSequence::new(guest, attempt)
        .exec(exec)
        .await
        .context(format!("cannot {RUN} {}", guest.label))?;
    let mut output = CollectedOutput::default();
    let exited = running.wait(|kind, bytes| output.push(kind, bytes)).await;
    let exited = exited.context(format!("cannot follow command {:.32}", running.started.id))?;
    let holds_secret = output.holds_secret(&guest.mask).then_some(HoldsSecret);
    Ok((output.into_result(running.started, exited, encoding), holds_secret))
}

fn exec_of(asked: ExecAwait) -> Exec {
    let ExecAwait { command, user, workdir, env, timeout_ms, terminal, .. } = asked;
    Exec { command, user, workdir, env, timeout_ms, terminal, ..Exec::default() }
}

/// A rollback undoes the work of every user in the VM.
fn guard_rules(
    rights: &Rights,
    rolls_back: bool,
    retries: u32,
    backoff_ms: Option<u64>,
) -> Result<Option<GuardRules>> {
    let rules = GuardRules::of(rolls_back, retries, backoff_ms)?;
    if rules.is_some() && rights.is_scoped() {
        return Err(Error::new(
            Code::Forbidden,
            "a token cannot roll a VM back; rollbackOnFailure and retries need the API key",
        ));
    }
    Ok(rules)
}

/// Run a command, with its input and output on a WebSocket
///
/// First send, as text, the fields of `exec-await` less `encoding`, and perhaps `"stdin": true` and
/// `"tty": {"rows", "cols"}`. Then send input as binary messages of at most 4 MiB, `{"type": "end"}`
/// at its end, and `{"type": "resize", "rows", "cols"}`.
///
/// The daemon sends `{"type": "started", "id", "tty", "droppedBytes"}`; then binary messages, whose
/// first byte is 1 for standard output or 2 for standard error; and last
/// `{"type": "exited", "exitCode", "timedOut"}` or `{"type": "error", "code", "message"}`.
/// Closing the socket does not end the command, unless the first message has `"session": true`.
/// That makes it a session as by SSH: it starts in the user's home, an empty command is the user's
/// shell, its output is not kept, and it is hung up when the socket closes.
///
/// A guarded command also sends `{"type": "retrying", "exitCode", "delayMs"}` and then `started` for
/// each further try, and `{"type": "rolledBack", "snapshotId"}` before `exited`. One with retries takes
/// no input, and `end` calls them off.
#[utoipa::path(get, path = "/v1/vms/{id}/exec", params(AsUser), responses((status = SWITCHING_PROTOCOLS)))]
async fn exec_stream(
    State(server): Shared,
    Params(vm): Params<String>,
    AsUser(default_user): AsUser,
    rights: Rights,
    headers: HeaderMap,
    upgrade: Upgrade,
) -> Result<Response> {
    if headers.contains_key(KEY_HEADER) {
        let message =
            format!("a stream takes no {KEY_HEADER}; use exec-await, or attach to the command again");
        return Err(Error::new(Code::UnsupportedOption, message));
    }
    let mut guest = server.engine.guest(&vm, RUN).await?.on_behalf_of(rights.starter());
    Ok(upgrade.serve(format!("cannot {RUN} {}", guest.label), move |to, from| {
        Box::pin(async move {
            let asked: ExecStream = first_message(from).await?;
            let rules = guard_rules(
                &rights,
                asked.rollback_on_failure,
                asked.retries.unwrap_or(0),
                asked.backoff_ms,
            )?;
            let ExecStream { command, user, workdir, env, timeout_ms, stdin, tty, session, .. } = asked;
            let user = rights.user(user, default_user)?;
            let exec = Exec { command, user, workdir, env, timeout_ms, stdin, tty, ..Exec::default() };
            let process = match (rules, session) {
                (Some(_), true) => return Err(Error::bad_request("a session cannot be guarded")),
                (Some(rules), false) => {
                    // Each try takes a hold of its own, which ends when the client leaves.
                    guest.let_idle();
                    return guarded::stream(&server.engine, &guest.id, exec, rules, to, from).await;
                }
                (None, true) => guest.session(exec).await?,
                (None, false) => guest.exec(guest.with_defaults(exec)).await?,
            };
            relay_command(process, to, from).await
        })
    }))
}
