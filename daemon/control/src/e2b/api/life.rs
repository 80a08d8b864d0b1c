//! Connect, pause, set the timeout, and kill.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use ramet_protocol::api::Code;
use serde::Deserialize;
use serde_json::Value;

use super::{Asked, Id, Shared, describe, timeout};
use crate::e2b::fault::Result;
use crate::e2b::sandbox::Sandbox;
use crate::error::Error;
use crate::lifecycle::Verb;
use crate::verbs::delete;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
}

pub async fn connect(State(daemon): Shared, id: Id, asked: Asked<Connect>) -> Result<Json<Value>> {
    let asked = asked?.0;
    let (seconds, from_disk) = (timeout(asked.timeout)?, asked.memory == Some(false));
    let resume = move |daemon, sandbox: Sandbox| sandbox.resume(daemon, seconds, from_disk);
    Ok(Json(describe::with_token(&daemon, &Sandbox::change(&daemon, id?.0, resume).await?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
}

pub async fn pause(State(daemon): Shared, id: Id, asked: Asked<Pause>) -> Result<StatusCode> {
    let verb = if asked?.0.memory == Some(false) { Verb::Stop } else { Verb::Suspend };
    // The packages take each 409 to mean that it was paused already.
    let paused = Sandbox::change(&daemon, id?.0, move |daemon, sandbox| async move {
        if sandbox.is_paused() {
            return Err(Error::new(Code::WrongState, format!("{} is paused already", sandbox.vm.id)));
        }
        let paused = sandbox.pause(daemon, verb).await;
        paused.map_err(|error| if error.code == Code::WrongState { Error::internal(error) } else { error })
    });
    Ok(paused.await.map(|()| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    timeout: u64,
}

pub async fn set_timeout(State(daemon): Shared, id: Id, asked: Asked<SetTimeout>) -> Result<StatusCode> {
    let seconds = timeout(Some(asked?.0.timeout))?;
    let set = Sandbox::change(&daemon, id?.0, move |daemon, sandbox| async move {
        sandbox.set_timeout(&daemon, seconds).await
    });
    Ok(set.await.map(|()| StatusCode::NO_CONTENT)?)
}

pub async fn kill(State(daemon): Shared, id: Id) -> Result<StatusCode> {
    // Not in its queue, where a call to a guest that does not answer would hold it up.
    let id = Sandbox::get(&daemon, &id?.0)?.vm.id;
    daemon.carry_out_urgently(|daemon| delete::vm(daemon, id.to_string(), true)).await?;
    Ok(StatusCode::NO_CONTENT)
}
