//! Following a guarded or racing command through a suspend that came after its client had left.
//!
//! With no client, the VM may idle and sleep in the middle of the command. The command is followed
//! again once the VM runs, so the guard or the race still holds.

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exited, Request, Started};
use ramet_protocol::api::{Code, VmState};
use tokio::time::sleep;

use super::commands::RUN;
use super::link;
use super::run::Running;
use crate::Daemon;
use crate::audience::Audience;
use crate::error::{Error, Result};
use crate::guest::{Gone, Guest};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Call it when following a command in `guest` has failed with `error`, which is returned unless such a
/// suspend was the cause. `on_output` gets the output from the time that the VM runs again.
pub async fn follow_after_suspend(
    daemon: &Arc<Daemon>,
    guest: &mut Guest,
    started: &Started,
    timeout_ms: Option<u64>,
    mut error: Error,
    mut on_output: impl FnMut(Kind, &[u8]),
) -> Result<Exited> {
    let Some(audience) = Audience::current() else { return Err(error) };
    while error.code == Code::VmGone && !audience.has_client() && guest.gone().await == Gone::Suspended {
        // Waking it here would keep it from ever sleeping, so that is left to a client that returns.
        while !audience.has_client() && is_asleep(daemon, guest)? {
            sleep(LOOK_INTERVAL).await;
        }
        let woken = daemon.guest(guest.id.as_str(), RUN).await?;
        // A rollback gives the VM another socket, and the command there is not this one.
        if woken.vsock != guest.vsock {
            break;
        }
        *guest = woken;
        let operation = link::request(guest, &Request::Follow { id: started.id.clone() }).await?;
        match Running::new(guest, operation, timeout_ms)?.finish_in_time(&mut on_output).await {
            Ok(exited) => return Ok(exited),
            Err(next) => error = next,
        }
    }
    Err(error)
}

fn is_asleep(daemon: &Daemon, guest: &Guest) -> Result<bool> {
    let is_running = daemon.process(&guest.id).is_some_and(|vmm| vmm.is_ready());
    Ok(!is_running && daemon.vm(guest.id.as_str())?.state != VmState::Stopped)
}
