//! `ramet-guest spend` and `ramet-guest budget`.

use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{EventDetails, EventKind};

use super::Caller;
use crate::error::{Context, Result};
use crate::locked;

pub async fn spend(caller: &Caller, id: CallId, amount: Money, note: Option<String>) -> Result<Answer> {
    let Caller { daemon, vm, vmm, .. } = caller;
    let tab = vmm.meter.tab.get();
    let alone = caller.alone_with(id).await;
    if daemon.database.answer(vm, id)?.is_none() {
        let has_event = locked(&vmm.line.state).spent_events.take().is_ok();
        let event = has_event.then(|| {
            let message = note.map_or(amount.to_string(), |note| format!("{amount}: {note}"));
            let details = EventDetails { amount: Some(amount), ..EventDetails::default() };
            daemon.event(EventKind::Spent, vm.as_str(), Some(&message), details)
        });
        match tab {
            Some(tab) => tab.spend(id, amount, event),
            None => daemon.record(event.as_slice(), || daemon.database.add_answer(vm, id, &Answer::Done))?,
        }
        vmm.activity.touch();
    }
    drop(alone);
    if let Some(tab) = tab {
        tab.save_durably().await.context("it is counted, but not safe on disk")?;
    }
    Ok(Answer::Done)
}

pub async fn show(caller: &Caller) -> Answer {
    caller.vmm.read_counters().await;
    Answer::Budget { budget: Box::new(caller.daemon.describe_budget(&caller.vm).unwrap_or_default()) }
}
