//! `ramet-guest progress`.

use std::time::Duration;

use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::api::{Event, EventDetails, EventKind, VmProgress};
use ramet_protocol::limits::MAX_EVENT_MESSAGE_CHARS;

use super::Caller;
use crate::database::now;
use crate::error::Result;
use crate::locked;

/// It awaits nothing, so reports keep their order.
pub fn report(caller: &Caller, id: CallId, percent: Option<u8>, message: Option<String>) -> Result<Answer> {
    let Caller { daemon, vm, vmm, .. } = caller;
    if daemon.database.answer(vm, id)?.is_none() {
        let message = message.map(|text| {
            let text = daemon.mask_by_id(vm.as_str()).apply(&text);
            text.chars().take(MAX_EVENT_MESSAGE_CHARS).collect::<String>().replace(char::is_control, " ")
        });
        let report = VmProgress { percent, message, time: now() };
        let is_due = locked(&vmm.line.state).progress_events.take().is_ok();
        let event = is_due.then(|| event_of(caller, &report));
        daemon.record(event.as_slice(), || {
            daemon.database.set_progress(vm, &report)?;
            daemon.database.add_answer(vm, id, &Answer::Done)
        })?;
        locked(&vmm.line.state).unannounced = (!is_due).then_some(report);
        vmm.activity.touch();
    }
    Ok(Answer::Done)
}

/// Makes an event of the newest report, or says how long that must wait. A guest that reports without pause
/// would otherwise push every other VM's events out.
pub fn announce(caller: &Caller) -> Option<Duration> {
    let mut state = locked(&caller.vmm.line.state);
    state.unannounced.as_ref()?;
    if let Err(delay) = state.progress_events.take() {
        return Some(delay);
    }
    let report = state.unannounced.take()?;
    drop(state);
    caller.daemon.announce_event(&event_of(caller, &report));
    None
}

fn event_of(caller: &Caller, report: &VmProgress) -> Event {
    let details = EventDetails { percent: report.percent, ..EventDetails::default() };
    caller.daemon.event(EventKind::Progress, caller.vm.as_str(), report.message.as_deref(), details)
}
