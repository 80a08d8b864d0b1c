//! `ramet-guest spend` and `ramet-guest budget`.

use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{EventDetails, EventKind};

use super::{Caller, once};
use crate::error::{Context, Result};
use crate::locked;

pub async fn spend(caller: &Caller, id: CallId, amount: Money, note: Option<String>) -> Result<Answer> {
    let Caller { daemon, vm, vmm, .. } = caller;
    let tab = vmm.meter.tab.get();
    let charge = async {
        let has_event = locked(&vmm.line.state).spent_events.take().is_ok();
        let event = has_event.then(|| {
            let message = note.map_or(amount.to_string(), |note| format!("{amount}: {note}"));
            let details = EventDetails { amount: Some(amount), ..EventDetails::default() };
            daemon.event(EventKind::Spent, vm.as_str(), Some(&message), details)
        });
        // Stored apart from its answer, a call that comes again after a crash would be charged again.
        let answer = || daemon.database.add_answer(vm, id, &Answer::Done);
        match tab {
            Some(tab) => tab.spend(amount, event, answer),
            None => daemon.record(event.as_slice(), answer)?,
        }
        vmm.activity.touch();
        Ok(Answer::Done)
    };
    let answer = once(caller, id, charge).await?;
    if let Some(tab) = tab {
        tab.save_durably().await.context("it is counted, but not safe on disk")?;
    }
    Ok(answer)
}

pub async fn show(caller: &Caller) -> Answer {
    caller.vmm.read_counters().await;
    Answer::Budget { budget: Box::new(caller.daemon.describe_budget(&caller.vm).unwrap_or_default()) }
}
