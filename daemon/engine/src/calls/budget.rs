//! `ramet-guest spend` and `ramet-guest budget`.

use ramet_base::error::{Context, Result};
use ramet_base::locked;
use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{EventDetails, EventKind};

use super::context::CallContext;

pub async fn spend(caller: &CallContext, id: CallId, amount: Money, note: Option<String>) -> Result<Answer> {
    let CallContext { core, vm, vmm, .. } = caller;
    let usage = vmm.usage.get();
    let call_lock = caller.lock_call(id).await;
    if core.database.answer(vm, id)?.is_none() {
        let has_event = locked(&vmm.calls.reports).spent_events.take().is_ok();
        let event = has_event.then(|| {
            let message = note.map_or(amount.to_string(), |note| format!("{amount}: {note}"));
            let details = EventDetails { amount: Some(amount), ..EventDetails::default() };
            core.journal.event(EventKind::Spent, vm.as_str(), Some(&message), details)
        });
        match usage {
            Some(usage) => usage.spend(id, amount, event),
            None => {
                core.journal.record(event.as_slice(), || core.database.add_answer(vm, id, &Answer::Done))?
            }
        }
        vmm.activity.touch();
    }
    drop(call_lock);
    if let Some(usage) = usage {
        usage.save_durably().await.context("it is counted, but not safe on disk")?;
    }
    Ok(Answer::Done)
}

pub async fn show(caller: &CallContext) -> Answer {
    caller.vmm.read_counters().await;
    Answer::Budget { budget: Box::new(caller.core.budgets.describe(&caller.vm).unwrap_or_default()) }
}
