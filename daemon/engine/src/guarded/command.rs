//! Running a guarded command for a client that waits for its result. A client that leaves gets no more tries, but
//! the try that is under way is followed to its end, and undone if that was asked for.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::actor::Actor;
use ramet_base::error::{Error, Result};
use ramet_machine::Gone;
use ramet_machine::audience::{self, Audience};
use ramet_machine::guest::{CollectedOutput, Guest};
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exec, Exited, Started};
use ramet_protocol::api::{Code, SnapshotId, VmId, VmState};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::step::{GuardRules, GuardedStep};
use crate::state::Core;
use crate::verbs::reach;

/// The action in the error of a guest that cannot be reached: "cannot run a command in NAME".
pub const RUN: &str = "run a command in";
/// The status of a try that ended its guest or its agent.
const GUEST_WENT_DOWN: i32 = 125;

/// The last try of a guarded command.
pub struct GuardedOutcome {
    pub output: CollectedOutput,
    pub started: Started,
    pub exited: Exited,
    pub tries: u32,
    pub rolled_back_to: Option<SnapshotId>,
}

/// Runs a user's command to its end in whichever process the VM has now.
pub async fn run_in(
    core: &Arc<Core>,
    vm: &VmId,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Exited)> {
    let mut guest = reach::guest(core, vm.as_str(), RUN).await?;
    let (started, exited) = start_and_follow(core, &mut guest, exec, output).await?;
    Ok((started, exited?))
}

/// The outer error is a failure to start the command, and the inner one a failure to follow it.
async fn start_and_follow(
    core: &Arc<Core>,
    guest: &mut Guest,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Result<Exited>)> {
    let timeout_ms = exec.timeout_ms;
    let mut running = guest.exec(guest.with_defaults(exec)).await?;
    let error = match running.wait(|kind, bytes| output.push(kind, bytes)).await {
        Ok(exited) => return Ok((running.started, Ok(exited))),
        Err(error) => error,
    };
    let started = running.started;
    let collect = |kind, bytes: &[u8]| output.push(kind, bytes);
    let followed = follow_after_suspend(core, guest, &started, timeout_ms, error, collect).await;
    if followed.is_ok() {
        // What it wrote between the resume and the new connection is missing.
        output.mark_truncated();
    }
    Ok((started, followed))
}

/// Turns the error of a command that took its guest down into a failed exit, which a guard can undo, and a
/// line for its standard error. If somebody ended the VM on purpose, the error is returned.
pub async fn as_failure(guest: &Guest, error: Error) -> Result<(Exited, Vec<u8>)> {
    if error.code != Code::GuestFailed && !matches!(guest.why_dropped().await, Some(Gone::Crashed(_))) {
        return Err(error);
    }
    Ok((Exited { exit_code: GUEST_WENT_DOWN, timed_out: false }, format!("ramet: {error}\n").into()))
}

async fn collect_one_try(
    core: &Arc<Core>,
    vm: &VmId,
    exec: Exec,
    output: &mut CollectedOutput,
) -> Result<(Started, Exited)> {
    let mut guest = reach::guest(core, vm.as_str(), RUN).await?;
    let (started, followed) = start_and_follow(core, &mut guest, exec, output).await?;
    match followed {
        Ok(exited) => Ok((started, exited)),
        Err(error) => {
            let (exited, line) = as_failure(&guest, error).await?;
            output.push(Kind::ErrorData, &line);
            Ok((started, exited))
        }
    }
}

pub async fn collect(core: Arc<Core>, vm: VmId, exec: Exec, rules: GuardRules) -> Result<GuardedOutcome> {
    let (_here, mut left) = oneshot::channel::<()>();
    let tries = async move {
        let mut step = GuardedStep::begin(&core, &vm, rules).await?;
        loop {
            let mut output = CollectedOutput::default();
            let (started, exited) = collect_one_try(&core, &vm, exec.clone(), &mut output).await?;
            match step.delay_after(exited) {
                Some(delay) if timeout(delay, &mut left).await.is_err() => {
                    step = step.prepare_next_try().await?
                }
                _ => {
                    let tries = step.tries;
                    let rolled_back_to = step.end(exited).await?;
                    return Ok(GuardedOutcome { output, started, exited, tries, rolled_back_to });
                }
            }
        }
    };
    audience::outlast(Actor::current().scope(tries)).await.map_err(Error::internal)?
}

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// With no client, the VM may idle and sleep in the middle of a command. This follows the command again once the
/// VM runs, so that the guard or the race still holds.
///
/// Call it when following a command in `guest` has failed with `error`, which is returned unless such a
/// suspend was the cause. `on_output` gets the output from the time that the VM runs again.
pub async fn follow_after_suspend(
    core: &Arc<Core>,
    guest: &mut Guest,
    started: &Started,
    timeout_ms: Option<u64>,
    mut error: Error,
    mut on_output: impl FnMut(Kind, &[u8]),
) -> Result<Exited> {
    let Some(audience) = Audience::current() else { return Err(error) };
    while error.code == Code::VmGone && !audience.has_client() && guest.gone().await == Gone::Suspended {
        // Waking it here would keep it from ever sleeping, so that is left to a client that returns.
        while !audience.has_client() && is_asleep(core, guest)? {
            sleep(CHECK_INTERVAL).await;
        }
        let woken = reach::guest(core, guest.id.as_str(), RUN).await?;
        // A rollback makes another instance, and the command there is not this one.
        if woken.instance != guest.instance {
            break;
        }
        *guest = woken;

        match guest.follow(&started.id, timeout_ms).await?.wait(&mut on_output).await {
            Ok(exited) => return Ok(exited),
            Err(next) => error = next,
        }
    }
    Err(error)
}

fn is_asleep(core: &Core, guest: &Guest) -> Result<bool> {
    let is_running = core.process(&guest.id).is_some_and(|vmm| vmm.is_ready());
    Ok(!is_running && core.database.require_vm(guest.id.as_str())?.state != VmState::Stopped)
}
