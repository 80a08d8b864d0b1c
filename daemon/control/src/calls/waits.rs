//! `ramet-guest wait`. Only the task that attends to the guest's line calls these.

use std::time::Duration;

use ramet_protocol::agent::{Answer, CallId, Wait};
use ramet_protocol::api::{EventDetails, EventKind};
use ramet_protocol::limits::MAX_WAITS;

use super::Caller;
use crate::database::{Urgency, unix_millis};
use crate::error::{Error, Result};
use crate::locked;

/// Follows a wall clock that is stepped, which one long sleep would not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub fn begin(caller: &Caller, id: CallId, wait: Wait) -> Result<Option<Answer>> {
    let Caller { daemon, vm, vmm, .. } = caller;
    if let Some(answer) = answer(caller, id, &wait)? {
        return daemon.database.remove_wait(vm, id).map(|()| Some(answer));
    }
    let mut state = locked(&vmm.line.state);
    state.waits.retain(|(other, _)| *other != id);
    // The rows outlast a connection, and a guest may claim them on the next without asking again.
    if state.waits.len() >= MAX_WAITS || daemon.database.wait_count(vm)? >= 2 * MAX_WAITS {
        return Err(Error::bad_request(format!("a VM has at most {MAX_WAITS} waits at once")));
    }
    daemon.database.transaction(Urgency::Ordinary, || {
        if daemon.database.add_wait(vm, id, &wait.name)? && state.waiting_events.take().is_ok() {
            let details = EventDetails { name: Some(wait.name.clone()), ..EventDetails::default() };
            daemon.record(&[daemon.event(EventKind::Waiting, vm.as_str(), None, details)], || Ok(()))?;
        }
        Ok(())
    })?;
    state.waits.push((id, wait));
    vmm.activity.touch();
    vmm.activity.rules_changed.notify_one();
    Ok(None)
}

pub fn end(caller: &Caller, id: CallId, took: bool) -> Result<()> {
    forget(caller, id)?;
    caller.daemon.database.end_loan(&caller.vm, id, took)
}

/// Of the oldest wait that has one.
pub fn next_answer(caller: &Caller) -> Option<(CallId, Result<Answer>)> {
    let waits = locked(&caller.vmm.line.state).waits.clone();
    let (id, answer) =
        waits.iter().find_map(|(id, wait)| Some((*id, answer(caller, *id, wait).transpose()?)))?;
    Some((id, forget(caller, id).and(answer)))
}

pub fn next_timeout(caller: &Caller) -> Option<Duration> {
    let until = locked(&caller.vmm.line.state).waits.iter().filter_map(|(_, wait)| wait.until).min()?;
    Some(Duration::from_millis(until.saturating_sub(unix_millis())).min(LONGEST_SLEEP))
}

/// A signal that is there comes before a timeout that has passed.
fn answer(caller: &Caller, id: CallId, wait: &Wait) -> Result<Option<Answer>> {
    Ok(match caller.daemon.database.lend_signal(&caller.vm, id, &wait.name)? {
        Some(data) => Some(Answer::Signal { data }),
        None => wait.until.filter(|until| *until <= unix_millis()).map(|_| Answer::TimedOut),
    })
}

fn forget(caller: &Caller, id: CallId) -> Result<()> {
    locked(&caller.vmm.line.state).waits.retain(|(other, _)| *other != id);
    caller.vmm.activity.touch();
    caller.daemon.database.remove_wait(&caller.vm, id)
}
