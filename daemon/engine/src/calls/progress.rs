//! `ramet-guest progress`.

use std::time::Duration;

use ramet_base::clock::now;
use ramet_base::error::Result;
use ramet_base::locked;
use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::api::{Event, EventDetails, EventKind, VmProgress};
use ramet_protocol::limits::MAX_EVENT_MESSAGE_CHARS;

use super::context::CallContext;

/// It awaits nothing, so reports keep their order.
pub fn report(
    caller: &CallContext,
    id: CallId,
    percent: Option<u8>,
    message: Option<String>,
) -> Result<Answer> {
    let CallContext { core, vm, vmm, .. } = caller;
    if core.database.answer(vm, id)?.is_none() {
        let message = message.map(|text| {
            let text = core.journal.mask_by_id(vm.as_str()).apply(&text);
            text.chars().take(MAX_EVENT_MESSAGE_CHARS).collect::<String>().replace(char::is_control, " ")
        });
        let report = VmProgress { percent, message, time: now() };
        let is_due = locked(&vmm.calls.reports).progress_events.take().is_ok();
        let event = is_due.then(|| event_of(caller, &report));
        core.journal.record(event.as_slice(), || {
            core.database.set_progress(vm, &report)?;
            core.database.add_answer(vm, id, &Answer::Done)
        })?;
        locked(&vmm.calls.reports).unannounced = (!is_due).then_some(report);
        vmm.activity.touch();
    }
    Ok(Answer::Done)
}

/// Makes an event of the newest report, or says how long that must wait. A guest that reports without pause
/// would otherwise push every other VM's events out.
pub fn announce(caller: &CallContext) -> Option<Duration> {
    let mut state = locked(&caller.vmm.calls.reports);
    state.unannounced.as_ref()?;
    if let Err(delay) = state.progress_events.take() {
        return Some(delay);
    }
    let report = state.unannounced.take()?;
    drop(state);
    caller.core.journal.announce_event(&event_of(caller, &report));
    None
}

fn event_of(caller: &CallContext, report: &VmProgress) -> Event {
    let details = EventDetails { percent: report.percent, ..EventDetails::default() };
    caller.core.journal.event(EventKind::Progress, caller.vm.as_str(), report.message.as_deref(), details)
}
