//! Connect, pause, set the timeout, and kill.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use ramet_base::error::Error;
use ramet_protocol::api::Code;
use serde::Deserialize;
use serde_json::Value;

use super::describe;
use super::extract::{Asked, Id, timeout};
use crate::e2b::fault::Result;
use crate::e2b::sandbox::{Keep, Sandboxes};
use crate::state::Shared;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
}

pub async fn connect(State(server): Shared, id: Id, asked: Asked<Connect>) -> Result<Json<Value>> {
    let asked = asked?.0;
    let seconds = timeout(asked.timeout)?;
    let from_disk = asked.memory == Some(false);
    let resume = move |sandboxes: Sandboxes, sandbox| async move {
        sandboxes.resume(sandbox, seconds, from_disk).await
    };
    Ok(Json(describe::with_token(&server, &server.sandboxes.change(id?.0, resume).await?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
}

pub async fn pause(State(server): Shared, id: Id, asked: Asked<Pause>) -> Result<StatusCode> {
    let keep = if asked?.0.memory == Some(false) { Keep::OnlyDisk } else { Keep::Memory };
    // The packages take each 409 to mean that it was paused already.
    let paused = server.sandboxes.change(id?.0, move |sandboxes, sandbox| async move {
        if sandbox.is_paused() {
            return Err(Error::new(Code::WrongState, format!("{} is paused already", sandbox.vm.id)));
        }
        let paused = sandboxes.pause(sandbox, keep).await;
        paused.map_err(|error| if error.code == Code::WrongState { Error::internal(error) } else { error })
    });
    Ok(paused.await.map(|()| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    timeout: u64,
}

pub async fn set_timeout(State(server): Shared, id: Id, asked: Asked<SetTimeout>) -> Result<StatusCode> {
    let seconds = timeout(Some(asked?.0.timeout))?;
    let set = server.sandboxes.change(id?.0, move |sandboxes, sandbox| async move {
        sandboxes.set_timeout(sandbox, seconds).await
    });
    Ok(set.await.map(|()| StatusCode::NO_CONTENT)?)
}

pub async fn kill(State(server): Shared, id: Id) -> Result<StatusCode> {
    // It takes no lock, since a call to a guest that does not answer may be holding that.
    let id = server.sandboxes.get(&id?.0)?.vm.id;
    server.engine.delete_vm(id.as_str(), true).await?;
    Ok(StatusCode::NO_CONTENT)
}
