//! Waiting for a guest to be ready for work.

use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::host::TimeScale;
use ramet_protocol::agent::{Exec, GUEST_PROGRAM};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{MAX_READY_SECONDS, READY_SECONDS};

use super::Guest;
use super::tail::OutputTail;

pub fn check(seconds: Option<u64>) -> Result<()> {
    match seconds.filter(|seconds| !(1..=MAX_READY_SECONDS).contains(seconds)) {
        Some(seconds) => Err(Error::bad_request(format!(
            "the timeout of the ready signal is 1 to {MAX_READY_SECONDS} seconds, not {seconds}"
        ))),
        None => Ok(()),
    }
}

/// Until the guest has started up, and a program in it has run `ramet-guest ready`.
pub async fn wait(guest: &Guest, seconds: Option<u64>) -> Result<()> {
    await_ready(guest, seconds, true, "give the ready signal (`ramet-guest ready`)").await
}

/// Until systemd has finished booting, if the guest has it.
pub async fn started_up(guest: &Guest, seconds: Option<u64>) -> Result<()> {
    await_ready(guest, seconds, false, "finish starting up").await
}

/// The command that [`started_up`] runs.
pub fn until_started_up(scale: TimeScale) -> Exec {
    command(false, None, scale).0
}

/// The command that [`wait`] runs.
pub fn until_signalled(seconds: Option<u64>, scale: TimeScale) -> Exec {
    command(true, seconds, scale).0
}

fn command(signal: bool, seconds: Option<u64>, scale: TimeScale) -> (Exec, u64) {
    let seconds = seconds.unwrap_or(scale.seconds(READY_SECONDS).as_secs());
    let words = [GUEST_PROGRAM, "await-ready"].into_iter().chain(signal.then_some("--signal"));
    (Exec { timeout_ms: Some(seconds * 1000), ..Exec::argv(words) }, seconds)
}

async fn await_ready(guest: &Guest, seconds: Option<u64>, signal: bool, goal: &str) -> Result<()> {
    check(seconds)?;
    let (exec, seconds) = command(signal, seconds, guest.scale);
    let mut output = OutputTail::default();
    let waited = async { guest.exec(exec).await?.wait(|_, bytes| drop(output.push(bytes))).await };
    let fault = match tokio::time::timeout(Duration::from_secs(seconds), waited).await.ok().transpose()? {
        Some(exited) if exited.exit_code == 0 => return Ok(()),
        Some(exited) if !exited.timed_out => output.quote(),
        _ => format!(" in {seconds} s"),
    };
    Err(Error::new(Code::GuestFailed, format!("the guest did not {goal}{fault}")))
}
