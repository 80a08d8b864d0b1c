//! `ramet-guest wait`. Only the task that serves the guest's connection calls these functions.

use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::agent::{Answer, CallId, Wait};
use ramet_protocol::api::{EventDetails, EventKind};
use ramet_protocol::limits::MAX_WAITS;
use ramet_store::Urgency;

use super::context::CallContext;

/// Short sleeps follow a wall clock that is stepped, which one long sleep would not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub fn begin(caller: &CallContext, id: CallId, wait: Wait) -> Result<Option<Answer>> {
    let CallContext { core, vm, vmm, .. } = caller;
    if let Some(answer) = answer(caller, id, &wait)? {
        return core.database.remove_wait(vm, id).map(|()| Some(answer));
    }
    let mut state = locked(&vmm.calls.reports);
    state.waits.retain(|(other, _)| *other != id);
    // The database has a limit too, since its rows outlast a connection: a guest may claim them on the next
    // without asking again.
    if state.waits.len() >= MAX_WAITS || core.database.wait_count(vm)? >= 2 * MAX_WAITS {
        return Err(Error::bad_request(format!("a VM has at most {MAX_WAITS} waits at once")));
    }
    core.database.transaction(Urgency::Ordinary, || {
        if core.database.add_wait(vm, id, &wait.name)? && state.waiting_events.take().is_ok() {
            let details = EventDetails { name: Some(wait.name.clone()), ..EventDetails::default() };
            core.journal
                .record(&[core.journal.event(EventKind::Waiting, vm.as_str(), None, details)], || Ok(()))?;
        }
        Ok(())
    })?;
    state.waits.push((id, wait));
    vmm.activity.touch();
    vmm.activity.rules_changed.notify_one();
    Ok(None)
}

pub fn end(caller: &CallContext, id: CallId, took: bool) -> Result<()> {
    forget(caller, id)?;
    caller.core.database.end_loan(&caller.vm, id, took)
}

/// Ends the oldest wait that has an answer, and returns that.
pub fn next_answer(caller: &CallContext) -> Option<(CallId, Result<Answer>)> {
    let waits = locked(&caller.vmm.calls.reports).waits.clone();
    let (id, answer) =
        waits.iter().find_map(|(id, wait)| Some((*id, answer(caller, *id, wait).transpose()?)))?;
    Some((id, forget(caller, id).and(answer)))
}

pub fn next_timeout(caller: &CallContext) -> Option<Duration> {
    let until = locked(&caller.vmm.calls.reports).waits.iter().filter_map(|(_, wait)| wait.until).min()?;
    Some(Duration::from_millis(until.saturating_sub(unix_millis())).min(LONGEST_SLEEP))
}

/// A signal that is there comes before a timeout that has passed.
fn answer(caller: &CallContext, id: CallId, wait: &Wait) -> Result<Option<Answer>> {
    Ok(match caller.core.database.lend_signal(&caller.vm, id, &wait.name)? {
        Some(data) => Some(Answer::Signal { data }),
        None => wait.until.filter(|until| *until <= unix_millis()).map(|_| Answer::TimedOut),
    })
}

fn forget(caller: &CallContext, id: CallId) -> Result<()> {
    locked(&caller.vmm.calls.reports).waits.retain(|(other, _)| *other != id);
    caller.vmm.activity.touch();
    caller.core.database.remove_wait(&caller.vm, id)
}
